"""From pre-tokenized Parquet to chunks: `defrag pack` against TRL's `pack_dataset`."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from eval.common import make_corpus_parser, tokenize_corpus
from eval.speed.timing import measure, pack, race

parser = make_corpus_parser(__doc__, chunk_size=8192)
parser.add_argument("--runs", type=int, default=3)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    buffer, path = tokenize_corpus(args.corpus, args.tokenizer), Path(folder, "tokens.parquet")
    tokens = buffer.gather(np.arange(len(buffer)), 0 * buffer.lengths, buffer.lengths)
    offsets = pa.array([0, *buffer.lengths.cumsum()], pa.int32())
    ids = pa.ListArray.from_arrays(offsets, pa.array(tokens, pa.int32()))
    pq.write_table(pa.table({"input_ids": ids}), path, row_group_size=1000)
    ours, peers = pack(path, args.tokenizer, args.chunk_size), Path(__file__).with_name("peers.py")
    measure(ours)  # compiles the kernels
    costs = race(
        {
            "defrag": ours,
            "TRL": lambda scratch: [peers, "trl_packing", path, args.chunk_size, scratch],
        },
        args.runs,
    )
print(f"defrag takes {costs['defrag'].seconds / costs['TRL'].seconds:.2f} times TRL's time")
