"""This module lists the benchmark's cases for Python. They run in this process, after its imports.

The functions that a command calls, such as `defrag.pack` and `defrag.export`, are timed as that command.
"""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

import defrag
from eval.common import DEFAULT_TOKENIZER, tokenize_corpus
from eval.speed.everything.inputs import CHUNK_SIZE, Case, Inputs, Timed
from retrievers import BM25Retriever

_BATCH_SIZE = 8
_RECORDS_PER_MAP_BATCH = 1000
_BUFFER_SIZE = 4096
_OPTIONS: dict[str, Any] = {"tokenizer": DEFAULT_TOKENIZER, "chunk_size": CHUNK_SIZE}


def list_call_cases(inputs: Inputs) -> Iterator[Case]:
    """Yield the cases of the loaders, and then those of the other ways to pack."""

    def over_folder(name: str, read: Callable[[Any], Iterable[object]]) -> Timed:
        return _call(name, lambda: inputs.packed_by_default, lambda folder: _consume(read(folder)))

    rows = over_folder("a `DataLoader` over the bare rows", _load_rows)
    yield Case(over_folder("`PackedFolder`, each chunk", defrag.PackedFolder), rows)
    yield Case(over_folder("`PackedDataset` and `Collator`", _load_dataset), rows)
    yield Case(over_folder("`PackedStream` and `Collator`", _load_stream), rows)

    packing = _call("`defrag.pack` from a file", lambda: inputs.jsonl, _pack)
    yield Case(_call("`defrag.pack` from a list", lambda: inputs.records, _pack), packing)
    yield Case(_call("`OnTheFlyStream` and `Collator`", lambda: inputs.jsonl, _stream), packing)
    yield Case(_call("`pack_dataset`", lambda: _make_dataset(inputs), _pack_dataset), packing)
    yield Case(_call("`pack_batch`", lambda: inputs.records, _pack_batches), packing)
    get_items = cache(lambda: _make_items(inputs))
    yield Case(_call("`defragment`", get_items, _defragment), packing)


def _call(name: str, prepare: Callable[[], Any], function: Callable[[Any], object]) -> Timed:
    """Time `function(prepare())`, but not `prepare` itself, nor importing torch and `datasets`."""

    def measure() -> float:
        import datasets  # noqa: F401

        import defrag.training.collator  # noqa: F401

        argument = prepare()
        started = time.perf_counter()
        function(argument)
        return time.perf_counter() - started

    return Timed(name, measure)


def _consume(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def _load_rows(folder: Any) -> Iterator[object]:
    """Yield batches of bare token ids, without spans, labels, positions or checksums."""
    from torch.utils.data import DataLoader

    for path in sorted(folder.glob("chunks-*.npy")):
        rows: Any = list(np.load(path, mmap_mode="r"))
        yield from DataLoader(rows, _BATCH_SIZE, shuffle=True, collate_fn=_stack)


def _stack(rows: list[Any]) -> object:
    import torch

    return torch.from_numpy(np.stack(rows).astype(np.int64))


def _batch(dataset: Any) -> Iterable[object]:
    from torch.utils.data import DataLoader

    from defrag.training import Collator

    return DataLoader(dataset, _BATCH_SIZE, collate_fn=Collator())


def _load_dataset(folder: Any) -> Iterable[object]:
    from defrag.training import PackedDataset

    return _batch(PackedDataset(folder, seed=1))


def _load_stream(folder: Any) -> Iterable[object]:
    from defrag.training import PackedStream

    return _batch(PackedStream(folder, batch_size=_BATCH_SIZE, seed=1))


def _stream(corpus: Any) -> None:
    from defrag.training import OnTheFlyStream

    _consume(_batch(OnTheFlyStream(corpus, batch_size=_BATCH_SIZE, **_OPTIONS)))


def _pack(corpus: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        defrag.pack(corpus, f"{scratch}/out", **_OPTIONS)


def _make_dataset(inputs: Inputs) -> object:
    """Return a data set in a new folder, so that no run finds the result of an earlier one there."""
    import datasets

    folder = tempfile.mkdtemp(dir=inputs.folder)
    return datasets.Dataset.from_parquet(str(inputs.parquet), cache_dir=folder)


def _pack_dataset(dataset: Any) -> None:
    defrag.pack_dataset(dataset, **_OPTIONS)


def _pack_batches(records: list[dict[str, Any]]) -> None:
    for start in range(0, len(records), _RECORDS_PER_MAP_BATCH):
        texts = [record["text"] for record in records[start : start + _RECORDS_PER_MAP_BATCH]]
        defrag.pack_batch({"text": texts}, **_OPTIONS)


def _make_items(inputs: Inputs) -> list[dict[str, Any]]:
    """Return the records as a data set gives them to `defragment`: tokenized, and without an EOS."""
    documents = tokenize_corpus(str(inputs.jsonl), DEFAULT_TOKENIZER).to_fragments()
    ids = np.split(documents.tokens, documents.offsets[1:-1])
    return [
        {"token": tokens[:-1].tolist(), "contents": record["text"]}
        for tokens, record in zip(ids, inputs.records, strict=True)
    ]


def _defragment(items: list[dict[str, Any]]) -> None:
    retriever = BM25Retriever()
    config = defrag.DefragmentConfig(_BUFFER_SIZE, caller_emits_full_chunks=False)
    tokenizer = SimpleNamespace(eos_token_id=50256)
    buffer: list[Any] = []
    for item in items:
        buffer.append(item)
        while len(buffer) >= _BUFFER_SIZE:
            buffer, _ = defrag.defragment(retriever, buffer, CHUNK_SIZE, config, tokenizer)
    _consume(defrag.flush_fragments(retriever, buffer, CHUNK_SIZE, config, tokenizer))
