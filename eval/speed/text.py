"""From text to chunks: `defrag pack` against the usual `datasets` pipeline."""

import argparse
from pathlib import Path

from eval.speed.timing import measure, pack, race

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", help="a JSONL file with a 'text' field")
parser.add_argument("--tokenizer", default="openai-community/gpt2")
parser.add_argument("--chunk-size", type=int, default=8192)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()

peers = Path(__file__).with_name("peers.py")
job = (args.corpus, args.tokenizer, args.chunk_size)
measure(pack(*job))  # compiles the kernels and fetches the tokenizer; no tokens are kept
costs = race(
    {"defrag": pack(*job), "datasets": lambda scratch: [peers, "group_texts", *job, scratch]},
    args.runs,
)
print(f"defrag is {costs['datasets'].seconds / costs['defrag'].seconds:.1f} times as fast")
