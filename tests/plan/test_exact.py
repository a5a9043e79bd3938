"""--exact closes gaps with whole documents where it can, and pads only the last chunk."""

from collections import Counter

from support import assert_holds, byte_ids, load, members, topical

SHORT_RECORDS = topical(700, topics=100, words=(3, 40))


def count_padded_chunks(folder):
    loads = Counter()
    for span in load(folder.path)[1]:
        loads[span["chunk"]] += span["length"]
    return sum(tokens < folder.chunk_size for tokens in loads.values())


def test_whole_documents_close_most_gaps_and_related_ones_stay_together(pack):
    folder = pack(SHORT_RECORDS, 2048, exact=True)
    assert_holds(folder.path, byte_ids([record["text"] for record in SHORT_RECORDS]))
    assert count_padded_chunks(folder) == 1
    report = folder.report()
    assert report["packed"]["needless_cuts"] <= report["random"]["needless_cuts"] / 5
    padded_context = pack(SHORT_RECORDS, 2048).report()["packed"]["related_context"]
    assert report["packed"]["related_context"] > 0.95 * padded_context


def test_exchanges_keep_the_values_of_within_apart(pack):
    records = [record | {"part": number % 14} for number, record in enumerate(SHORT_RECORDS)]
    folder = pack(records, 1024, exact=True, within="part")
    assert all(len({doc % 14 for doc in docs}) == 1 for docs in members(folder.path))
    assert count_padded_chunks(folder) <= 14


def test_the_last_chunks_of_several_passes_are_joined(pack):
    folder = pack(SHORT_RECORDS[:200], 512, exact=True, budget=70_000, max_repeats=4)
    assert max(span["repeat"] for span in load(folder.path)[1]) >= 2
    assert count_padded_chunks(folder) == 1


def test_joining_passes_never_puts_a_document_beside_its_repeat(pack):
    folder = pack(["one", "two"], 64, exact=True, budget=24, max_repeats=3)
    assert [sorted(docs) for docs in members(folder.path)] == [[0, 1]] * 3
