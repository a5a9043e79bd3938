"""Measure the time and peak memory of `pack` on awkward inputs, which the script generates.

The first inputs are small on disk but large in memory, and are packed with --memory 512MB. Then very
many JSONL files of one record each are timed against as many text files.
"""

import argparse
import base64
import gzip
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from eval.common import DEFAULT_TOKENIZER, write_records
from eval.speed.timing import Command, compare_commands, measure, pack_command

CHUNK_SIZE = 2048
LINE = "12:00:01 worker 7 finished its task and asked for another one\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    parser.add_argument("--files", type=int, default=70_000, help="The number of small files.")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure_large_inputs(Path(scratch), args)
        measure_small_files(Path(scratch), args)


def measure_large_inputs(folder: Path, args: argparse.Namespace) -> None:
    def pack_in_512_mb(name: str, *flags: str) -> Command:
        limits = ["--memory", "512MB", "--workers", 1]
        return pack_command(folder / name, args.tokenizer, CHUNK_SIZE, *limits, *flags)

    write_large_inputs(folder)
    measure(pack_in_512_mb("logs/0.log.gz"))  # This compiles the kernels.
    commands = {
        "Parquet of one repeated text": pack_in_512_mb("repeated.parquet"),
        "150 small .gz logs": pack_in_512_mb("logs"),
        "a 1 MB id, set aside": pack_in_512_mb("id.jsonl", "--on-error", "skip"),
        "50 MB of one letter": pack_in_512_mb("letter.txt"),
        "one record of 50 MB": pack_in_512_mb("book.jsonl"),
        "40 MB in which no word recurs": pack_in_512_mb("noise.txt"),
    }
    compare_commands(commands, args.runs)


def write_large_inputs(folder: Path) -> None:
    pq.write_table(pa.table({"text": pa.repeat(LINE * 500, 12_000)}), folder / "repeated.parquet")
    (folder / "logs").mkdir()
    compressed_log = gzip.compress(LINE.encode() * 30_000)
    for number in range(150):
        (folder / f"logs/{number}.log.gz").write_bytes(compressed_log)
    record_with_long_id = {"id": "x" * (1 << 20), "text": LINE * 200_000}
    write_records(folder / "id.jsonl", [record_with_long_id, {"text": LINE}])
    (folder / "letter.txt").write_text("a" * 50_000_000)
    write_records(folder / "book.jsonl", [{"text": LINE * 800_000}])
    noise = random.Random(0).randbytes(30_000_000)
    (folder / "noise.txt").write_bytes(base64.encodebytes(noise))


def measure_small_files(folder: Path, args: argparse.Namespace) -> None:
    (folder / "texts").mkdir()
    (folder / "records").mkdir()
    for number in range(args.files):
        text = f"document {number}: {LINE}"
        (folder / f"texts/{number}.txt").write_text(text)
        (folder / f"records/{number}.jsonl").write_text(json.dumps({"text": text}))
    commands = {
        f"{args.files:,} {name}": pack_command(folder / name, args.tokenizer, CHUNK_SIZE)
        for name in ("texts", "records")
    }
    texts_cost, records_cost = compare_commands(commands, args.runs).values()
    ratio = records_cost.seconds / texts_cost.seconds
    print(f"one-record files take {ratio:.2f} times as long as text files")


if __name__ == "__main__":
    main()
