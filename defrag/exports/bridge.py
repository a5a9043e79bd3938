"""Write Megatron-Bridge's packed fine-tuning file, a Parquet file with one row for each chunk.

Its reader splits a row into sequences at `seq_start_id`, and a sequence is an attention span. It
takes all tokens of a sequence but the last as inputs, and all but the first as labels. It applies
`loss_mask` by the inputs' positions, so the mask is stored one token to the left of its labels.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.batches.layout import flatten_lengths
from defrag.exports.part import ExportPart
from defrag.exports.rows import lay_out_nonempty, split_numbers, write_tables
from defrag.folder.shards import Chunks
from defrag.support.arrays import lengths_to_offsets

#: Megatron-Bridge knows a packed file by this ending.
SUFFIX = ".idx.parquet"


def write_bridge(part: ExportPart) -> list[str]:
    """Write PATH.idx.parquet, and return notes on how to train on it."""
    part.run_in_one_task(_write_file)  # a Parquet file can have only one writer
    path_setting = "packed_val_data_path" if part.folder.is_validation else "packed_train_data_path"
    return [
        f"In Megatron-Bridge, set {path_setting} to {part.stem.name}{SUFFIX}.",
        f"Set seq_length and packed_sequence_size to {part.chunk_size}, and the micro batch size "
        "to 1. Leave answer_only_loss on, or the loss mask is ignored.",
        f"The column seq_start_id gives {part.attention} attention. The sequences are not padded, "
        "so leave pad_seq_to_mult at 1, and do not use context parallelism.",
    ]


def _write_file(part: ExportPart) -> None:
    tables = (_build_table(batch, part.attention) for batch in part.iter_batches())
    with part.create_file(SUFFIX) as file:
        write_tables(tables, partial(pq.ParquetWriter, file, compression="zstd"))


def _build_table(chunks: Chunks, attention: str) -> pa.Table:
    """Return a table with a row, without padding, for each chunk that is not empty."""
    chunks, layout = lay_out_nonempty(chunks, attention)
    token_offsets = lengths_to_offsets(chunks.token_counts)
    # A sequence's first token has no label, so the shift gives each sequence's last token a 0.
    loss_mask = np.roll(layout.is_labelled[layout.is_text], -1)
    starts_by_row = [lengths_to_offsets(lengths)[:-1].tolist() for lengths in layout.spans]
    sequence_offsets = lengths_to_offsets([len(starts) for starts in starts_by_row])
    return pa.table(
        {
            "input_ids": split_numbers(layout.tokens[layout.is_text], token_offsets),
            "loss_mask": split_numbers(loss_mask, token_offsets).cast(pa.list_(pa.int8())),
            "seq_start_id": split_numbers(flatten_lengths(starts_by_row), sequence_offsets),
        }
    )
