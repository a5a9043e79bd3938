"""Each stage's share of a `pack`, beside the floor: importing, reading and tokenizing alone."""

import subprocess
import sys
import tempfile
import time

from eval.common import corpus_parser
from eval.speed.timing import measure, pack

# The stages log their times at debug level.
RUN = """
import logging, sys
logging.basicConfig(format="%(message)s")
logging.getLogger("defrag").setLevel("DEBUG")
import defrag
defrag.pack(sys.argv[1], sys.argv[2], tokenizer=sys.argv[3], chunk_size=int(sys.argv[4]))
"""

args = corpus_parser(__doc__, chunk_size=8192).parse_args()
measure(pack(args.corpus, args.tokenizer, args.chunk_size))  # compiles the kernels
with tempfile.TemporaryDirectory() as scratch:
    started = time.perf_counter()
    arguments = [
        sys.executable,
        "-c",
        RUN,
        args.corpus,
        scratch,
        args.tokenizer,
        str(args.chunk_size),
    ]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    total = time.perf_counter() - started
stages = {
    line.split(" took ")[0]: float(line.split()[-2])
    for line in log.splitlines()
    if " took " in line
}
stages = {"starting and ending": total - sum(stages.values()), **stages}
for name, seconds in stages.items():
    print(f"{name:<22}{seconds:6.2f} s{seconds / total:6.0%}")
floor = stages["starting and ending"] + stages["tokenizing"]
print(f"the floor is {floor:.2f} s of {total:.2f} s, or {floor / total:.0%}")
