"""Fold text to a stream of letters, and hash windows of that stream.

Folding drops case, white space and punctuation, gives all Unicode forms of a character one spelling,
and reads the escapes of JSON. It also drops the markup of HTML and the targets of Markdown's links.
Each letter becomes one byte. Letters beyond ASCII share 128 values,
which is exact enough, since only runs of letters are ever compared.
"""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np

from defrag.select.decoding import Spellings
from defrag.select.decontamination.markup import MARKUP_STARTS, read_character
from defrag.support.arrays import Array
from retrievers import Fragments
from retrievers.kernels import inline, kernel, signed
from retrievers.terms import LETTER, MARK, UNSPACED, get_character_table

#: The number of letters in a window, which is two or three words.
WINDOW = 12
#: Some scripts say more in a character than others. So that lengths compare, a character may be
#: folded to this byte once or twice, and then to its own.
FILLER = 1
#: These count as letters for an item that has too few distinctive ones, such as a sum.
SYMBOLS = "()[]{}<>+-*/=^|&"

#: The first and last code point of scripts whose characters, with their vowel signs, are about two
#: letters long: those of India, Thai, Lao, Tibetan, Myanmar, Ethiopic, Khmer and kana. Han and
#: Hangul syllables are about three.
_SYLLABIC_RANGES = ((0x0900, 0x109F), (0x1200, 0x137F), (0x1780, 0x17FF), (0x3040, 0x30FF))
_MARK_WIDTH = -1
#: A ligature has this width, and its spelling holds its ASCII letters, the first in the lowest byte.
_LIGATURE_WIDTH = -2
_LIGATURES = "ßẞĲĳﬀﬁﬂﬃﬄﬅﬆ"
#: This is added to the width of each character with which markup may start.
_MARKUP_WIDTH = 8


class FoldedText(NamedTuple):
    """Texts as one stream of folded letters."""

    letters: Array
    #: Text i has the letters from `offsets[i]` up to `offsets[i + 1]`.
    offsets: Array
    #: The texts as UTF-8, end to end.
    original: Array
    #: For each letter, where its character starts in `original`. One more entry marks the end.
    origins: Array

    def original_text(self, start: int, stop: int) -> str:
        """Return what the letters from `start` to `stop` were folded from, up to the next letter."""
        return (
            self.original[self.origins[start] : self.origins[stop]]
            .tobytes()
            .decode(errors="replace")
        )


def fold(fragments: Fragments, with_symbols: bool) -> FoldedText:
    """Return the letters of each fragment's text."""
    spellings = _get_spellings(tuple(fragments.pieces or ()))
    texts = spellings.decode(fragments.tokens, fragments.offsets[:-1], fragments.offsets[1:])
    original = texts.data

    letters = np.empty(len(original) + 1, np.uint8)  # No character has more letters than bytes.
    origins = np.empty(len(original) + 1, np.uint32)
    offsets = np.zeros(len(fragments) + 1, np.int64)
    _fold_texts(
        original, texts.offsets, *_get_folding_table(with_symbols), letters, origins, offsets
    )
    return FoldedText(letters[: offsets[-1]], offsets, original, origins[: offsets[-1] + 1])


_get_spellings = functools.lru_cache(maxsize=4)(Spellings.of)


@functools.cache
def _get_folding_table(with_symbols: bool) -> tuple[Array, Array]:
    """Return each code point's width in letters, and the number that its folded spelling adds up to.

    A separator's width is 0, and a combining mark's is `_MARK_WIDTH`.
    """
    classes, _, spellings = get_character_table().T.copy()
    widths = np.select([classes == LETTER, classes == UNSPACED], [1, 3], 0).astype(np.int8)
    for first, last in _SYLLABIC_RANGES:
        widths[first : last + 1] = 2 * (widths[first : last + 1] > 0)
    widths[:0x800] = widths[:0x800].clip(max=1)  # No character may have more letters than bytes.
    widths[classes == MARK] = _MARK_WIDTH
    if with_symbols:
        code_points = list(map(ord, SYMBOLS))
        widths[code_points] = 1
        spellings[code_points] = code_points
    for ligature in _LIGATURES:
        widths[ord(ligature)] = _LIGATURE_WIDTH
        spelling = unicodedata.normalize("NFKD", ligature).casefold().encode()
        spellings[ord(ligature)] = int.from_bytes(spelling, "little")
    widths[list(map(ord, MARKUP_STARTS))] += _MARKUP_WIDTH
    return widths, spellings


@kernel
def _fold_texts(
    text: Array,
    text_offsets: Array,
    widths: Array,
    spellings: Array,
    letters: Array,
    origins: Array,
    offsets: Array,
) -> None:
    """Fill in `letters`, `origins` and `offsets`, as `FoldedText` describes them."""
    count = 0
    for number in range(len(text_offsets) - 1):
        position = text_offsets[number]
        stop = text_offsets[number + 1]
        spelling = 0  # of the latest letter, to which an accent may yet be added
        while position < stop:
            byte = signed(text[position])
            origins[count] = position
            if byte < 0x80 and widths[byte] < _MARKUP_WIDTH:
                # A separator is written too, and then overwritten. That spares the CPU a branch.
                spelling = signed(spellings[byte])
                letters[count] = spelling
                count += widths[byte]
                position += 1
                continue
            start = position
            code_point, position = read_character(text, position, stop)
            width = widths[code_point]
            if width >= _MARKUP_WIDTH:
                width -= _MARKUP_WIDTH
            if width == _MARK_WIDTH and spelling != 0:
                spelling = (spelling + signed(spellings[code_point])) & 0xFFFFFFFF
                letters[count - 1] = _to_byte(spelling)
            elif width == _LIGATURE_WIDTH:
                remaining = signed(spellings[code_point])
                while remaining > 0:
                    spelling = remaining & 0xFF
                    remaining >>= 8
                    letters[count] = spelling
                    origins[count] = start
                    count += 1
            elif width > 0:
                for _ in range(width - 1):
                    letters[count] = FILLER
                    origins[count + 1] = start
                    count += 1
                spelling = signed(spellings[code_point])
                letters[count] = _to_byte(spelling)
                count += 1
            else:
                spelling = 0
        offsets[number + 1] = count
    origins[count] = text_offsets[-1]


@inline
def _to_byte(spelling: int) -> int:
    if spelling < 0x80:
        return spelling
    return 0x80 | ((spelling ^ (spelling >> 7) ^ (spelling >> 14)) & 0x7F)


@kernel
def hash_windows(letters: Array) -> Array:
    """Return a 64-bit rolling (Rabin-Karp) hash of each window of `WINDOW` letters, in order."""
    base = np.uint64(0x9E3779B97F4A7C15)
    base_to_the_window = np.uint64(1)
    for _ in range(WINDOW):
        base_to_the_window *= base
    hashes = np.empty(max(len(letters) - WINDOW + 1, 0), np.uint64)
    state = np.uint64(0)
    for i in range(len(letters)):
        state = state * base + letters[i]
        if i >= WINDOW:  # Take out the letter that has left the window.
            state -= base_to_the_window * letters[i - WINDOW]
        if i >= WINDOW - 1:
            hashes[i - WINDOW + 1] = (
                state * base
            )  # This spreads the last letter into the high bits.
    return hashes
