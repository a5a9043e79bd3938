"""Put the frames of --repo-format and --fim into chunks, and take them out again.

The write stage builds chunks of the documents' own tokens, as it does for any folder, and then calls
`add_frames`. Whatever needs documents back (a repack, `remove` and the audit) strips the frames
first, and can then treat the spans as those of any other folder.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import FRAME
from defrag.documents.frames import Frame, Piece
from defrag.folder.manifest import RESTORE_ADVICE
from defrag.folder.shards import ADDED, FRAME_COLUMN, OPENING, Chunks, mark_text_chunks
from defrag.plan.spans import sum_earlier_in_chunk
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    lengths_to_offsets,
    mark_run_starts,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError


def add_frames(chunks: Chunks, pad_id: int) -> Chunks:
    """Return chunks of own tokens with each span's frame applied. Each group is one part."""
    chunk_size = chunks.tokens.shape[1]
    opens_part = mark_run_starts(chunks.column("chunk"), chunks.column("group"))
    closes_part = np.roll(opens_part, -1)
    runs = _list_span_tokens(chunks)
    openings = np.zeros(len(runs), np.int64)
    own_lengths = chunks.column("length")
    for row, frame, piece in _list_framed_spans(chunks.table, FRAME_COLUMN, own_lengths):
        runs[row] = frame.apply(
            runs[row], piece, chunk_size, opens_part=opens_part[row], closes_part=closes_part[row]
        )
        if opens_part[row] and frame.header is not None:
            openings[row] = len(frame.opening)

    framed = _replace_span_tokens(chunks, runs, pad_id)
    added = framed.column("length") - own_lengths
    framed.table = framed.table.append_column(ADDED, numbers_to_arrow(added))
    framed.table = framed.table.append_column(OPENING, numbers_to_arrow(openings))
    return framed


def strip_frames(chunks: Chunks, pad_id: int) -> Chunks:
    """Return the chunks that `add_frames` was given. Their spans keep their rows and frames."""
    runs = _list_span_tokens(chunks)
    _undo_frames(runs, chunks.table, FRAME_COLUMN, chunks.tokens.shape[1])
    stripped = _replace_span_tokens(chunks, runs, pad_id)
    stripped.table = stripped.table.drop_columns([ADDED, OPENING])
    return stripped


def strip_spans(spans: pa.Table, tokens: Array, chunk_size: int) -> Array:
    """Return the own tokens of a repack's spans, given what the chunks hold for them, end to end."""
    runs = np.split(tokens, lengths_to_offsets(arrow_to_numpy(spans["length"]))[1:-1])
    _undo_frames(runs, spans, FRAME.column, chunk_size)
    return np.concatenate(runs, dtype=tokens.dtype, casting="unsafe")


def check_frames(shard: Chunks, pad_id: int, spans_path: str) -> Chunks:
    """Check that the chunks hold just what their frames say, and return them without the frames."""
    try:
        stripped = strip_frames(shard, pad_id)
        rebuilt = add_frames(stripped, pad_id)
    except (ValueError, TypeError, LookupError) as error:
        raise DefragError(
            f"{spans_path}: A frame (the tokens that --repo-format or --fim add to a document) "
            f"does not fit its span: {error}. {RESTORE_ADVICE}"
        ) from error
    is_faulty = (rebuilt.tokens != shard.tokens).any(axis=1)
    for name in (ADDED, OPENING):
        differs = rebuilt.column(name) != shard.column(name)
        is_faulty[shard.column("chunk")[differs] - shard.numbers[0]] = True
    if shard.target_bits is not None:
        is_faulty |= np.any(rebuilt.target_bits != shard.target_bits, axis=1)
    if is_faulty.any():
        raise DefragError(
            f"{spans_path}, chunk {shard.numbers[is_faulty.argmax()]}: The chunk has a header, a "
            "separator, a marker or an EOS that differs from what its spans record for "
            f"--repo-format or --fim. {RESTORE_ADVICE}"
        )
    return stripped


def count_rearranged(chunks: Chunks) -> dict[str, int]:
    """Count the rearranged files, and those that --fim chose but that are longer than a chunk."""
    counts = {"rearranged": 0, "too long to rearrange": 0}
    for _, frame, piece in _list_framed_spans(chunks.table, FRAME_COLUMN, chunks.own_lengths):
        if frame.fim is not None and piece.start == 0:
            fits = frame.is_rearranged(piece.doc_length, chunks.tokens.shape[1])
            counts["rearranged" if fits else "too long to rearrange"] += 1
    return counts


def _undo_frames(runs: list[Array], spans: pa.Table, frame_column: str, chunk_size: int) -> None:
    """Replace each span's entry in `runs`, which is what its chunk holds, by its own tokens."""
    own_lengths = arrow_to_numpy(spans["length"]) - arrow_to_numpy(spans[ADDED])
    opens_part = arrow_to_numpy(spans[OPENING]) > 0
    for row, frame, piece in _list_framed_spans(spans, frame_column, own_lengths):
        runs[row] = frame.undo(runs[row], piece, chunk_size, opens_part=opens_part[row])


def _list_framed_spans(
    spans: pa.Table, frame_column: str, own_lengths: Array
) -> Iterator[tuple[int, Frame, Piece]]:
    """Yield the row, the frame and the piece of each span that has a frame."""
    starts = spans["start"].to_pylist()
    doc_lengths = spans["doc_length"].to_pylist()
    for row, text in enumerate(spans[frame_column].to_pylist()):
        if text is not None:
            piece = Piece(starts[row], int(own_lengths[row]), doc_lengths[row])
            yield row, Frame.from_json(text), piece


def _list_span_tokens(chunks: Chunks) -> list[Array]:
    """Return a view of each span's tokens."""
    tokens = np.asarray(chunks.tokens)
    rows = np.repeat(np.arange(len(chunks)), np.diff(chunks.starts))
    spans = zip(rows, chunks.column("offset"), chunks.column("length"), strict=True)
    return [tokens[row, offset : offset + length] for row, offset, length in spans]


def _replace_span_tokens(chunks: Chunks, runs: list[Array], pad_id: int) -> Chunks:
    """Return a copy of the chunks in which span i holds the tokens `runs[i]`."""
    lengths = np.array([len(run) for run in runs], np.int64)
    offsets = sum_earlier_in_chunk(chunks.plan(), lengths)
    if (offsets + lengths > chunks.tokens.shape[1]).any():
        raise ValueError("the spans of a chunk are longer than the chunk")
    tokens = np.full(chunks.tokens.shape, pad_id, chunks.tokens.dtype)
    rows = np.repeat(np.arange(len(chunks)), np.diff(chunks.starts))
    for row, offset, run in zip(rows, offsets, runs, strict=True):
        tokens[row, offset : offset + len(run)] = run

    table = chunks.table
    for name, column in (("offset", offsets), ("length", lengths)):
        table = table.set_column(table.column_names.index(name), name, numbers_to_arrow(column))
    replaced = Chunks(tokens, None, table, chunks.starts, chunks.numbers)
    if chunks.target_bits is not None:
        # Only plain text has frames, and every token of it is trained on.
        holds_text = mark_text_chunks(chunks.target_bits)[:, None]
        text_bits = np.packbits(replaced.is_text, axis=1)
        replaced.target_bits = np.where(holds_text, text_bits, chunks.target_bits)
    return replaced
