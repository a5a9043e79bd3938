"""--max-group limits the documents in a group, and fills each chunk with unrelated groups."""

from itertools import combinations

import numpy as np
import pytest
from support import assert_holds, byte_ids, load, members, topical

from defrag import DefragError

RECORDS = topical(600, topics=20, words=(15, 40))


@pytest.mark.parametrize(
    "options", [{}, {"exact": True}, {"max_spans": 2}, {"within": "topic"}, {"buffer_size": 200}]
)
def test_no_group_exceeds_the_limit_and_no_token_is_lost(pack, options):
    folder = pack(RECORDS, 2048, max_group=3, **options)
    assert_holds(folder, byte_ids(record["text"] for record in RECORDS))
    assert max(map(len, members(folder, "chunk", "group"))) == options.get("max_spans", 3)
    if "within" in options:
        assert all(len({RECORDS[doc]["topic"] for doc in docs}) == 1 for docs in members(folder))


def test_groups_stay_related_while_a_chunk_gets_more_subjects(pack):
    def count_topics(doc_lists):
        return np.mean([len({RECORDS[doc]["topic"] for doc in docs}) for docs in doc_lists])

    folder = pack(RECORDS, 2048, max_group=3)
    assert count_topics(members(folder, "chunk", "group")) < 1.05
    assert count_topics(members(folder)) > 2 * count_topics(members(pack(RECORDS, 2048)))
    figures = folder.report()["packed"]
    assert figures["related_context"] > 0.5 and figures["fill"] > 0.97


def test_copies_do_not_meet_by_way_of_a_document_that_is_related_to_both(pack):
    folder = pack(RECORDS + RECORDS[:100], 2048, max_group=4)
    together = sum(len(docs) - len({doc % 600 for doc in docs}) for docs in members(folder))
    assert together <= 2  # Two groups with a copy each may still share a chunk by chance.


def test_each_epoch_has_other_small_groups(pack):
    groups = [{}, {}]
    for span in load(pack(RECORDS, 2048, max_group=3, epochs=2))[1]:
        groups[span["repeat"]].setdefault((span["chunk"], span["group"]), []).append(span["doc"])
    first, second = (
        {pair for docs in of_epoch.values() for pair in combinations(sorted(docs), 2)}
        for of_epoch in groups
    )
    assert len(first & second) < 0.3 * len(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep_together": "topic"}, "would divide the sets"), ({"strategy": "path"}, "no effect")],
)
def test_what_cannot_keep_to_the_limit_is_refused(pack, options, message):
    with pytest.raises(DefragError, match=message):
        pack(RECORDS, max_group=3, **options)
