"""Find a run of folded letters in a text, exactly or with one typo."""

from collections.abc import Iterator
from typing import NamedTuple

from defrag.select.decontamination.letters import FILLER

#: Fewer letters are found only if they have no typo.
_SHORTEST_WITH_TYPO = 10


class Span(NamedTuple):
    """A range of letters in the text that is searched."""

    start: int
    stop: int


def find_exactly(letters: bytes, text: bytes) -> Iterator[Span]:
    """Yield every copy of the letters in the text."""
    start = text.find(letters)
    while 0 <= start < len(text):
        yield Span(start, start + len(letters))
        start = text.find(letters, start + 1)


def find_with_typo(letters: bytes, text: bytes) -> Iterator[Span]:
    """Yield the exact copies of the letters in the text. If there is none, yield those with a typo.

    A typo lies in one half of the letters, so the other half leads to it.
    """
    if letters in text or len(letters) < _SHORTEST_WITH_TYPO:
        yield from find_exactly(letters, text)
        return
    half = len(letters) // 2
    # A typo changes the length by one character, which is folded to three letters at most.
    lengths = [len(letters) + change for change in (0, -1, 1, -2, 2, -3, 3)]
    for start, _ in find_exactly(letters[: half - 1], text):
        for length in lengths:
            if _differ_by_typo(letters, text[start : start + length]):
                yield Span(start, min(start + length, len(text)))
    for _, stop in find_exactly(letters[half + 1 :], text):
        for length in lengths:
            if length <= stop and _differ_by_typo(letters, text[stop - length : stop]):
                yield Span(stop - length, stop)


def _differ_by_typo(first: bytes, second: bytes) -> bool:
    """Return whether one character is lost, added or changed, or two are swapped.

    Another digit or symbol is no typo, since it makes another exercise.
    """
    prefix = _count_common_start(first, second)
    suffix = _count_common_start(first[prefix:][::-1], second[prefix:][::-1])
    old = first[prefix : len(first) - suffix].replace(bytes([FILLER]), b"")
    new = second[prefix : len(second) - suffix].replace(bytes([FILLER]), b"")
    is_small = (len(old) <= 1 and len(new) <= 1) or (len(old) == 2 and old == new[::-1])
    return is_small and all(byte >= 0x80 or chr(byte).isalpha() for byte in old + new)


def _count_common_start(first: bytes, second: bytes) -> int:
    """Return the number of letters before the first difference. Integers find it without a loop."""
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (difference.bit_length() + 7) // 8
