"""One spelling for texts that read the same, whatever their form in Unicode."""

import re
import unicodedata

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
