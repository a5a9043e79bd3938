"""Repacking a packed folder at another length, against packing its text afresh."""

import tempfile
from pathlib import Path

from eval.common import make_corpus_parser
from eval.speed.timing import measure, pack, race

parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--first-size", type=int, default=2048)
parser.add_argument("--runs", type=int, default=5)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as kept:
    measure(lambda _: pack(args.corpus, args.tokenizer, args.first_size)(Path(kept)))
    job = args.tokenizer, args.chunk_size
    costs = race(
        {"fresh": pack(args.corpus, *job), "repacked": pack(Path(kept, "out"), *job)}, args.runs
    )
print(f"repacking takes {costs['repacked'].seconds / costs['fresh'].seconds:.2f} of the time")
