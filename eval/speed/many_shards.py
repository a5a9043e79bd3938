"""What one loader worker serves in a second of CPU, in a shuffled epoch over many full shards.

The corpus is repeated to fill one shard, with ids and a kept field. The other shards are hard links
to it, so this measures the loader, with its checks, and not the disk.
"""

import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import fsspec

import defrag
from defrag.training import PackedStream
from eval.common import make_corpus_parser

SHARD_TOKENS, SAMPLES, RUNS = 1 << 24, 2000, 5


def linked(folder: Path, output: Path, shards: int) -> Path:
    """The first shard, so many times. Only a loader can read that: the spans files number it alike."""
    manifest = json.loads((folder / "manifest.json").read_text())
    first = {name: entry for name, entry in manifest["files"].items() if "-00000." in name}
    manifest |= {"files": {}, "chunks": shards * manifest["chunks_per_shard"]}
    output.mkdir()
    for number, name in itertools.product(range(shards), first):
        os.link(folder / name, output / (own := name.replace("00000", f"{number:05d}")))
        manifest["files"][own] = first[name]
    (output / "manifest.json").write_text(json.dumps(manifest))
    return output


def rate(folder: Path, epoch: int) -> float:
    stream = PackedStream(folder, batch_size=1)
    stream.set_epoch(epoch)
    samples = iter(stream)
    next(samples)  # works out the epoch's order
    started = time.process_time()
    tokens = sum(len(sample["input_ids"]) for sample in itertools.islice(samples, SAMPLES))
    return tokens / (time.process_time() - started)


parser = make_corpus_parser(__doc__)
parser.add_argument("--shards", type=int, default=600)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    with fsspec.open(args.corpus, "rt", compression="infer", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    options = {"chunk_size": args.chunk_size, "strategy": "best-fit", "keep_field": "url"}
    records = [{"id": f"d{i}", "url": f"corpus/{i}.html", "text": t} for i, t in enumerate(texts)]
    packed = defrag.pack(records, Path(scratch, "once"), tokenizer=args.tokenizer, **options)
    if (rows := SHARD_TOKENS // args.chunk_size) > len(packed):
        repeats = range(rows // len(packed) + 1)
        records = [own | {"id": f"{own['id']}-{n}"} for n in repeats for own in records]
        packed = defrag.pack(records, Path(scratch, "more"), tokenizer=args.tokenizer, **options)
    full = defrag.shuffle(packed, Path(scratch, "full"), shard_chunks=rows).path
    folders = [linked(full, Path(scratch, f"{n}-shards"), n) for n in (1, args.shards)]
    runs = [[rate(folder, epoch + 1) for folder in folders] for epoch in range(RUNS)]
    one, many = map(statistics.median, zip(*runs, strict=True))
    sizes = {path.name.partition("-")[0]: path.stat().st_size for path in full.glob("*-00000.*")}
    spans = packed.report()["packed"]["fragments_per_chunk"]["mean"]
    print(
        f"{spans:.1f} spans a chunk; the index is {sizes['index'] / sizes['chunks']:.1%} of the tokens"
    )
    print(f"1 shard: {one / 1e6:.1f} M tokens a second of CPU")
    print(f"{args.shards} shards: {many / 1e6:.1f} M, which is {many / one:.2f} of that")
