"""`defragment` emits each token once when it is called in the way that data loaders call it."""

import copy
import json
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EOS, GPT2

from defrag import DefragError, DefragmentConfig, defragment, flush_fragments
from retrievers import (
    BM25Retriever,
    DenseRetriever,
    HybridRetriever,
    MetadataRetriever,
    RankBM25Retriever,
)

ONLY_EOS = SimpleNamespace(eos_token_id=EOS)


class Caller(torch.utils.data.IterableDataset):
    """A loader that can emit a long document's full chunks itself, and then buffers the whole item."""

    def __init__(
        self,
        items,
        size,
        config,
        retriever=None,
        tokenizer=ONLY_EOS,
        hand_back=lambda buffer: buffer,
    ):
        self.items, self.size, self.config, self.tokenizer = items, size, config, tokenizer
        self.retriever, self.hand_back = retriever or BM25Retriever(), hand_back

    def __iter__(self):
        info, buffer = torch.utils.data.get_worker_info(), []
        for item in self.items[info.id :: info.num_workers] if info else self.items:
            ids = [*item["token"], self.tokenizer.eos_token_id]
            if self.config.caller_emits_full_chunks:
                yield from (
                    ids[i : i + self.size] for i in range(0, len(ids) - self.size + 1, self.size)
                )
            buffer.append(item)
            while len(buffer) >= self.config.fragments_buffer_size:
                buffer, chunk = self.call(buffer)
                assert chunk is not None
                yield chunk
        while len(buffer) > 1:
            buffer, chunk = self.call(buffer)
            if chunk is None:
                break
            yield chunk

    def call(self, buffer):
        return defragment(
            self.retriever, self.hand_back(buffer), self.size, self.config, self.tokenizer
        )


def numbered(lengths):
    """Return items of these lengths whose token ids count upwards, so that none repeats."""
    ids = iter(range(1000, 10**6))
    return [{"token": [next(ids) for _ in range(n)], "internal_idx": 0} for n in lengths]


@settings(max_examples=60)
@given(
    st.lists(st.integers(2, 50), min_size=1, max_size=90),
    st.integers(4, 20),
    st.booleans(),
    st.booleans(),
)
def test_no_token_repeats_and_less_than_a_chunk_is_left(lengths, size, emits, copies):
    items = numbered([*lengths, 2])
    before = copy.deepcopy(items)
    config = DefragmentConfig(fragments_buffer_size=60, caller_emits_full_chunks=emits)
    chunks = list(Caller(items, size, config, hand_back=list if copies else lambda buffer: buffer))
    counts = Counter(token for chunk in chunks for token in chunk)
    assert all(len(chunk) == size for chunk in chunks) and items == before
    assert len(chunks) == sum(len(item["token"]) + 1 for item in items) // size
    assert counts.pop(EOS, 0) <= len(items) and set(counts.values()) <= {1}
    lasts = {item["token"][-1] for item in items}
    for a, b in (pair for chunk in chunks for pair in pairwise(chunk)):
        assert a == EOS or b == (EOS if a in lasts else a + 1)


@pytest.mark.parametrize(
    "retriever",
    [
        BM25Retriever(),
        RankBM25Retriever(),
        DenseRetriever(max_tokens=24),
        HybridRetriever(dense=DenseRetriever(max_tokens=24)),
        MetadataRetriever("topic"),
    ],
    ids=lambda r: type(r).__name__,
)
def test_every_retriever_relates_items_by_their_contents(records, retriever):
    # The ids say which record it is, and nothing of its topic.
    nouns = ["glacier", "compiler", "bread", "violin", "election", "galaxy"] * 2
    items = [
        {
            "token": [1000 + i] * 9,
            "contents": f"{nouns[r['topic']]} {r['text']}",
            "topic": r["topic"],
        }
        for i, r in enumerate(records[:200])
    ]
    chunks = list(Caller(items, 40, DefragmentConfig(128, True), retriever))
    topics = [[records[token - 1000]["topic"] for token in chunk[::10]] for chunk in chunks]
    assert np.mean([a == b for chunk in topics for a, b in pairwise(chunk)]) > 0.3


@pytest.mark.parametrize("real_tokenizer", [False, True])
def test_items_without_contents_are_related_in_loader_workers_over_two_epochs(
    records, real_tokenizer
):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    items = [{"token": tokenizer.encode(record["text"])} for record in records]
    topic_of = {
        tuple(item["token"]): record["topic"] for item, record in zip(items, records, strict=True)
    }
    used = tokenizer if real_tokenizer else SimpleNamespace(eos_token_id=50256)
    dataset = Caller(items, 1024, DefragmentConfig(200, True), tokenizer=used)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=2, persistent_workers=True
    )
    first, second = list(loader), list(loader)
    assert (
        first == second and sum(len(item["token"]) + 1 for item in items) - 1024 * len(first) < 2048
    )
    parts = [np.split(chunk, np.flatnonzero(np.array(chunk) == 50256) + 1) for chunk in first]
    topics = [
        [topic_of[key] for part in chunk if (key := tuple(part[:-1])) in topic_of]
        for chunk in parts
    ]
    assert sum(map(len, topics)) > 0.9 * len(items)
    assert np.mean([a == b for chunk in topics for a, b in pairwise(chunk)]) > 0.7


def test_the_same_item_object_may_be_added_many_times():
    chunks = list(Caller(numbered([3]) * 40, 8, DefragmentConfig(8, True)))
    assert chunks == [[1000, 1001, 1002, EOS] * 2] * 20


@pytest.mark.parametrize(
    ("items", "retriever", "message"),
    [
        (numbered([2] * 4), BM25Retriever(), "raise fragments_buffer_size from 4"),
        (numbered([20] * 4), DenseRetriever(), "needs text"),
        ([{"contents": "a"}], BM25Retriever(), "no 'token'"),
        ([{"token": [-1]}], BM25Retriever(), "not a token id"),
    ],
)
def test_errors_are_logged_before_they_are_raised(items, retriever, message, caplog):
    with pytest.raises(DefragError, match=message):
        defragment(retriever, items, 64, DefragmentConfig(4, True), ONLY_EOS)
    assert message in caplog.text


def test_the_caller_must_say_who_emits_full_chunks_before_any_work():
    with pytest.raises(DefragError, match="set caller_emits_full_chunks"):
        DefragmentConfig(fragments_buffer_size=60)


@pytest.mark.parametrize("emits", [False, True])
@pytest.mark.parametrize("hand_back", [list, lambda buffer: json.loads(json.dumps(buffer))])
@pytest.mark.parametrize("lengths", [[5, 90, 7, 31, 12, 47], [15], [1, 1, 1, 1], []], ids=str)
def test_a_loop_that_ends_with_a_flush_emits_every_token_once(lengths, hand_back, emits):
    items, config, buffer, out = numbered(lengths), DefragmentConfig(5, emits), [], []
    given = [[*item["token"], EOS] for item in items]
    for item, ids in zip(items, given, strict=True):
        out += ids[: len(ids) // 16 * 16] if emits else []
        buffer.append(item)
        while len(buffer) >= 5:
            buffer, chunk = defragment(BM25Retriever(), hand_back(buffer), 16, config, ONLY_EOS)
            out += chunk
            arrived = sum(map(len, given[: given.index(ids) + 1]))
            assert sum(entry["tokens_left"] for entry in buffer) == arrived - len(out)
    config = DefragmentConfig(2, emits)  # a full buffer may hold less than a chunk by now
    for last in flush_fragments(BM25Retriever(), hand_back(buffer), 16, config, ONLY_EOS):
        real = [label for label in last["labels"] if label != -100]
        assert len(last["labels"]) == 16 and real
        assert last["input_ids"] == real + [EOS] * (16 - len(real))
        out += real
    assert sorted(out) == sorted(token for ids in given for token in ids)
