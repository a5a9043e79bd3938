"""This module defines when two documents are duplicates. duplicates.py searches for them.

A document's *compared text* is its decoded bytes without white space. That of a fine-tuning example
is its turns (see `defrag.tokenize.turns`) without white space. So neither depends on the tokenizer,
on line ends, indentation or wrapping, or on a system prompt.

- Exact duplicates have equal compared texts.
- Near-duplicates have a Jaccard similarity of at least 0.8 over the shingles of those texts, which
  are their runs of 20 bytes. Two examples must also have similar answers, since examples that answer
  one long passage in different ways teach different things.

If an example's turns are unknown, both examples of a pair are compared by their decoded tokens. Any
text that is not trained on may then be a system prompt. So it counts against a match where it
differs, and counts for nothing where it is shared.
"""

from functools import lru_cache

import numpy as np

from defrag.documents.table import DocumentTable, TokenStore
from defrag.plan.repetition import (
    MIN_JACCARD,
    SKETCH_BINS,
    add_to_bins,
    add_to_set,
    make_set,
    write_sketch,
)
from defrag.select.decoding import Spellings
from defrag.support.arrays import Array, group_rows_by_value, lengths_to_offsets, numbers_to_arrow
from defrag.tokenize.backends import Texts
from defrag.tokenize.turns import ANSWER_MARK, PROMPT_MARK, TURNS
from retrievers.kernels import inline, kernel, kernel_helper, no_alloc_helper, unsigned

#: This is about five words of English, or seven characters of Chinese. Shorter shingles would find
#: more edited copies, but long unrelated texts over a small alphabet would share most of them.
SHINGLE_BYTES = 20
# An answer may be a few words, so answers are compared by shorter shingles, and more leniently.
_ANSWER_SHINGLE_BYTES = 5
_MIN_ANSWER_JACCARD = 0.5
_SHORT_ANSWER_BYTES = 60
# A pair with more distinct shingles than this is compared by a sample of them, to bound the memory.
_MAX_SHINGLES = 1 << 21

_HASH_BASE = 0x9E3779B97F4A7C15
# Each white space character, as its UTF-8 bytes read as one number. U+3000 is the last of them.
_WHITE_SPACE = np.array(
    [int.from_bytes(chr(point).encode()) for point in range(0x3001) if chr(point).isspace()]
)
_ENDS_WHITE_SPACE = np.isin(np.arange(256), _WHITE_SPACE & 0xFF)
_IS_ASCII_WHITE_SPACE = np.isin(np.arange(256), _WHITE_SPACE)


# Compared texts


def decode_texts(table: DocumentTable, store: TokenStore, docs: Array) -> Texts:
    """Return the decoded tokens of these documents, which must ascend, without white space.

    In an example, each run of trained tokens and each run of others starts with the mark of a turn.
    """
    spellings = _spell_tokens(tuple(store.pieces), table.bos_id, table.eos_id)
    parts = []
    for position, _, rows in store.locate(docs):
        block = store.block(position)
        targets = block.flat("targets") if table.has_targets else None
        starts = block.offsets[rows]
        stops = block.offsets[rows + 1]
        parts.append(spellings.decode(block.flat("tokens"), starts, stops, targets))
    return _join_without_white_space(parts)


def load_turns(store: TokenStore, docs: Array) -> Texts:
    """Return the turns of these examples, which must ascend, without white space.

    The text of an example whose turns are unknown is empty.
    """
    parts = []
    for position, _, rows in store.locate(docs):
        cells = store.block(position).table[TURNS].take(numbers_to_arrow(rows)).to_pylist()
        turns = [cell or b"" for cell in cells]
        data = np.frombuffer(b"".join(turns), np.uint8)
        parts.append(Texts(data, lengths_to_offsets([len(text) for text in turns])))
    return _join_without_white_space(parts)


def keep_answers(examples: Texts) -> Texts:
    """Return the texts of these examples with only the turns that are trained on."""
    marks = np.flatnonzero(examples.data >= PROMPT_MARK)
    turn_lengths = np.diff(marks, append=len(examples.data))
    is_answer = examples.data[marks] == ANSWER_MARK
    answer_bytes_before = lengths_to_offsets(turn_lengths * is_answer)
    offsets = answer_bytes_before[marks.searchsorted(examples.offsets)]
    return Texts(examples.data[np.repeat(is_answer, turn_lengths)], offsets)


@lru_cache(maxsize=1)
def _spell_tokens(pieces: tuple[bytes, ...], bos_id: int | None, eos_id: int) -> Spellings:
    """Return the bytes of all token ids.

    A special token has no piece, but it can be all that tells two documents apart. So each but the
    BOS and the EOS is spelled as its id, after a byte that never occurs in UTF-8.
    """
    spellings = list(pieces)
    for token_id, piece in enumerate(pieces):
        if not piece and token_id not in (bos_id, eos_id):
            spellings[token_id] = b"\xfd%d" % token_id
    return Spellings.of(spellings)


def _join_without_white_space(parts: list[Texts]) -> Texts:
    """Return the texts of all these parts, in order, without their white space."""
    data = np.concatenate([np.zeros(0, np.uint8), *(part.data for part in parts)])
    lengths = np.concatenate([np.zeros(0, np.int64), *(part.lengths for part in parts)])
    offsets = lengths_to_offsets(lengths)
    _remove_white_space(data, offsets)
    return Texts(data[: offsets[-1]], offsets)


@kernel
def _remove_white_space(data: Array, offsets: Array) -> None:
    """Move the texts together in place, without their white space, and update their offsets."""
    start = 0
    end = 0
    for row in range(len(offsets) - 1):
        latest_bytes = 0
        for byte in data[start : offsets[row + 1]]:
            data[unsigned(end)] = byte
            end += 1 - _IS_ASCII_WHITE_SPACE[byte]
            latest_bytes = ((latest_bytes << 8) | byte) & 0xFFFFFF
            if byte >= 0x80 and _ENDS_WHITE_SPACE[byte]:
                end -= _measure_wide_space(latest_bytes)
        start = offsets[row + 1]
        offsets[row + 1] = end


@inline
def _measure_wide_space(latest_bytes: int) -> int:
    """Return the size of the white space beyond ASCII in which three bytes end, or 0 if in none."""
    for character in _WHITE_SPACE:
        if character == latest_bytes:
            return 3
        if character == latest_bytes & 0xFFFF:
            return 2
    return 0


# Hashes and sketches


def hash_texts(texts: Texts) -> Array:
    """Return a 64-bit hash of each text. It is never 0, which `pair_equal_keys` would ignore."""
    return np.asarray(texts.compute_hashes().view(np.uint64)[::2] | np.uint64(1))


def sketch_texts(texts: Texts) -> tuple[Array, Array]:
    """Return the rows of the texts that have a shingle, and their MinHash sketches."""
    rows = np.flatnonzero(texts.lengths >= SHINGLE_BYTES)
    return rows, _compute_sketches(texts.data, texts.offsets, rows)


@inline
def _weigh_oldest_byte(width: int) -> np.uint64:
    """Return the factor that a byte has in a rolling hash when it leaves a window of this width."""
    weight = np.uint64(1)
    for _ in range(width):
        weight *= np.uint64(_HASH_BASE)
    return weight


@no_alloc_helper
def _roll(state: np.uint64, text: Array, place: int, width: int, weight: np.uint64) -> np.uint64:
    """Return the polynomial hash of the window that ends at `place`, given that of the one before."""
    change = np.uint64(text[unsigned(place)])
    if place >= width:
        change -= weight * np.uint64(text[unsigned(place - width)])
    return state * np.uint64(_HASH_BASE) + change


@inline
def _scramble(state: np.uint64) -> np.uint64:
    """Turn a rolling hash into one whose high bits depend on all of its window."""
    return (state ^ (state >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


@kernel
def _compute_sketches(data: Array, offsets: Array, rows: Array) -> Array:
    """Return the sketch of each text in `rows`, all of which must have a shingle."""
    sketches = np.empty((len(rows), SKETCH_BINS), np.uint8)
    min_hashes = np.empty(SKETCH_BINS, np.uint64)
    weight = _weigh_oldest_byte(SHINGLE_BYTES)
    for number, row in enumerate(rows):
        text = data[offsets[row] : offsets[row + 1]]
        min_hashes[:] = ~np.uint64(0)
        state = np.uint64(0)
        for place in range(len(text)):
            state = _roll(state, text, place, SHINGLE_BYTES, weight)
            if place >= SHINGLE_BYTES - 1:
                add_to_bins(min_hashes, _scramble(state))
        write_sketch(min_hashes, sketches[number])
    return sketches


# Comparing pairs


def are_near_duplicates(table: DocumentTable, store: TokenStore, pairs: Array) -> Array:
    """Return whether the two documents of each pair are near-duplicates."""
    docs, rows = np.unique(pairs, return_inverse=True)
    rows = rows.reshape(pairs.shape)
    if not table.has_targets:
        return _have_jaccard(MIN_JACCARD, decode_texts(table, store, docs), rows, SHINGLE_BYTES)

    turns = load_turns(store, docs)
    is_match = np.zeros(len(pairs), bool)
    is_known = turns.lengths > 0
    for both_are_known, chosen in group_rows_by_value(is_known[rows[:, 0]] & is_known[rows[:, 1]]):
        if both_are_known:
            is_match[chosen] = _match_by_turns(turns, rows[chosen])
        else:
            is_match[chosen] = _match_by_tokens(decode_texts(table, store, docs), rows[chosen])
    return is_match


def _match_by_turns(turns: Texts, pairs: Array) -> Array:
    """Return which pairs of examples have similar answers, and are near-duplicates as a whole."""
    answers = keep_answers(turns)
    is_match = _have_jaccard(_MIN_ANSWER_JACCARD, answers, pairs, _ANSWER_SHINGLE_BYTES)
    # In a short answer, such as "The answer is B", a single letter may be all that matters.
    hashes = hash_texts(answers)[pairs]
    is_short = answers.lengths[pairs].max(axis=1) < _SHORT_ANSWER_BYTES
    is_match &= ~is_short | (hashes[:, 0] == hashes[:, 1])
    is_match[is_match] = _have_jaccard(MIN_JACCARD, turns, pairs[is_match], SHINGLE_BYTES)
    return is_match


def _match_by_tokens(examples: Texts, pairs: Array) -> Array:
    """Return which pairs of examples are near-duplicates, whatever part of them is a system prompt."""
    answers = keep_answers(examples)
    shared, _ = _count_shingles(answers.data, answers.offsets, pairs, SHINGLE_BYTES)
    _, unshared = _count_shingles(examples.data, examples.offsets, pairs, SHINGLE_BYTES)
    return _reaches(MIN_JACCARD, shared, unshared)


def _have_jaccard(threshold: float, texts: Texts, pairs: Array, width: int) -> Array:
    """Return which pairs of texts have at least this Jaccard similarity, by shingles of this width."""
    return _reaches(threshold, *_count_shingles(texts.data, texts.offsets, pairs, width))


def _reaches(threshold: float, shared: Array, unshared: Array) -> Array:
    return np.asarray((shared > 0) & (shared >= threshold * (shared + unshared)))


@kernel
def _count_shingles(data: Array, offsets: Array, pairs: Array, width: int) -> tuple[Array, Array]:
    """Return how many distinct shingles both texts of each pair have, and how many only one has.

    A text that is shorter than `width` is one shingle. Where a pair has too many shingles, only one
    in `stride` is counted, as their hashes decide, and the counts are scaled up.
    """
    shared = np.zeros(len(pairs), np.int64)
    unshared = np.zeros(len(pairs), np.int64)
    for number in range(len(pairs)):
        first = data[offsets[pairs[number, 0]] : offsets[pairs[number, 0] + 1]]
        second = data[offsets[pairs[number, 1]] : offsets[pairs[number, 1] + 1]]
        stride = 1
        intersection, union = _intersect(first, second, width, stride)
        while union > _MAX_SHINGLES:
            stride *= 4
            intersection, union = _intersect(first, second, width, stride)
        shared[number] = intersection * stride
        unshared[number] = (union - intersection) * stride
    return shared, unshared


@kernel_helper
def _intersect(first: Array, second: Array, width: int, stride: int) -> tuple[int, int]:
    """Return the sizes of the intersection and the union of two texts' sampled shingles.

    This stops as soon as the union exceeds _MAX_SHINGLES. `stride` must be a power of two.
    """
    keys, owners, table_bits = make_set(min(len(first) + len(second), _MAX_SHINGLES))
    weight = _weigh_oldest_byte(width)
    intersection = 0
    union = 0
    for owner, text in ((1, first), (2, second)):
        state = np.uint64(0)
        for place in range(len(text)):
            state = _roll(state, text, place, width, weight)
            hashed = _scramble(state)
            if place < min(width, len(text)) - 1 or hashed & np.uint64(stride - 1):
                continue
            earlier_owners = add_to_set(keys, owners, table_bits, hashed, owner)
            union += earlier_owners == 0
            intersection += earlier_owners == 1 and owner == 2
            if union > _MAX_SHINGLES:
                return intersection, union
    return intersection, union
