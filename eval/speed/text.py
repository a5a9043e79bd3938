"""From text to chunks: `defrag pack` against the usual `datasets` pipeline."""

from pathlib import Path

from eval.common import make_corpus_parser
from eval.speed.timing import measure, pack, race

parser = make_corpus_parser(__doc__, chunk_size=8192)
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
