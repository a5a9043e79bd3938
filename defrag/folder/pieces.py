"""Read the tokens of single spans out of a packed folder, for a repack or a shuffle."""

import numpy as np
import pyarrow as pa

from defrag.documents.fetch import TARGETS, TOKENS, SpanTokens
from defrag.folder.reader import FolderReader
from defrag.support.arrays import Array, arrow_to_numpy, group_rows_by_value


def copy_from_folder(
    tokens: SpanTokens, folder: FolderReader, spans: Array, chunks: Array, offsets: Array
) -> None:
    """Fill in the `spans` of `tokens`, which lie at these `offsets` of a folder's `chunks`."""
    shards, rows = np.divmod(chunks, folder.layout["chunks_per_shard"])
    for shard, indices in group_rows_by_value(shards):
        starts = rows[indices] * folder.chunk_size + offsets[indices]
        tokens.copy(TOKENS, spans[indices], folder.map_rows(shard, "chunks").ravel(), starts)
        target_bits = folder.map_rows(shard, "targets")
        if target_bits is not None:
            # Targets are stored as bits, so only the chunks that are needed are unpacked.
            needed_rows, unpacked_row = np.unique(rows[indices], return_inverse=True)
            targets = np.unpackbits(target_bits[needed_rows], 1, folder.chunk_size).ravel()
            starts = unpacked_row * folder.chunk_size + offsets[indices]
            tokens.copy(TARGETS, spans[indices], targets, starts)


def with_tokens(
    spans: pa.Table, folder: FolderReader, chunks: Array, *, has_targets: bool
) -> pa.Table:
    """Return spans that lie in these `chunks` of a folder, with their tokens as a column.

    With `has_targets` they get a column of targets, even if this folder holds only plain text.
    """
    tokens = SpanTokens(arrow_to_numpy(spans["length"]), folder.layout["dtype"], has_targets)
    copy_from_folder(tokens, folder, np.arange(len(spans)), chunks, arrow_to_numpy(spans["offset"]))
    return tokens.append_to(spans)
