"""This module describes how far an `OnTheFlyStream` has come, for its saved state.

The input is identified by its content and not by its path, and the progress by the tokens that were
served and not by a plan. So a state still holds after the corpus has moved or the planner has changed.
The end of the module converts the states of releases 0.1 and 0.2.
"""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from defrag.documents.buffer import Buffer
from defrag.documents.table import TokenStore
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
from defrag.training.ranks import LoaderState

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


# OLDER RELEASES
# The digest in a state of release 0.1 or 0.2 covers these options even when they are not set.
_OLDER_DIGEST_OPTIONS = (
    "format", "include", "exclude", "newline_marker", "token_dtype", "split", "subset", "limit",
    "text_field", "id_field", "eos", "bos", "chat_template", "allow_control_tokens", "buffer_size",
    "drop_last", "embedding_model", "embedding_tokens", "embeddings", "related_by", "within", "seed",
    "exact", "threshold", "pad_id",
)  # fmt: skip
# OLDER RELEASES
# That digest covers these keys of the tokenizer's identity.
_OLDER_DIGEST_TOKENIZER_KEYS = (
    "name", "xxh3_128", "vocabulary", "vocab_size", "eos_id", "bos_id", "chat",
)  # fmt: skip


# OLDER RELEASES
def is_older_state(state: LoaderState) -> bool:
    """Return whether release 0.1 or 0.2 saved this state.

    Its position is then a list of a block, a row, and a count of the chunks of a plan. All else that
    it knows of the input is one digest of the files, the settings and the tokenizer.
    """
    return isinstance(state.get("position"), list | tuple)


# OLDER RELEASES
def convert_older_position(
    state: LoaderState, components: Components, sources: Sequence[Source]
) -> StreamPosition | None:
    """Return as much as still holds of the position in a state of release 0.1 or 0.2.

    If today's plan of the buffer may differ from that release's, the result is the buffer's start. It is
    None if the input cannot be shown to be the same, or is cut into other blocks than it was then.
    """
    block, row, chunks_served = state["position"]
    uses_retriever = components.packer.strategy.retrieves
    options = _list_older_digest_options(components)
    identity: dict[str, Any] = dict(components.tokenizer.identity())
    tokenizer = {name: identity[name] for name in _OLDER_DIGEST_TOKENIZER_KEYS}
    files = [source.fingerprint() for source in sources]

    # Release 0.2 appended a 2 to the digest's parts for each thing that it did differently from 0.1.
    plans_changed = bool(components.packer.settings.options["within"] or uses_retriever)
    blocks_changed = any(_has_other_blocks_than_in_0_1(source) for source in sources)
    revisions = [2 for has_changed in (plans_changed, blocks_changed) if has_changed]
    worker_shares_changed = state["workers"] > 1 and components.packer.constraints.clustering_fields

    # In those releases, documents had a BOS only on request. So try both with it and without.
    for bos_id in (tokenizer["bos_id"], None):
        parts = [files, options | {"bos": bos_id is not None}, tokenizer | {"bos_id": bos_id}]
        if state["data"] == compute_digest(parts + revisions):
            if bos_id == tokenizer["bos_id"] and not uses_retriever:  # The plan is the same.
                return StreamPosition(block, row, chunks_served)
            return StreamPosition(block, row)
        is_from_0_1 = state["data"] == compute_digest(parts)
        if is_from_0_1 and not blocks_changed and not worker_shares_changed:
            return StreamPosition(block, row)
    return None


# OLDER RELEASES
def add_tokens_digest_to_older_position(
    position: StreamPosition, store: TokenStore, tokens_digest: str
) -> StreamPosition:
    """Return a converted position with the digest of today's tokens, if its release had the same tokens.

    Such a position has no digest by which to check. Its release tokenized conversations and control
    tokens differently, so it gets the digest only if the buffer's `store` has none of those. Any other
    position is returned as it is.
    """
    if position.tokens or position.chunks == 0:
        return position
    for block_number in range(len(store.index)):
        summary = store.block(block_number).summary
        has_control_tokens = summary["ledger"]["examples_with_control_tokens"]
        if summary["fitted_to"] or summary["notices"] or has_control_tokens:
            return position
    return position._replace(tokens=tokens_digest)


# OLDER RELEASES
def _list_older_digest_options(components: Components) -> dict[str, object]:
    """Return the options as the digests of releases 0.1 and 0.2 spelled them."""
    options = {}
    for name, value in describe_settings(components.packer.settings).items():
        if value or name in _OLDER_DIGEST_OPTIONS:
            options[name] = value
    options["allow_control_tokens"] = bool(options["allow_control_tokens"])
    return options


# OLDER RELEASES
def _has_other_blocks_than_in_0_1(source: Source) -> bool:
    """Return whether release 0.1 cut this kind of source into other blocks than later releases do."""
    if isinstance(source, TruncatedSource):
        source = source.source
    if isinstance(source, TextFiles):
        return any(file.name.lower().endswith(COMPRESSED_SUFFIXES) for file in source.files)
    return isinstance(source, Parquet | Arrow)
