"""--max-spans holds for every chunk, loses no token, and says what it cost."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_holds, byte_ids, data_files, members, topic_purity

import defrag
from defrag import DefragError
from defrag.plan.best_fit import Slots, best_fit_within_slots

MODES = [
    {},
    {"strategy": "best-fit"},
    {"strategy": "best-fit", "within": "set"},
    {"within": "set"},
    {"keep_together": "set"},
    {"keep_together": "set", "within": "side"},
    {"buffer_size": 9},
]


@pytest.mark.parametrize("mode", MODES, ids=str)
@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(1, 9) | st.integers(1, 90), st.integers(0, 3)), min_size=20),
    st.integers(2, 80),
    st.integers(1, 9),
)
def test_no_chunk_exceeds_max_spans_and_no_token_is_lost(mode, documents, size, most):
    rng = np.random.default_rng(size)
    texts = ["".join(rng.choice(list("ab c"), length)) + "d" for length, _ in documents]
    numbers = range(len(texts))
    batch = {"text": texts, "id": list(numbers), "side": [number % 2 for number in numbers]}
    batch["set"] = [own for _, own in documents]
    rows = defrag.pack_batch(batch, tokenizer="bytes", chunk_size=size, max_spans=most, **mode)
    assert max(map(len, rows["doc_ids"])) <= most and max(map(len, rows["input_ids"])) <= size
    found = [
        (int(name), piece.tolist())
        for ids, names, lengths in zip(
            *map(rows.get, ("input_ids", "doc_ids", "doc_lengths")), strict=True
        )
        for name, piece in zip(names, np.split(np.array(ids), np.cumsum(lengths)[:-1]), strict=True)
    ]
    whole = enumerate(byte_ids(texts))
    pieces = [(n, list(ids[at : at + size])) for n, ids in whole for at in range(0, len(ids), size)]
    assert sorted(found) == sorted(pieces)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 6)), min_size=1, max_size=200))
def test_best_fit_respects_both_the_token_limit_and_the_span_limit(items):
    sizes, taken = np.array(items).T
    chunk_of = best_fit_within_slots(sizes, 50, Slots(taken, 6))
    assert np.bincount(chunk_of, sizes).max() <= 50 and np.bincount(chunk_of, taken).max() <= 6
    assert np.bincount(chunk_of).min() > 0


@pytest.mark.parametrize("strategy", ["related", "best-fit"])
def test_the_report_gives_the_fill_of_the_same_run_without_max_spans(pack, records, strategy):
    free = pack(records, 2048, strategy=strategy, buffer_size=300).report()["packed"]
    for most, is_free in ((3, False), (round(free["fragments_per_chunk"]["mean"] + 1), True)):
        folder = pack(records, 2048, strategy=strategy, buffer_size=300, max_spans=most)
        report, fill = folder.report(), folder.report()["packed"]["fill"]
        assert max(map(len, members(folder.path))) == most < free["fragments_per_chunk"]["max"]
        assert_holds(folder.path, byte_ids(record["text"] for record in records))
        cost = free["fill"] - fill
        assert report["max_spans"] == {
            "most": most,
            "fill_without": free["fill"],
            "fill_cost": cost,
        }
        assert any(f"{free['fill']:.2%} without it" in note for note in report["notes"])
        assert cost < 0.02 if is_free else len(folder) <= len(records) / most + 2
        assert strategy != "related" or topic_purity(folder.path, records) > 0.8


def test_a_limit_that_is_met_anyway_changes_nothing(pack, corpus, packed):
    assert data_files(pack(corpus, 2048, max_spans=99).path) == data_files(packed.path)


@pytest.mark.parametrize(
    "mode", [{"exact": True}, *({"strategy": s} for s in ("random", "chain", "path"))], ids=str
)
def test_strategies_that_cannot_pad_refuse_max_spans(pack, mode):
    with pytest.raises(DefragError, match="--max-spans pads chunks"):
        pack(["some text"], max_spans=4, **mode)
