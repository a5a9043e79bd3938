"""Inputs that are small on disk but large in memory, under --memory 512MB; and very many small files."""

import argparse
import base64
import gzip
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from eval.speed.timing import Command, measure, pack, race

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default="openai-community/gpt2")
parser.add_argument("--files", type=int, default=70_000)
parser.add_argument("--runs", type=int, default=1)
args = parser.parse_args()
LINE = "12:00:01 worker 7 finished its task and asked for another one\n"


def limited(corpus: Path, *flags: str) -> Command:
    return pack(corpus, args.tokenizer, 2048, "--memory", "512MB", "--workers", 1, *flags)


with tempfile.TemporaryDirectory() as temporary:
    root = Path(temporary)
    for name in ("logs", "records", "texts"):
        (root / name).mkdir()
    pq.write_table(pa.table({"text": pa.repeat(LINE * 500, 12_000)}), root / "repeated.parquet")
    for number in range(150):
        (root / f"logs/{number}.log.gz").write_bytes(gzip.compress(LINE.encode() * 30_000))
    long_id = [{"id": "x" * (1 << 20), "text": LINE * 200_000}, {"text": LINE}]
    (root / "id.jsonl").write_text("\n".join(map(json.dumps, long_id)))
    (root / "letter.txt").write_text("a" * 50_000_000)
    (root / "book.jsonl").write_text(json.dumps({"text": LINE * 800_000}))
    (root / "noise.txt").write_bytes(base64.encodebytes(random.Random(0).randbytes(30_000_000)))
    measure(limited(root / "logs/0.log.gz"))  # compiles the kernels
    race(
        {
            "Parquet of one repeated text": limited(root / "repeated.parquet"),
            "150 small .gz logs": limited(root / "logs"),
            "a 1 MB id, set aside": limited(root / "id.jsonl", "--on-error", "skip"),
            "50 MB of one letter": limited(root / "letter.txt"),
            "one record of 50 MB": limited(root / "book.jsonl"),
            "40 MB in which no word recurs": limited(root / "noise.txt"),
        },
        args.runs,
    )
    for number in range(args.files):
        (root / f"texts/{number}.txt").write_text(text := f"document {number}: {LINE}")
        (root / f"records/{number}.jsonl").write_text(json.dumps({"text": text}))
    kinds = {
        f"{args.files:,} {name}": pack(root / name, args.tokenizer, 2048)
        for name in ("texts", "records")
    }
    texts, records = race(kinds, args.runs).values()
print(f"one-record files take {records.seconds / texts.seconds:.2f} times as long as text files")
