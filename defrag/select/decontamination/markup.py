"""Kernels that read one character of UTF-8 text, through JSON's escapes and the markup of web pages.

A copy of an evaluation item may have such markup in its midst, whose letters must not count.
"""

import re

from defrag.support.arrays import Array
from retrievers.kernels import no_alloc_helper, signed

#: An escape, an HTML tag, an HTML entity and the target of a Markdown link start with these.
MARKUP_STARTS = "\\<&]"

_BACKSLASH = ord("\\")
_ESCAPED_WHITE_SPACE = (ord("n"), ord("r"), ord("t"))
_LONGEST_NAME = 10
_LONGEST_MARKUP = 400
#: The tags that only format text, each read as a number in base 36. Others may be an item's content.
_FORMATTING_TAGS = tuple(
    int(name, 36)
    for name in re.split(
        " ",
        "a b i u p br wbr em strong span div mark small font sub sup code pre blockquote "
        "li ul ol table tr td th h1 h2 h3 h4",
    )
)
_LAST_CODE_POINT = 0xFFFF  # The character table ends here. Later characters count as separators.


@no_alloc_helper
def read_character(text: Array, position: int, stop: int) -> tuple[int, int]:
    """Read markup or a character beyond ASCII. Return its code point, and where the next starts.

    The code point is 0, which is a separator, for markup that is no letter and for anything invalid.
    """
    first_byte = signed(text[position])
    position += 1
    if first_byte == _BACKSLASH:
        return _read_escape(text, position, stop)
    if first_byte == ord("&"):
        return _read_entity(text, position, stop)
    if first_byte < 0x80:
        if first_byte == ord("<"):
            end = _skip_tag(text, position, stop)
        else:
            end = _skip_link_target(text, position, stop)
        return (0, end) if end > position else (first_byte, position)

    further_bytes = signed(first_byte >= 0xC0) + (first_byte >= 0xE0) + (first_byte >= 0xF0)
    code_point = first_byte & (0x3F >> further_bytes)
    for _ in range(further_bytes):
        if position == stop or text[position] & 0xC0 != 0x80:
            return 0, position
        code_point = (code_point << 6) | (signed(text[position]) & 0x3F)
        position += 1
    is_valid = further_bytes > 0 and 0x80 <= code_point <= _LAST_CODE_POINT
    return (code_point if is_valid else 0), position


@no_alloc_helper
def _read_escape(text: Array, position: int, stop: int) -> tuple[int, int]:
    """Read what follows a backslash, if it is escaped white space or a code point in hexadecimal."""
    if position < stop and text[position] in _ESCAPED_WHITE_SPACE:
        return 0, position + 1
    if position + 5 <= stop and text[position] == ord("u"):
        code_point, end = _read_number(text, position + 1, position + 5, 16)
        if end == position + 5:
            return code_point, end
    return 0, position


@no_alloc_helper
def _read_entity(text: Array, position: int, stop: int) -> tuple[int, int]:
    """Read what follows an ampersand, if it is an HTML entity. A named one counts as a separator."""
    stop = min(stop, position + _LONGEST_NAME)
    code_point = 0
    if position + 2 < stop and text[position] == ord("#"):
        if text[position + 1] | 0x20 == ord("x"):
            code_point, end = _read_number(text, position + 2, stop, 16)
        else:
            code_point, end = _read_number(text, position + 1, stop, 10)
    else:
        _, end = _read_number(text, position, stop, 36)
    if position + 1 < end < stop and text[end] == ord(";"):
        return (code_point if code_point <= _LAST_CODE_POINT else 0), end + 1
    return ord("&"), position


@no_alloc_helper
def _read_number(text: Array, position: int, stop: int, base: int) -> tuple[int, int]:
    """Return the value of the digits at a position, and their end. Base 36 reads any ASCII word."""
    value = 0
    while position < stop:
        character = signed(text[position])
        digit = character - ord("0")
        if not 0 <= digit <= 9:
            digit = (character | 0x20) - ord("a") + 10  # This makes a letter lower case first.
            if digit < 10 or digit >= base:
                break
        value = base * value + digit
        position += 1
    return value, position


@no_alloc_helper
def _skip_tag(text: Array, position: int, stop: int) -> int:
    """Return the end of the HTML tag whose "<" lies before a position, or else that position."""
    stop = min(stop, position + _LONGEST_MARKUP)
    name = position + (position < stop and text[position] == ord("/"))
    name_as_number, end = _read_number(text, name, min(stop, name + _LONGEST_NAME), 36)
    if name_as_number not in _FORMATTING_TAGS:
        return position
    # Without attributes, only a space and a slash may follow. Attributes have quotes.
    has_quotes = False
    for place in range(end, stop):
        if text[place] == ord(">"):
            is_bare = place == end or (place <= end + 2 and text[place - 1] == ord("/"))
            return place + 1 if is_bare or has_quotes else position
        if text[place] == ord("<") or (place == end and text[place] not in (ord(" "), ord("/"))):
            break
        has_quotes |= text[place - 1] == ord("=") and text[place] in (
            ord('"'),
            ord("'"),
            _BACKSLASH,
        )
    return position


@no_alloc_helper
def _skip_link_target(text: Array, position: int, stop: int) -> int:
    """Return the end of the "(https://...)" at a position, or else that position."""
    if position == stop or text[position] != ord("("):
        return position
    has_slash = False
    for place in range(position, min(stop, position + _LONGEST_MARKUP)):
        if text[place] == ord(")"):
            return place + 1 if has_slash else position
        if text[place] <= ord(" "):
            break
        has_slash |= text[place] == ord("/")
    return position
