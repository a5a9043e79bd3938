"""Measure what one loader worker serves in a second of CPU, from many full shards against one.

The epoch is shuffled. The corpus is repeated to fill one shard, with ids and a kept field. The other
shards are hard links to it, so this measures the loader with its checks, and not the disk.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import defrag
from defrag.training import PackedStream
from eval.common import make_corpus_parser, read_texts

SHARD_TOKENS = 1 << 24
TIMED_SAMPLES = 2000
RUNS = 5


def main() -> None:
    parser = make_corpus_parser(__doc__)
    parser.add_argument("--shards", type=int, default=600)
    args = parser.parse_args()
    chunks_per_shard = SHARD_TOKENS // args.chunk_size

    with tempfile.TemporaryDirectory() as scratch:
        packed = pack_at_least(chunks_per_shard, args, Path(scratch))
        resharded = defrag.shuffle(packed, Path(scratch, "full"), shard_chunks=chunks_per_shard)
        source = Path(resharded.path)
        one_shard = repeat_first_shard(source, Path(scratch, "one"), 1)
        many_shards = repeat_first_shard(source, Path(scratch, "many"), args.shards)
        one_shard_rates = []
        many_shards_rates = []
        for epoch in range(1, RUNS + 1):
            one_shard_rates.append(measure_rate(one_shard, epoch))
            many_shards_rates.append(measure_rate(many_shards, epoch))

        spans = packed.report()["packed"]["fragments_per_chunk"]["mean"]
        (index_file,) = source.glob("index-00000.*")
        (chunks_file,) = source.glob("chunks-00000.*")
        index_share = index_file.stat().st_size / chunks_file.stat().st_size

    one_rate = statistics.median(one_shard_rates)
    many_rate = statistics.median(many_shards_rates)
    ratio = many_rate / one_rate
    print(f"{spans:.1f} spans a chunk; the index is {index_share:.1%} of the tokens")
    print(f"1 shard: {one_rate / 1e6:.1f} M tokens a second of CPU")
    print(f"{args.shards} shards: {many_rate / 1e6:.1f} M, which is {ratio:.2f} of that")


def pack_at_least(chunks: int, args: argparse.Namespace, scratch: Path) -> defrag.PackedFolder:
    """Pack the corpus, repeated as often as it takes to get so many chunks."""

    def pack_records(records: list[dict[str, str]], name: str) -> defrag.PackedFolder:
        return defrag.pack(
            records,
            scratch / name,
            tokenizer=args.tokenizer,
            chunk_size=args.chunk_size,
            strategy="best-fit",
            keep_field="url",
        )

    records = [
        {"id": f"d{number}", "url": f"corpus/{number}.html", "text": text}
        for number, text in enumerate(read_texts(args.corpus))
    ]
    packed = pack_records(records, "once")
    if len(packed) >= chunks:
        return packed
    repeated = []
    for repeat in range(chunks // len(packed) + 1):
        repeated += [record | {"id": f"{record['id']}-{repeat}"} for record in records]
    return pack_records(repeated, "repeated")


def repeat_first_shard(source: Path, output: Path, shards: int) -> Path:
    """Make a folder of so many hard links to the source's first shard, and return its path.

    Only a loader can read that folder, since all its spans files have the same chunk numbers.
    """
    manifest = json.loads((source / "manifest.json").read_text())
    first_shard = {name: entry for name, entry in manifest["files"].items() if "-00000." in name}
    manifest["files"] = {}
    manifest["chunks"] = shards * manifest["chunks_per_shard"]
    output.mkdir()
    for shard in range(shards):
        for name, entry in first_shard.items():
            link_name = name.replace("00000", f"{shard:05d}")
            os.link(source / name, output / link_name)
            manifest["files"][link_name] = entry
    (output / "manifest.json").write_text(json.dumps(manifest))
    return output


def measure_rate(folder: Path, epoch: int) -> float:
    """Return the tokens that a stream serves in a second of CPU, at the start of an epoch."""
    stream = PackedStream(folder, batch_size=1)
    stream.set_epoch(epoch)
    samples = iter(stream)
    next(samples)  # The first sample also pays for working out the epoch's order.
    started = time.process_time()
    tokens = sum(len(sample["input_ids"]) for sample in itertools.islice(samples, TIMED_SAMPLES))
    return tokens / (time.process_time() - started)


if __name__ == "__main__":
    main()
