"""Time and memory at four times a corpus, with one worker and two, and on awkward corpora."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import orjson

from eval.common import make_corpus_parser, read_texts, tokenize_corpus
from eval.speed.copies import write_copies
from eval.speed.timing import measure, pack, race, twice_at_once

COPIES = 4


def tiny(count: int, shared: str = "") -> Iterator[str]:
    numbers = np.random.default_rng(0).zipf(1.2, (count, 4)) % 100_000
    return (
        f"{shared}w{a} w{b} w{c} w{d}"
        for part in np.array_split(numbers, 100)
        for a, b, c, d in part.tolist()
    )


def written(path: Path, texts: Iterable[str]) -> Path:
    with path.open("wb") as file:
        file.writelines(orjson.dumps({"text": text}) + b"\n" for text in texts)
    return path


parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--only", choices=["large", "awkward"])
parser.add_argument(
    "--keep", type=Path, help="a folder that keeps the derived corpora between runs"
)
args = parser.parse_args()
job = (args.tokenizer, args.chunk_size)

with tempfile.TemporaryDirectory() as temporary:
    scratch = args.keep or Path(temporary)
    once, large, small, same, common = (
        scratch / f"{name}.jsonl" for name in ("once", "large", "small", "same", "common")
    )
    if not common.exists():
        tokens = COPIES * int(tokenize_corpus(args.corpus, args.tokenizer).lengths.sum())
        files = write_copies(args.corpus, args.tokenizer, tokens, Path(temporary, "copies"))
        written(once, read_texts(str(files[0])))
        written(large, (text for file in files for text in read_texts(str(file))))
        written(small, tiny(5_000_000))
        written(same, ["The very same short document, over and over and over again."] * 1_000_000)
        written(common, tiny(1_000_000, "everywhere "))
    measure(pack(once, *job, "--limit", 2000, "--buffer-size", 1000))  # compiles the kernels
    if args.only != "awkward":
        costs = race(
            {
                "the corpus": pack(once, *job, "--workers", 2),
                "four times, two workers": pack(large, *job, "--workers", 2),
                "four times, one worker": pack(large, *job, "--workers", 1),
                "the corpus, one worker": pack(once, *job, "--workers", 1),
                "two such runs at once": twice_at_once(pack(once, *job, "--workers", 1)),
            },
            args.runs,
        )
        base, two, one, alone, together = (cost.seconds for cost in costs.values())
        print(
            f"four times the corpus takes {two / base:.1f} times as long; two workers are "
            f"{one / two:.2f} times as fast as one, and two separate runs {2 * alone / together:.2f}"
        )
    if args.only != "large":
        awkward = {
            "5 million tiny documents": pack(small, *job, "--workers", 2),
            "a million identical documents": pack(same, *job, "--workers", 2),
            "one term in a million documents": pack(common, *job, "--workers", 2),
            "chunk size 131,072": pack(once, args.tokenizer, 131_072, "--workers", 2),
        }
        race(awkward, args.runs)
