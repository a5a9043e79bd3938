"""One spelling for texts that read the same, whatever their form in Unicode.

Count each fragment's terms straight from its token ids, without decoding it.

A term is a lower-cased word, or a pair of neighbouring characters in a script without spaces.
Terms are hashed to TERM_BITS bits. A word's hash is a polynomial of its characters, so the hashes
of its tokens combine into it however the word was split. A mark is added to the character before
it, and a composed character is the sum of its parts, so every form in Unicode gives one hash.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retrievers.kernels import Arrays, inline, inner, kernel, over_rows, prefetch, signed, unsigned
from retrievers.protocol import Array, Fragments, RetrieverError

BASE = 0x01000193  # of a word's hash
SEPARATOR, LETTER, UNSPACED, MARK = range(4)  # kinds of character
# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED_RANGES = (
    (0x0E00, 0x109F), (0x1100, 0x115F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF),
)  # fmt: skip
_SYLLABLE_ENDS = slice(0x1160, 0x1200)  # in Hangul, the vowels and last consonants

# What writers put in or leave out at will: the vowel marks of Hebrew, Arabic and Syriac, the
# stroke that stretches Arabic words, soft hyphens, joiners, and selectors of a glyph.
_OPTIONAL = re.compile(
    "[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u0640\u064b-\u065f\u0670"
    "\u06d6-\u06dc\u06df-\u06e4\u06e7\u06e8\u06ea-\u06ed\u0730-\u074a"
    "\u00ad\u200c\u200d\u2060\ufe00-\ufe0f]"
)


def decomposed(text: str) -> str:
    """Each character's form in it depends on no other, so it can be looked up in a table."""
    return _OPTIONAL.sub("", unicodedata.normalize("NFKD", text))


def one_spelling(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", decomposed(text))


@functools.cache
def character_table() -> Array:
    """For each: its kind, and how it moves a hash, which is by a multiplier and then an addend."""
    codes, characters = np.arange(0x10000, dtype=np.uint32), list(map(chr, range(0x10000)))
    categories = np.array(list(map(unicodedata.category, characters)), "U1")
    kinds = np.isin(categories, ["L", "N"]) * np.uint32(LETTER)
    for first, last in _UNSPACED_RANGES:
        kinds[first : last + 1] = UNSPACED
    kinds[categories == "M"] = kinds[_SYLLABLE_ENDS] = MARK
    table = np.c_[kinds, np.full_like(codes, BASE), codes] * (kinds != SEPARATOR)[:, None]
    table[kinds == MARK, 1:] = np.c_[np.ones_like(codes), codes * 0x2C1B3C6D][kinds == MARK]
    spelled = np.array(decomposed("\0".join(["", *characters[1:]])).casefold().split("\0"))
    changed = np.flatnonzero(spelled != np.array(characters))
    parts = spelled[changed, None].view(np.uint32).clip(max=0xFFFF)  # and then zeros
    folded = np.where(parts[:, :1], table[parts[:, 0]], np.array([MARK, 1, 0], np.uint32))
    for column in parts.T[1:]:
        _, multipliers, addends = table[column[rows := np.flatnonzero(column)]].T
        folded[rows, 1:] *= multipliers[:, None]
        folded[rows, 2] += addends
    # A symbol stays a separator, and a fraction, which holds one, stays as it is.
    is_folded = (folded[:, 1] > 0) & ((kinds[changed] != SEPARATOR) | (parts[:, 0] == 0))
    table[changed[is_folded]] = folded[is_folded]
    return np.asarray(table)


TERM_BITS = 22
TERMS = 1 << TERM_BITS

_AHEAD = 32  # words whose tallies are fetched early
_BYTEWISE = 2  # in the token table, where real multipliers are odd or 0


class TermCounts(NamedTuple):
    """Fragment i's distinct terms are terms[offsets[i]:offsets[i + 1]]; counts stop at 255."""

    terms: Array
    counts: Array
    offsets: Array
    lengths: Array


class TokenTable(NamedTuple):
    """How each token moves the hash of the current word: hash * steps[t, 0] + steps[t, 1]."""

    steps: Array
    data: Array
    starts: Array
    characters: Array


def count_terms(fragments: Fragments) -> list[TermCounts]:
    """The terms of consecutive ranges of fragments, one range a thread."""
    tokens, offsets = fragments.tokens, fragments.offsets
    largest = int(tokens.max(initial=0))
    if fragments.pieces is None:
        tokens = tokens % TERMS if largest >= TERMS else tokens
        table = _raw_id_table(min(largest + 1, TERMS))
    elif largest >= len(fragments.pieces):
        raise RetrieverError(f"token id {largest} has none of the {len(fragments.pieces)} pieces")
    else:
        table = _token_table(tuple(fragments.pieces))

    def count(first: int, stop: int) -> TermCounts:
        tally = np.zeros(TERMS, np.uint8)  # numpy asks for huge pages, and numba does not
        return TermCounts(*_count(tokens, offsets[first : stop + 1], tally, table))

    return over_rows(count, offsets, fragments.threads)


def spell_terms(text: str) -> dict[int, str]:
    """The words and character pairs of a text, by their term numbers."""
    kinds, codes = character_table()[:, 0], np.array([f"{text.lower()} "]).view(np.uint32)
    spaced = np.where(kinds.take(codes, mode="clip"), codes, np.uint32(ord(" ")))
    words = list(dict.fromkeys(spaced.tobytes().decode("utf-32").split()))
    for word in [word for word in words if not word.isascii()]:
        if UNSPACED in (own := kinds[list(map(ord, word))]):
            starts = [*np.flatnonzero(own != MARK), len(word)]
            words += [word[start:stop] for start, stop in zip(starts, starts[2:], strict=False)]
    (found,) = count_terms(Fragments.from_texts(words))
    single = np.flatnonzero(np.diff(found.offsets) == 1)
    return {int(found.terms[found.offsets[i]]): words[i] for i in single}


@functools.lru_cache(maxsize=4)
def _token_table(pieces: Sequence[bytes]) -> TokenTable:
    data = np.frombuffer(b"".join(pieces), np.uint8).copy()
    starts = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
    characters = character_table()
    return TokenTable(_word_steps(data, starts, characters), data, starts, characters)


def _raw_id_table(size: int) -> TokenTable:
    """Every id is a word of its own."""
    steps = np.zeros((size, 2), np.uint32)
    steps[:, 1] = np.arange(1, size + 1)
    return TokenTable(steps, np.zeros(0, np.uint8), np.zeros(1, np.int64), steps[:0])


@kernel
def _word_steps(data: Array, starts: Array, characters: Array) -> Array:
    """ASCII tokens of the form separators-then-letters take one step; the rest go byte by byte."""
    steps = np.empty((len(starts) - 1, 2), np.uint32)
    for token in range(len(steps)):
        multiplier, addend = 1 if starts[token + 1] > starts[token] else 0, 0
        for byte in data[starts[token] : starts[token + 1]]:
            letter = signed(characters[byte, 2])
            if byte >= 0x80 or (not letter and addend):
                multiplier = _BYTEWISE
                break
            multiplier = multiplier * BASE & 0xFFFFFFFF if letter else 0
            addend = (addend * BASE + letter) & 0xFFFFFFFF
        steps[token, 0], steps[token, 1] = multiplier, addend
    return steps


@inline
def _term(hashed: int) -> int:
    mixed = (hashed ^ (hashed >> 15)) * 0x2C1B3C6D & 0xFFFFFFFF
    return mixed >> (32 - TERM_BITS)


@inner
def _words(ids: Array, table: TokenTable, out: Array) -> int:
    """Write the hashes of the words in `ids` to `out`, and return their number."""
    steps, data, starts, characters = table
    n = word = code = bytes_due = previous = paired = 0
    for token in ids:
        multiplier = signed(steps[token, 0])
        if multiplier != _BYTEWISE:
            # No branch on the word's end: it is too hard to predict.
            out[unsigned(n)] = word
            n += (multiplier == 0) & (word != 0)
            word = (word * multiplier + steps[token, 1]) & 0xFFFFFFFF
            previous = 0
            continue
        for place in range(starts[token], starts[token + 1]):
            byte = signed(data[place])
            if byte >= 0xC0:
                bytes_due = 1 + (byte >= 0xE0) + (byte >= 0xF0)
                code = byte & (0x3F >> bytes_due)
                continue
            if byte >= 0x80:
                code, bytes_due = code << 6 | byte & 0x3F, bytes_due - 1
                if bytes_due:
                    continue
            else:
                code = byte
            known = code if 0 <= code <= 0xFFFF else 0
            kind, addend = characters[known, 0], signed(characters[known, 2])
            if kind == MARK and previous:
                previous += addend
                if paired:
                    out[n - 1] += addend
                continue
            if kind in (LETTER, MARK):
                word = (word * characters[known, 1] + addend) & 0xFFFFFFFF
            elif word:
                out[n], n, word = word, n + 1, 0
            paired = kind == UNSPACED and previous != 0
            if paired:
                out[n], n = (previous * BASE + addend) & 0xFFFFFFFF, n + 1
            previous = addend if kind == UNSPACED else 0
    out[n] = word
    return n + (word != 0)


@kernel
def _count(tokens: Array, offsets: Array, tally: Array, table: TokenTable) -> Arrays:
    steps, starts = table.steps, table.starts
    rows = len(offsets) - 1
    most_per_token = 1
    for token in range(len(starts) - 1):
        if steps[token, 0] == _BYTEWISE:
            most_per_token = max(most_per_token, 2 + (starts[token + 1] - starts[token]) // 2)
    hashes = np.empty(0, np.uint32)
    terms = np.empty(offsets[-1] - offsets[0] + 2, np.uint32)
    counts = np.empty(len(terms), np.uint8)
    ends, lengths = np.zeros(rows + 1, np.int64), np.zeros(rows, np.int64)
    for row in range(rows):
        ids = tokens[offsets[row] : offsets[row + 1]]
        if len(hashes) < len(ids) * most_per_token + 2:
            hashes = np.empty(len(ids) * most_per_token + 2, np.uint32)
        n = _words(ids, table, hashes)
        lengths[row], end = n, ends[row]
        if end + n >= len(terms):
            terms = np.concatenate((terms, np.empty(len(terms) + n, np.uint32)))
            counts = np.concatenate((counts, np.empty(len(counts) + n, np.uint8)))
        for i in range(n):
            hashes[i] = _term(signed(hashes[i]))
        for i in range(n):
            prefetch(tally, hashes[unsigned(min(i + _AHEAD, n - 1))])
            seen = tally[hashes[i]]
            terms[unsigned(end)] = hashes[i]
            end += seen == 0
            tally[hashes[i]] = seen + (seen < 255)
        for i in range(unsigned(ends[row]), unsigned(end)):
            counts[i], tally[terms[i]] = tally[terms[i]], 0
        ends[row + 1] = end
    return terms[: ends[rows]], counts[: ends[rows]], ends, lengths
