"""What links, sets and many values of --within cost, against the default on the same corpus."""

import tempfile
from pathlib import Path

import fsspec
import orjson

from eval.common import make_corpus_parser
from eval.speed.timing import measure, pack, race

parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--link-field")
parser.add_argument("--keep-together")
parser.add_argument("--within", type=int, nargs="*", default=[], help="numbers of values to try")
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    corpus = Path(scratch, "corpus.jsonl")
    with (
        fsspec.open(args.corpus, "rt", compression="infer", encoding="utf-8") as lines,
        corpus.open("wb") as file,
    ):
        for number, line in enumerate(lines):
            values = {f"of {count}": number % count for count in args.within}
            file.write(orjson.dumps(orjson.loads(line) | values) + b"\n")
    ways = [[], *(["--within", f"of {count}"] for count in args.within)]
    if args.link_field:
        ways.append(["--link-field", args.link_field])
    if args.keep_together:
        ways.append(["--keep-together", args.keep_together, "--order-by", "id"])
    job = corpus, args.tokenizer, args.chunk_size
    commands = {" ".join(flags[:2]) or "default": pack(*job, *flags) for flags in ways}
    for command in commands.values():
        measure(command)  # compiles the kernels
    costs = race(commands, args.runs)
for name, cost in list(costs.items())[1:]:
    print(f"{name} takes {cost.seconds / costs['default'].seconds:.2f} times the default's time")
