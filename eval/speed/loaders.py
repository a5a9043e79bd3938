"""Measure the tokens a second that defrag serves inside a training process, against what it replaces.

`defragment` is compared with a loop of rank-bm25 queries, and `PackedStream` with the random packing of
LOADER. That is the source file of a loader with JsonlDataset and CorpusDataset classes, as in the code
of Zhao et al. (arXiv 2402.13991).
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from rank_bm25 import BM25Okapi
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import defrag
from defrag.training import Collator, PackedStream
from eval.common import make_corpus_parser, read_records, write_records
from retrievers import BM25Retriever

BUFFER_SIZE = 4096
BATCH_SIZE = 8
RANK_BM25_QUERIES = 200
STREAM_RUNS = 3

Record = dict[str, Any]


class ReferenceLoader:
    """The loader that LOADER names, set up for one EOS token and one chunk size."""

    def __init__(self, source_path: str, eos_id: int, chunk_size: int) -> None:
        self.module = import_loader(source_path)
        self.eos_id = eos_id
        self.chunk_size = chunk_size

    def open_dataset(self, path: Path, **options: Any) -> Any:
        lines = self.module.JsonlDataset("corpus", [str(path)], has_tokenized=True)
        # The records are tokenized already, so the loader needs only the tokenizer's EOS.
        tokenizer = SimpleNamespace(eos_token_id=self.eos_id)
        return self.module.CorpusDataset(lines, tokenizer, chunk_size=self.chunk_size, **options)

    def make_batches(self, dataset: Any) -> DataLoader:
        return DataLoader(dataset, BATCH_SIZE, collate_fn=self.module.data_collator)


def main() -> None:
    parser = make_corpus_parser(__doc__)
    parser.add_argument("loader", metavar="LOADER")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    loader = ReferenceLoader(args.loader, tokenizer.eos_token_id, args.chunk_size)

    # The loader expects the text under "contents", and its ids under "token".
    records = list(read_records(args.corpus))
    for record in records:
        text = record.pop("text")
        record["contents"] = text
        record["token"] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    with tempfile.TemporaryDirectory() as scratch:
        compare_defragment(loader, records, Path(scratch))
        compare_packed_stream(loader, records, Path(scratch), args)


def import_loader(path: str) -> Any:
    """Import the loader's source, and supply the two modules of its own project that it imports."""

    def load_offset(jsonl_path: str) -> list[int]:
        with open(jsonl_path, "rb") as lines:
            return [0, *accumulate(len(line) for line in lines)][:-1]

    utils: Any = SimpleNamespace(load_offset=load_offset, load_iter_order=None)
    sys.modules["utils"] = utils
    sys.modules["retrieval_packing"] = defrag
    source = Path(path).read_text()
    module = ModuleType("loader")
    # Anything before the first import is skipped, since it need not be Python.
    exec(source[source.index("import ") :], module.__dict__)
    module.logger.setLevel("WARNING")
    return module


def compare_defragment(loader: ReferenceLoader, records: list[Record], scratch: Path) -> None:
    """Print the quality and the speed of the loader with `defragment`, and the speed of rank-bm25."""
    path = scratch / "records.jsonl"
    write_records(path, records)
    dataset = loader.open_dataset(
        path,
        defragment_config=defrag.DefragmentConfig(BUFFER_SIZE, caller_emits_full_chunks=True),
        defragmentation_fn=defrag.defragment,
        retriever=BM25Retriever(),
    )
    chunks = [sample["input_ids"] for sample in dataset]  # This also compiles the kernels.
    corpus_tokens = sum(len(record["token"]) + 1 for record in records)
    unserved_tokens = corpus_tokens - len(chunks) * loader.chunk_size
    linked_share = measure_linked_share(chunks, records, loader.eos_id)
    print(f"defragment: linked rate {linked_share:.3f}, {unserved_tokens} tokens left")

    defragment_rate = measure_rate(loader.make_batches(dataset))
    rank_bm25_rate = measure_rank_bm25_rate(records)
    rates = f"defragment {defragment_rate:,.0f} tokens/s, rank-bm25 loop {rank_bm25_rate:,.0f}"
    print(f"{rates}: {defragment_rate / rank_bm25_rate:.0f} times as fast")


def compare_packed_stream(
    loader: ReferenceLoader, records: list[Record], scratch: Path, args: argparse.Namespace
) -> None:
    """Print the speed of `PackedStream` and of the loader's random packing, on the same tokens."""
    path = scratch / "tokens.jsonl"
    write_records(path, [{"token": record["token"]} for record in records])
    packed = defrag.pack(
        path, scratch / "out", tokenizer=args.tokenizer, chunk_size=args.chunk_size
    )
    stream_rates = []
    loader_rates = []
    for _ in range(STREAM_RUNS):
        stream = PackedStream(packed.path, batch_size=BATCH_SIZE, seed=1)
        stream_rates.append(measure_rate(DataLoader(stream, BATCH_SIZE, collate_fn=Collator())))
        loader_rates.append(measure_rate(loader.make_batches(loader.open_dataset(path))))
    stream_rate = statistics.median(stream_rates)
    loader_rate = statistics.median(loader_rates)
    rates = f"PackedStream {stream_rate:,.0f} tokens/s, the loader {loader_rate:,.0f}"
    print(f"{rates}: {stream_rate / loader_rate:.1f} times as fast")


def measure_rate(batches: Iterable[Any]) -> float:
    """Consume the batches, and return the tokens that they gave in a second."""
    started = time.perf_counter()
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    return tokens / (time.perf_counter() - started)


def measure_rank_bm25_rate(records: list[Record]) -> float:
    """Return the tokens a second of chaining one buffer's documents, with a query for each.

    The time that building the index takes is not counted.
    """
    documents = [record["contents"].lower().split() for record in records[:BUFFER_SIZE]]
    index = BM25Okapi(documents)
    is_unused = np.ones(len(documents), bool)
    current = 0
    tokens = 0
    started = time.perf_counter()
    for _ in range(RANK_BM25_QUERIES):
        is_unused[current] = False
        tokens += len(records[current]["token"]) + 1
        scores = index.get_scores(documents[current])
        current = int(np.where(is_unused, scores, -np.inf).argmax())
    return tokens / (time.perf_counter() - started)


def measure_linked_share(chunks: list[list[int]], records: list[Record], eos_id: int) -> float:
    """Return the share of the documents with links that share a chunk with one that they link to.

    Documents are recognized by their tokens, so only uncut ones count.
    """
    record_of_tokens = {tuple(record["token"]): record for record in records}
    ids_beside_a_link = set()
    for chunk in chunks:
        fragment_ends = np.flatnonzero(np.array(chunk) == eos_id) + 1
        keys = [tuple(fragment[:-1]) for fragment in np.split(np.array(chunk), fragment_ends)]
        members = [record_of_tokens[key] for key in keys if key in record_of_tokens]
        member_ids = {record["id"] for record in members}
        for record in members:
            linked_ids = set(record.get("links", ())) - {record["id"]}
            if linked_ids & member_ids:
                ids_beside_a_link.add(record["id"])
    documents_with_links = sum(bool(record.get("links")) for record in records)
    return len(ids_beside_a_link) / max(documents_with_links, 1)


if __name__ == "__main__":
    main()
