"""Time `defrag pack` from pre-tokenized Parquet to chunks, against TRL's `pack_dataset`."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from eval.common import make_corpus_parser, tokenize_corpus
from eval.speed import peers
from eval.speed.timing import compare_commands, measure, pack_command


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        parquet = Path(folder, "tokens.parquet")
        write_token_ids(args.corpus, args.tokenizer, parquet)

        def trl_command(scratch: Path) -> list[object]:
            return [peers.__file__, "trl_packing", parquet, args.chunk_size, scratch]

        defrag_command = pack_command(parquet, args.tokenizer, args.chunk_size)
        measure(defrag_command)  # This compiles the kernels.
        costs = compare_commands({"defrag": defrag_command, "TRL": trl_command}, args.runs)
    print(f"defrag takes {costs['defrag'].seconds / costs['TRL'].seconds:.2f} times TRL's time")


def write_token_ids(corpus: str, tokenizer: str, path: Path) -> None:
    """Tokenize the corpus, and write it as a Parquet file with the column `input_ids`."""
    documents = tokenize_corpus(corpus, tokenizer).to_fragments()
    offsets = pa.array(documents.offsets, pa.int32())
    input_ids = pa.ListArray.from_arrays(offsets, pa.array(documents.tokens, pa.int32()))
    pq.write_table(pa.table({"input_ids": input_ids}), path, row_group_size=1000)


if __name__ == "__main__":
    main()
