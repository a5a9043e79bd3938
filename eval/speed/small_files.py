"""Many small JSONL files against the same records in one."""

import tempfile
from pathlib import Path

import fsspec

from eval.common import make_corpus_parser
from eval.speed.timing import measure, pack, race

parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--files", type=int, default=5000)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()

with (
    tempfile.TemporaryDirectory() as scratch,
    fsspec.open(args.corpus, compression="infer") as file,
):
    one, many, lines = (
        Path(scratch, "one.jsonl"),
        Path(scratch, "many"),
        file.read().splitlines(keepends=True),
    )
    one.write_bytes(b"".join(lines))
    many.mkdir()
    for number in range(args.files):
        own = lines[number * len(lines) // args.files : (number + 1) * len(lines) // args.files]
        (many / f"{number:06}.jsonl").write_bytes(b"".join(own))
    commands = {path.name: pack(path, args.tokenizer, args.chunk_size) for path in (one, many)}
    measure(commands[one.name])  # compiles the kernels
    single, several = race(commands, args.runs).values()
print(f"{args.files:,} files take {several.seconds / single.seconds:.2f} times as long as one")
