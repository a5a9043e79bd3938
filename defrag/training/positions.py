"""This module describes how far an `OnTheFlyStream` has come, for its saved state.

The input is identified by its content and not by its path, and the progress by the tokens that were
served and not by a plan. So a state still holds after the corpus has moved or the planner has changed.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from defrag.documents.buffer import Buffer
from defrag.earlier_releases import StreamDescription
from defrag.pipeline import Components, describe_settings
from defrag.read.files import COMPRESSED_SUFFIXES, InputFile
from defrag.read.packed import PackedSource
from defrag.read.records import RecordBlock
from defrag.read.reshaping import TruncatedSource
from defrag.read.sources import Source
from defrag.read.table_files import Arrow, Parquet
from defrag.read.text_files import TextFiles
from defrag.support.arrays import Array, concatenate_ranges, lengths_to_offsets, mark_run_starts
from defrag.support.files import compute_digest

# To identify a corpus, each rank reads this much of it at each start. More probes notice more edits,
# but delay the start.
_PROBE_COUNT = 32
_PROBE_BYTES = 1 << 20


class StreamPosition(NamedTuple):
    """A worker's progress through an epoch. The names of the fields are keys of saved states."""

    #: The block at which the current buffer starts, counted among the blocks that this worker reads.
    block: int = 0
    #: The row of that block at which the buffer starts.
    row: int = 0
    #: How many chunks of the buffer's plan were served.
    chunks: int = 0
    #: Which of the buffer's tokens those chunks held, as `ServedTokens.encode` gives it.
    served: str = ""
    #: A digest of the buffer's records.
    records: str = ""
    #: A digest of the buffer's tokens.
    tokens: str = ""


class TokenRanges(NamedTuple):
    """Ranges of tokens in a buffer. Range i has `lengths[i]` tokens of `docs[i]`, from `starts[i]` on."""

    docs: Array
    starts: Array
    lengths: Array


def compute_corpus_digest(sources: Sequence[Source]) -> str:
    """Return a digest of every file's size and of evenly spread probes, which cover all of a small corpus."""
    files = [file for source in sources for file in source.files]
    stride = len(files) // _PROBE_COUNT + 1
    probed_files = files[::stride]
    content_hash = xxhash.xxh3_64()
    for file in probed_files:
        with file.open_raw() as raw:
            for offset in _choose_probe_offsets(file, _PROBE_COUNT // len(probed_files)):
                raw.seek(offset)
                content_hash.update(raw.read(_PROBE_BYTES))
    outlines = [_outline_source(source) for source in sources]
    return compute_digest([outlines, content_hash.hexdigest()])


def _choose_probe_offsets(file: InputFile, max_probes: int) -> list[int]:
    """Return evenly spaced offsets from the file's start to its end, no more than it takes to cover it."""
    probe_count = min(max_probes, math.ceil(file.size / _PROBE_BYTES))
    last_offset = max(file.size - _PROBE_BYTES, 0)
    gap_count = max(probe_count - 1, 1)
    return [last_offset * number // gap_count for number in range(probe_count)]


def _outline_source(source: Source) -> object:
    """Return what identifies a source without reading it, which is usually the sizes of its files."""
    if isinstance(source, PackedSource):
        # Removing documents from a folder keeps its job id, so a state outlasts a removal.
        return source.folders[0].layout["job"]
    file_sizes = [file.size for file in source.files]
    return file_sizes or source.fingerprint()


def compute_records_digest(parts: Sequence[RecordBlock], *, by_content: bool) -> str:
    """Return a digest that shows whether a position still leads to the same records, whatever their tokens.

    Without `by_content`, it covers only each part's number of records, first line and size. That is
    for records from files, whose content may spell the paths of those files.
    """
    if by_content:
        return compute_digest(str([rows.records for rows in parts]))
    outlines = [(len(rows.lines), int(rows.lines[0]), int(rows.size)) for rows in parts]
    return compute_digest(str(outlines))


def compute_tokens_digest(buffer: Buffer) -> str:
    """Return a digest of the tokens of a buffer's documents, and of their lengths."""
    arrays = [buffer.lengths, *buffer.arrays]
    return compute_digest([xxhash.xxh3_64_hexdigest(array.tobytes()) for array in arrays])


class ServedTokens:
    """A compact encoding of which tokens of a buffer the first chunks of its plan hold.

    Picture the buffer's documents end to end, each cut into pieces of at most a chunk. The encoding has
    a bit for each piece, which says whether it was served. Where a piece was served only in part, which
    most strategies never do, it also lists the cut, and has a bit for what follows. Tokens that the plan
    leaves out count as served. `decode_unserved_ranges` reads the encoding without needing the plan.
    """

    def __init__(self, doc_lengths: Array, chunk_size: int, plan: Array) -> None:
        span_starts = lengths_to_offsets(doc_lengths)[plan["doc"]] + plan["start"]
        span_ends = span_starts + plan["length"]
        inner_span_ends = span_ends[span_ends < doc_lengths.sum()]
        piece_starts = _find_piece_starts(doc_lengths, chunk_size)

        # Cut the tokens into segments, each of which lies within one piece and at most one span.
        self._segment_starts = np.unique(
            np.concatenate([piece_starts, span_starts, inner_span_ends])
        )
        self._starts_piece = np.isin(self._segment_starts, piece_starts)
        first_segments = np.searchsorted(self._segment_starts, span_starts)
        segment_counts = np.searchsorted(self._segment_starts, span_ends) - first_segments
        # This holds the chunk that each segment is in, or -1 if the plan leaves it out.
        self._segment_chunks = np.full(len(self._segment_starts), -1)
        planned_segments = concatenate_ranges(first_segments, segment_counts)
        self._segment_chunks[planned_segments] = np.repeat(plan["chunk"], segment_counts)

    def encode(self, chunks_served: int) -> str:
        """Return the encoding once so many chunks are served: the bits, a space, and the inner cuts."""
        is_served = self._segment_chunks < chunks_served
        has_bit = self._starts_piece | mark_run_starts(is_served)
        bits = np.packbits(is_served[has_bit])
        inner_cuts = self._segment_starts[has_bit & ~self._starts_piece]
        gaps = np.diff(inner_cuts, prepend=0).astype("<i8")
        # All the gaps' lowest bytes come first, then their second bytes, which compresses better.
        gap_bytes = gaps.view(np.uint8).reshape(-1, 8).T
        return f"{_compress_to_text(bits)} {_compress_to_text(gap_bytes)}"


def decode_unserved_ranges(doc_lengths: Array, chunk_size: int, encoded: str) -> TokenRanges:
    """Return the ranges of tokens that are still to be served, given a result of `ServedTokens.encode`."""
    bits, gap_bytes = map(_decompress_from_text, encoded.split())
    gaps = gap_bytes.reshape(8, -1).T.copy().view("<i8")
    inner_cuts = gaps.cumsum()
    segment_starts = np.union1d(_find_piece_starts(doc_lengths, chunk_size), inner_cuts)
    is_served = np.unpackbits(bits, count=len(segment_starts))
    doc_offsets = lengths_to_offsets(doc_lengths)
    segment_docs = doc_offsets.searchsorted(segment_starts, "right") - 1

    # Join neighbouring segments of one document into a range, if both or neither were served.
    starts_range = mark_run_starts(segment_docs, is_served)
    range_starts = segment_starts[starts_range]
    lengths = np.diff(range_starts, append=doc_offsets[-1])
    docs = segment_docs[starts_range]
    starts_in_doc = range_starts - doc_offsets[docs]
    is_unserved = is_served[starts_range] == 0
    return TokenRanges(docs[is_unserved], starts_in_doc[is_unserved], lengths[is_unserved])


def _find_piece_starts(doc_lengths: Array, chunk_size: int) -> Array:
    """Return where each piece starts, if the documents lie end to end and each is cut every `chunk_size`."""
    piece_counts = (doc_lengths + chunk_size - 1) // chunk_size
    piece_numbers = concatenate_ranges(np.zeros(len(doc_lengths), np.int64), piece_counts)
    doc_starts = np.repeat(lengths_to_offsets(doc_lengths)[:-1], piece_counts)
    return np.asarray(doc_starts + piece_numbers * chunk_size)


def _compress_to_text(array: Array) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), level=1)).decode()


def _decompress_from_text(text: str) -> Array:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)


def describe_stream(
    components: Components, sources: Sequence[Source], *, input_has_epochs: bool
) -> StreamDescription:
    """Return the plain values that `defrag.earlier_releases` needs to convert a saved position."""
    whole_sources = [
        source.source if isinstance(source, TruncatedSource) else source for source in sources
    ]
    text_file_names = [
        file.name.lower()
        for source in whole_sources
        if isinstance(source, TextFiles)
        for file in source.files
    ]
    return StreamDescription(
        settings=describe_settings(components.packer.settings),
        tokenizer_identity=components.tokenizer.identity(),
        source_fingerprints=[source.fingerprint() for source in sources],
        uses_retriever=components.packer.strategy.retrieves,
        has_clustering_fields=bool(components.packer.constraints.clustering_fields),
        reads_table_files=any(isinstance(source, Parquet | Arrow) for source in whole_sources),
        reads_compressed_text_files=any(
            name.endswith(COMPRESSED_SUFFIXES) for name in text_file_names
        ),
        input_has_epochs=input_has_epochs,
    )
