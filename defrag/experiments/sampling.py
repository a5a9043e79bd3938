"""This module reads a corpus once, and tokenizes a uniform sample of it into memory.

`compare` and `trial` both start here. It is reservoir sampling: each record gets a random sampling
key, and the records with the lowest keys are kept.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.read.inputs import Inputs, check_options_apply, find_sources
from defrag.read.records import MAX_RECORD_BYTES, RecordBlock, read_by_columns
from defrag.read.sources import Source, bundle_small_files, describe_sources
from defrag.support.arrays import Array, make_rng
from defrag.support.errors import DefragError
from defrag.support.workers import start_workers
from defrag.tokenize.blocks import BlockTokenizer


class CorpusSample(NamedTuple):
    """The sampled documents, and the number of records in the whole input."""

    buffer: Buffer
    record_count: int


class _Candidates(NamedTuple):
    """The records of one block that may still be in the sample."""

    rows: RecordBlock
    #: Each record's position in the input.
    docs: Array
    #: Each record's sampling key, which is uniform in [0, 1).
    keys: Array


def read_sample(
    inputs: Inputs, tokenizing: BlockTokenizer, size: int, threads: int = 1
) -> CorpusSample:
    """Draw at most `size` records uniformly from the inputs, and tokenize them.

    The user's seed has no effect on the draw, so that runs with several seeds share their documents.
    """
    settings = tokenizing.settings
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_workers(threads, progress=False) as workers,
    ):
        sources = find_sources(
            inputs, tokenizing.tokenizer.make_read_context(settings), Path(scratch)
        )
        check_options_apply(settings, inputs, sources)
        blocks, record_count = _draw_records(bundle_small_files(sources), size)
        _, buffer = tokenizing.tokenize_in_memory(
            [block.rows for block in blocks], describe_sources(sources), workers
        )
    if buffer.has_text_beside_examples:
        raise DefragError(
            f"Cannot measure {describe_sources(sources)}, which has both plain text and fine-tuning "
            "examples. They never share a chunk, so measure each kind by itself."
        )
    # The buffer numbers its documents within the sample. They get their numbers in the input back.
    input_positions = np.concatenate([block.docs for block in blocks])
    return CorpusSample(replace(buffer, docs=input_positions[buffer.docs]), record_count)


def _draw_records(sources: list[Source], size: int) -> tuple[list[_Candidates], int]:
    """Return the `size` records with the lowest random keys, by block, and the count of all records."""
    rng = make_rng(0, "sample")
    reservoir: list[_Candidates] = []
    record_count = 0
    cutoff = 1.0
    for source in sources:
        for read_block in source.blocks():
            rows = read_by_columns(read_block, MAX_RECORD_BYTES)
            block_size = len(rows.lines)
            docs = np.arange(record_count, record_count + block_size)
            record_count += block_size
            reservoir += _keep_below(cutoff, [_Candidates(rows, docs, rng.random(block_size))])
            # Pruning only at twice the size bounds the memory, and keeps the total time linear.
            if sum(len(block.keys) for block in reservoir) > 2 * size:
                cutoff = _find_cutoff(reservoir, size)
                reservoir = _keep_below(cutoff, reservoir)
    return _keep_below(_find_cutoff(reservoir, size), reservoir), record_count


def _find_cutoff(blocks: list[_Candidates], size: int) -> float:
    """Return the key that has `size` keys below it, or 1 if there are no more keys than that."""
    keys = np.concatenate([[1.0], *(block.keys for block in blocks)])
    if len(keys) <= size:
        return 1.0
    return float(np.partition(keys, size)[size])


def _keep_below(cutoff: float, blocks: Iterable[_Candidates]) -> list[_Candidates]:
    """Return the blocks with only the records whose keys are below `cutoff`, and no empty blocks."""
    kept_blocks = []
    for block in blocks:
        kept = np.flatnonzero(block.keys < cutoff)
        if len(kept) == 0:
            continue
        rows = block.rows
        if len(kept) < len(block.keys):
            rows = rows.take(kept.tolist())
        kept_blocks.append(_Candidates(rows, block.docs[kept], block.keys[kept]))
    return kept_blocks
