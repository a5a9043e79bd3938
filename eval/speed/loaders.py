"""Inside a training process: `defragment` and the streaming dataset, against what they replace.

LOADER is the source file of a loader with JsonlDataset and CorpusDataset classes, as in the code
of Zhao et al. (arXiv 2402.13991).
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import fsspec
import numpy as np
from rank_bm25 import BM25Okapi
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import defrag
from defrag.training import Collator, PackedStream
from eval.common import make_corpus_parser
from retrievers import BM25Retriever

BUFFER, BATCH, PLAIN_QUERIES = 4096, 8, 200


def import_loader(path: str) -> Any:
    """The loader, with the two modules of its own project that it imports supplied."""

    def load_offset(name: str) -> list[int]:
        with open(name, "rb") as lines:
            return [0, *accumulate(map(len, lines))][:-1]

    sys.modules["retrieval_packing"] = defrag
    sys.modules["utils"] = SimpleNamespace(load_offset=load_offset, load_iter_order=None)
    source, module = Path(path).read_text(), ModuleType("loader")
    exec(source[source.index("import ") :], module.__dict__)
    module.logger.setLevel("WARNING")
    return module


def rate(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    return sum(batch["input_ids"].numel() for batch in batches) / (time.perf_counter() - started)


def plain_loop_rate(records: list[dict[str, Any]]) -> float:
    """One rank-bm25 query a fragment over one buffer. Building its index is not counted."""
    words = [record["contents"].lower().split() for record in records[:BUFFER]]
    index, free = BM25Okapi(words), np.ones(len(words), bool)
    started, current, tokens = time.perf_counter(), 0, 0
    for _ in range(PLAIN_QUERIES):
        free[current], tokens = False, tokens + len(records[current]["token"]) + 1
        current = int(np.where(free, index.get_scores(words[current]), -np.inf).argmax())
    return tokens / (time.perf_counter() - started)


def link_mates(chunks: list[list[int]], records: list[dict[str, Any]], eos: int) -> float:
    """Only documents that are whole in a chunk can score."""
    by_tokens, hits = {tuple(record["token"]): record for record in records}, set()
    for chunk in chunks:
        parts = np.split(chunk, np.flatnonzero(np.array(chunk) == eos) + 1)
        found = [by_tokens[key] for part in parts if (key := tuple(part[:-1])) in by_tokens]
        ids = {record["id"] for record in found}
        hits |= {r["id"] for r in found if ids & set(r.get("links", ())) - {r["id"]}}
    return len(hits) / max(sum(bool(record.get("links")) for record in records), 1)


parser = make_corpus_parser(__doc__)
parser.add_argument("loader", metavar="LOADER")
args = parser.parse_args()
theirs, tokenizer = import_loader(args.loader), AutoTokenizer.from_pretrained(args.tokenizer)
only_eos = SimpleNamespace(eos_token_id=tokenizer.eos_token_id)
with fsspec.open(args.corpus, "rt", compression="infer", encoding="utf-8") as lines:
    records = [json.loads(line) for line in lines]
for record in records:
    record["contents"] = record.pop("text")
    record["token"] = tokenizer.encode(record["contents"], add_special_tokens=False, verbose=False)

with tempfile.TemporaryDirectory() as scratch:
    full, bare = Path(scratch, "full.jsonl"), Path(scratch, "bare.jsonl")
    full.write_text("".join(json.dumps(record) + "\n" for record in records))
    bare.write_text("".join(json.dumps({"token": record["token"]}) + "\n" for record in records))

    def dataset(path: Path, **options: Any) -> Any:
        lines = theirs.JsonlDataset("corpus", [str(path)], has_tokenized=True)
        return theirs.CorpusDataset(lines, only_eos, chunk_size=args.chunk_size, **options)

    related = dataset(
        full, defragment_config=defrag.DefragmentConfig(BUFFER, caller_emits_full_chunks=True),
        defragmentation_fn=defrag.defragment, retriever=BM25Retriever(),
    )  # fmt: skip
    chunks = [sample["input_ids"] for sample in related]  # also compiles the kernels
    left = sum(len(record["token"]) + 1 for record in records) - len(chunks) * args.chunk_size
    print(
        f"defragment: link mates {link_mates(chunks, records, only_eos.eos_token_id):.3f}, {left} tokens left"
    )
    ours = rate(DataLoader(related, BATCH, collate_fn=theirs.data_collator))
    plain = plain_loop_rate(records)
    print(f"defragment {ours:,.0f} tokens/s, rank-bm25 loop {plain:,.0f}: {ours / plain:.0f} times")

    packed = defrag.pack(
        bare, Path(scratch, "out"), tokenizer=args.tokenizer, chunk_size=args.chunk_size
    )
    ours, random = np.median(
        [
            (
                rate(
                    DataLoader(
                        PackedStream(packed.path, batch_size=BATCH, seed=1),
                        BATCH,
                        collate_fn=Collator(),
                    )
                ),
                rate(DataLoader(dataset(bare), BATCH, collate_fn=theirs.data_collator)),
            )
            for _ in range(3)
        ],
        axis=0,
    )
    print(f"PackedStream {ours:,.0f} tokens/s, the loader {random:,.0f}: {ours / random:.1f} times")
