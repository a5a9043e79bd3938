"""One spelling for texts that read the same, whatever their form in Unicode."""

import functools
import re
import unicodedata

import numpy as np

from .._protocol import Array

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
