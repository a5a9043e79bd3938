"""Count the terms of each fragment straight from its token ids, without decoding them.

BM25 and the calibration of thresholds both start from these counts.

A term is a lower-cased word, or a pair of neighbouring characters in a script without spaces. Terms
are hashed to `TERM_BITS` bits. A word's hash is a polynomial rolling hash: each character updates
it to `hash * multiplier + addend`. A whole token updates it in the same way, so the hash does not
depend on how the tokenizer split the word. A combining mark is added to the character before it,
and a composed character is the sum of its parts, so all Unicode forms of a word have one hash.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retrievers.kernels import (
    Array,
    Arrays,
    inline,
    kernel,
    kernel_helper,
    map_over_row_ranges,
    prefetch,
    signed,
    unsigned,
)
from retrievers.protocol import Fragments, RetrieverError

TERM_BITS = 22
#: Terms are numbers below this.
TERM_RANGE = 1 << TERM_BITS

# The classes of characters.
SEPARATOR = 0
LETTER = 1  # A letter or a digit.
UNSPACED = 2  # A character of a script that puts no spaces between words.
MARK = 3  # A combining mark, which belongs to the character before it.

# The columns of the character table.
_CLASS = 0
_MULTIPLIER = 1
_ADDEND = 2

_HASH_BASE = 0x01000193
_SCRAMBLER = 0x2C1B3C6D  # Multiplying by this odd number spreads a value over all 32 bits.
_LOW_32_BITS = 0xFFFFFFFF
_LAST_CODE_POINT = 0xFFFF  # The character table ends here. Later characters count as separators.
_MAX_COUNT = 255  # A count is stored in one byte.
_PREFETCH_DISTANCE = 32  # A term's tally is prefetched this many terms before it is needed.
# As a token's multiplier, this means that the token must be hashed byte by byte. It cannot be
# mistaken for a real multiplier, which is odd or 0.
_BYTE_BY_BYTE = 2

_UNSPACED_RANGES = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan and Myanmar
    (0x1100, 0x115F),  # the first consonants of Hangul syllables
    (0x1780, 0x17FF),  # Khmer
    (0x3040, 0x30FF),  # kana
    (0x3400, 0x9FFF),  # Han
)
_HANGUL_VOWELS_AND_FINALS = slice(0x1160, 0x1200)
# Writers put these in or leave them out at will: the vowel marks of Hebrew, Arabic and Syriac, the
# stroke that stretches Arabic words, soft hyphens, joiners, and variation selectors.
_OPTIONAL_CHARACTERS = re.compile(
    "[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u0640\u064b-\u065f\u0670"
    "\u06d6-\u06dc\u06df-\u06e4\u06e7\u06e8\u06ea-\u06ed\u0730-\u074a"
    "\u00ad\u200c\u200d\u2060\ufe00-\ufe0f]"
)


class TermCounts(NamedTuple):
    """The terms of some fragments. Fragment i's distinct terms are `terms[offsets[i]:offsets[i + 1]]`."""

    terms: Array
    #: How often each entry of `terms` occurs in its fragment, up to 255.
    counts: Array
    offsets: Array
    #: Each fragment's number of terms, including repeats.
    lengths: Array


class _TokenHashTable(NamedTuple):
    """Everything that is needed to hash the words in the tokens of one vocabulary."""

    #: Token t updates the current word's hash to `hash * updates[t, 0] + updates[t, 1]`. A
    #: multiplier of 0 means that the token starts a new word.
    updates: Array
    #: Token t's bytes are `piece_bytes[piece_offsets[t]:piece_offsets[t + 1]]`.
    piece_bytes: Array
    piece_offsets: Array
    #: The result of `get_character_table`.
    characters: Array


def count_terms(fragments: Fragments) -> list[TermCounts]:
    """Count the fragments' terms. Return one result for each thread's range of fragments, in order.

    If the meaning of the token ids is unknown, each id counts as a word.
    """
    tokens = fragments.tokens
    largest_id = int(tokens.max(initial=0))
    if fragments.pieces is None:
        if largest_id >= TERM_RANGE:
            tokens = tokens % TERM_RANGE
        table = _build_raw_id_table(min(largest_id + 1, TERM_RANGE))
    elif largest_id >= len(fragments.pieces):
        piece_count = len(fragments.pieces)
        raise RetrieverError(
            f"The token id {largest_id} is outside the vocabulary, which has {piece_count} pieces."
        )
    else:
        table = _build_token_table(tuple(fragments.pieces))

    def count_range(first: int, stop: int) -> TermCounts:
        offsets = fragments.offsets[first : stop + 1]
        # These are allocated here because numpy asks for huge pages, and numba does not.
        tally = np.zeros(TERM_RANGE, np.uint8)
        terms = np.empty(offsets[-1] - offsets[0] + 2, np.uint32)
        counts = np.empty(len(terms), np.uint8)
        return TermCounts(*_count_terms(tokens, offsets, table, tally, terms, counts))

    return map_over_row_ranges(count_range, fragments.offsets, fragments.threads)


def map_terms_to_words(text: str) -> dict[int, str]:
    """Return the word or character pair that each term of a text stands for."""
    classes = get_character_table()[:, _CLASS]
    code_points = np.array([f"{text.lower()} "]).view(np.uint32)
    is_separator = classes.take(code_points, mode="clip") == SEPARATOR
    spaced_text = np.where(is_separator, np.uint32(ord(" ")), code_points).tobytes()
    words = list(dict.fromkeys(spaced_text.decode("utf-32").split()))
    pairs = [pair for word in words for pair in _list_character_pairs(word, classes)]

    # Each candidate is hashed as a fragment of its own. If it gives just one term, it spells that.
    candidates = words + pairs
    (counted,) = count_terms(Fragments.from_texts(candidates))
    single_term_rows = np.flatnonzero(np.diff(counted.offsets) == 1)
    return {int(counted.terms[counted.offsets[row]]): candidates[row] for row in single_term_rows}


def _list_character_pairs(word: str, classes: Array) -> list[str]:
    """Return all pairs of neighbouring characters, with their marks, if the script has no spaces."""
    if word.isascii():
        return []
    word_classes = classes[list(map(ord, word))]
    if UNSPACED not in word_classes:
        return []
    starts = [*np.flatnonzero(word_classes != MARK), len(word)]
    return [word[start:stop] for start, stop in zip(starts, starts[2:], strict=False)]


# Characters


def normalize_spelling(text: str) -> str:
    """Return one spelling for all texts that read the same, whatever their Unicode form."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _decompose(text))


def _decompose(text: str) -> str:
    """Return the text in the form NFKD, without optional characters.

    In this form no character's spelling depends on its neighbours, so a table can hold it.
    """
    return _OPTIONAL_CHARACTERS.sub("", unicodedata.normalize("NFKD", text))


@functools.cache
def get_character_table() -> Array:
    """Return a uint32 table with a row for each code point up to U+FFFF: class, multiplier, addend.

    A character updates a word's hash to `hash * multiplier + addend`. A separator's row is zeros.
    """
    characters = list(map(chr, range(_LAST_CODE_POINT + 1)))
    code_points = np.arange(len(characters), dtype=np.uint32)
    classes = _classify_characters(characters)
    is_mark = classes == MARK
    is_letter = (classes == LETTER) | (classes == UNSPACED)

    table = np.zeros((len(characters), 3), np.uint32)
    table[:, _CLASS] = classes
    table[is_letter, _MULTIPLIER] = _HASH_BASE
    table[is_letter, _ADDEND] = code_points[is_letter]
    table[is_mark, _MULTIPLIER] = 1
    table[is_mark, _ADDEND] = code_points[is_mark] * _SCRAMBLER
    _fold_variants(table, characters)
    return table


def _classify_characters(characters: list[str]) -> Array:
    """Return the class of each character. Character i must be the code point i."""
    # The dtype keeps only the first letter of each Unicode category.
    categories = np.array(list(map(unicodedata.category, characters)), "U1")
    classes = np.full(len(characters), SEPARATOR, np.uint32)
    classes[np.isin(categories, ["L", "N"])] = LETTER
    for first, last in _UNSPACED_RANGES:
        classes[first : last + 1] = UNSPACED
    classes[categories == "M"] = MARK
    classes[_HANGUL_VOWELS_AND_FINALS] = MARK
    return classes


def _fold_variants(table: Array, characters: list[str]) -> None:
    """Change the table so that each character hashes as its decomposed, case-folded spelling does."""
    # One call normalizes all characters. NUL separates them, so it is itself left out.
    all_characters = "\0".join(["", *characters[1:]])
    spellings = np.array(_decompose(all_characters).casefold().split("\0"))
    variants = np.flatnonzero(spellings != np.array(characters))
    # Each row holds the code points of one variant's spelling, padded with zeros.
    parts = spellings[variants, None].view(np.uint32).clip(max=_LAST_CODE_POINT)

    # An optional character is spelled as nothing. It becomes a mark that leaves the hash as it is.
    is_optional = parts[:, 0] == 0
    folded = table[parts[:, 0]]
    folded[is_optional] = (MARK, 1, 0)
    for column in parts.T[1:]:
        rows = np.flatnonzero(column)
        _, multipliers, addends = table[column[rows]].T
        folded[rows, _MULTIPLIER] *= multipliers
        folded[rows, _ADDEND] = folded[rows, _ADDEND] * multipliers + addends

    # A symbol stays a separator. A character whose spelling holds one, such as ½, stays as it is.
    holds_separator = folded[:, _MULTIPLIER] == 0
    is_symbol = (table[variants, _CLASS] == SEPARATOR) & ~is_optional
    is_replaced = ~holds_separator & ~is_symbol
    table[variants[is_replaced]] = folded[is_replaced]


# Tokens


@functools.lru_cache(maxsize=4)
def _build_token_table(pieces: Sequence[bytes]) -> _TokenHashTable:
    """Build the table for a vocabulary in which token t stands for the bytes `pieces[t]`."""
    piece_bytes = np.frombuffer(b"".join(pieces), np.uint8).copy()
    piece_offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int64)
    characters = get_character_table()
    updates = _compute_token_updates(piece_bytes, piece_offsets, characters)
    return _TokenHashTable(updates, piece_bytes, piece_offsets, characters)


def _build_raw_id_table(id_count: int) -> _TokenHashTable:
    """Build a table in which every token id is a word of its own, with the hash `id + 1`."""
    updates = np.zeros((id_count, 2), np.uint32)
    updates[:, 1] = np.arange(1, id_count + 1)
    return _TokenHashTable(
        updates,
        piece_bytes=np.zeros(0, np.uint8),
        piece_offsets=np.zeros(1, np.int64),
        characters=np.zeros((0, 3), np.uint32),
    )


@kernel
def _compute_token_updates(piece_bytes: Array, piece_offsets: Array, characters: Array) -> Array:
    """Return the multiplier and the addend by which each token updates a word's hash.

    One update is enough for an ASCII token in which no separator follows a letter. Any other token
    gets the multiplier `_BYTE_BY_BYTE`.
    """
    updates = np.empty((len(piece_offsets) - 1, 2), np.uint32)
    for token in range(len(updates)):
        piece = piece_bytes[piece_offsets[token] : piece_offsets[token + 1]]
        # A token without bytes, such as a special token, ends the word.
        multiplier = 1 if len(piece) else 0
        addend = 0
        for byte in piece:
            letter = signed(characters[byte, _ADDEND])  # It is 0 for a separator.
            if byte >= 0x80 or (letter == 0 and addend != 0):
                multiplier = _BYTE_BY_BYTE
                break
            if letter == 0:
                multiplier = 0
            else:
                multiplier = (multiplier * _HASH_BASE) & _LOW_32_BITS
                addend = (addend * _HASH_BASE + letter) & _LOW_32_BITS
        updates[token, 0] = multiplier
        updates[token, 1] = addend
    return updates


# Counting


@kernel
def _count_terms(
    tokens: Array, offsets: Array, table: _TokenHashTable, tally: Array, terms: Array, counts: Array
) -> Arrays:
    """Return the fields of `TermCounts` for the fragments that `offsets` marks out in `tokens`.

    `tally` is scratch space with one zero for each possible term. `terms` and `counts` are room for
    the results, and are replaced by larger arrays if they prove too small.
    """
    fragment_count = len(offsets) - 1
    max_words_per_token = _bound_words_per_token(table.updates, table.piece_offsets)
    hashes = np.empty(0, np.uint32)
    term_offsets = np.zeros(fragment_count + 1, np.int64)
    lengths = np.zeros(fragment_count, np.int64)

    for fragment in range(fragment_count):
        token_ids = tokens[offsets[fragment] : offsets[fragment + 1]]
        max_words = len(token_ids) * max_words_per_token + 2
        if len(hashes) < max_words:
            hashes = np.empty(max_words, np.uint32)
        word_count = _hash_words(token_ids, table, hashes)
        lengths[fragment] = word_count

        start = term_offsets[fragment]
        if start + word_count >= len(terms):
            terms = np.concatenate((terms, np.empty(len(terms) + word_count, np.uint32)))
            counts = np.concatenate((counts, np.empty(len(counts) + word_count, np.uint8)))
        for i in range(word_count):
            hashes[i] = _hash_to_term(signed(hashes[i]))
        term_offsets[fragment + 1] = _tally_terms(hashes, word_count, tally, terms, counts, start)

    total = term_offsets[fragment_count]
    return terms[:total], counts[:total], term_offsets, lengths


@inline
def _bound_words_per_token(updates: Array, piece_offsets: Array) -> int:
    """Return an upper bound on the number of words and character pairs that one token completes."""
    bound = 1
    for token in range(len(piece_offsets) - 1):
        if updates[token, 0] == _BYTE_BY_BYTE:
            byte_count = piece_offsets[token + 1] - piece_offsets[token]
            bound = max(bound, 2 + byte_count // 2)
    return bound


@kernel_helper
def _hash_words(token_ids: Array, table: _TokenHashTable, hashes: Array) -> int:
    """Write the 32-bit hash of each word and character pair to `hashes`, and return their number."""
    updates, piece_bytes, piece_offsets, characters = table
    count = 0
    word = 0  # The hash of the unfinished word, or 0 between words.
    code_point = 0
    bytes_missing = 0
    previous_unspaced = 0  # The hash of the last character if its script has no spaces, or else 0.
    wrote_pair = False  # Whether the last character completed a pair.

    for token in token_ids:
        multiplier = signed(updates[token, 0])
        if multiplier != _BYTE_BY_BYTE:
            # The end of a word is too hard to predict for a branch. So the hash is always written,
            # and is overwritten next time unless the word has ended.
            hashes[unsigned(count)] = word
            ends_word = (multiplier == 0) & (word != 0)
            count += signed(ends_word)
            word = (word * multiplier + updates[token, 1]) & _LOW_32_BITS
            previous_unspaced = 0
            continue

        for position in range(piece_offsets[token], piece_offsets[token + 1]):
            byte = signed(piece_bytes[position])
            if byte < 0x80:
                code_point = byte
            else:
                code_point, bytes_missing = _decode_utf8_byte(byte, code_point, bytes_missing)
                if bytes_missing != 0:
                    continue
            row = code_point if 0 <= code_point <= _LAST_CODE_POINT else 0
            character_class = characters[row, _CLASS]
            addend = signed(characters[row, _ADDEND])

            if character_class == MARK and previous_unspaced != 0:
                # The mark joins the last character, and so also the pair that ends in it.
                previous_unspaced += addend
                if wrote_pair:
                    hashes[count - 1] += addend
                continue

            if character_class in (LETTER, MARK):
                word = (word * characters[row, _MULTIPLIER] + addend) & _LOW_32_BITS
            elif word != 0:
                hashes[count] = word
                count += 1
                word = 0

            wrote_pair = character_class == UNSPACED and previous_unspaced != 0
            if wrote_pair:
                hashes[count] = (previous_unspaced * _HASH_BASE + addend) & _LOW_32_BITS
                count += 1
            previous_unspaced = addend if character_class == UNSPACED else 0

    if word != 0:
        hashes[count] = word
        count += 1
    return count


@inline
def _decode_utf8_byte(byte: int, code_point: int, bytes_missing: int) -> tuple[int, int]:
    """Add a non-ASCII byte to a partly decoded character. Return it, and how many bytes it lacks."""
    if byte >= 0xF0:
        return byte & 0x07, 3
    if byte >= 0xE0:
        return byte & 0x0F, 2
    if byte >= 0xC0:
        return byte & 0x1F, 1
    return (code_point << 6) | (byte & 0x3F), bytes_missing - 1


@inline
def _hash_to_term(word_hash: int) -> int:
    """Reduce a 32-bit hash to `TERM_BITS` well-mixed bits."""
    mixed = ((word_hash ^ (word_hash >> 15)) * _SCRAMBLER) & _LOW_32_BITS
    return mixed >> (32 - TERM_BITS)


@inline
def _tally_terms(
    occurrences: Array, length: int, tally: Array, terms: Array, counts: Array, start: int
) -> int:
    """Write the distinct terms of `occurrences[:length]`, and their counts, from position `start` on.

    Return the position after the last one. `tally` is all zeros before and after the call.
    """
    end = start
    for i in range(length):
        prefetch(tally, occurrences[unsigned(min(i + _PREFETCH_DISTANCE, length - 1))])
        term = occurrences[i]
        count = tally[term]
        # To avoid a branch, every term is written, and a repeated one is overwritten next time.
        terms[unsigned(end)] = term
        end += signed(count == 0)
        tally[term] = count + signed(count < _MAX_COUNT)
    for position in range(unsigned(start), unsigned(end)):
        counts[position] = tally[terms[position]]
        tally[terms[position]] = 0
    return end
