"""Whether the special tokens that a text spells are meant as such, or are only mentioned.

A block's documents as flat arrays, and the checks of the texts and ids that they come from.
"""

import array
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.read.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Rows
from defrag.support.arrays import Array, arrow_to_numpy, offsets_of, ranges
from defrag.tokenize.backends import DIGEST, Texts
from defrag.tokenize.tokenizer import Tokenizer

_END_CHARACTERS = 64  # only the ends are searched at first, so ordinary texts cost next to nothing
_SEARCHED_AT_ONCE = 4 << 20  # bytes
_BEFORE_A_WORD, _AFTER_A_WORD = " '\"`(", " '\"`).,:;?!"
_STANDS_FOR_A_WORD = re.compile("unk|mask", re.IGNORECASE)  # as all over WikiText


@dataclass(frozen=True)
class Spelling:
    tokenizer: Tokenizer
    #: --allow-control-tokens. None leaves it to each text.
    allowed: bool | None

    def means_tokens(self, text: str) -> bool:
        """A template puts a control token at an end of its text, and not as a word of a sentence."""
        tokenizer, special = self.tokenizer, self.tokenizer.vocabulary.special_pattern
        if self.allowed is not None or tokenizer.definition is None:  # `bytes` cannot spell them
            return bool(self.allowed)
        if not special.search(text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]):
            return False
        spelled = special.finditer(text := text.strip())
        if not (found := [token for token in spelled if not _STANDS_FOR_A_WORD.search(token[0])]):
            return False
        first, last = (tokenizer.vocabulary.special[found[end][0]] for end in (0, -1))
        opens = not (first == tokenizer.eos_id or _is_word(found[0]))
        if first == tokenizer.bos_id:  # unless it is HTML, as in "<s>was</s> now"
            opens = last != tokenizer.eos_id or found[-1].end() == len(text)
        closes = found[-1].end() == len(text) and not any(map(_is_word, found))
        return (opens and found[0].start() == 0) or closes

    def some_mean_tokens(self, texts: Texts) -> bool:
        """Only a text that has a special token's first byte near an end is made a string."""
        if self.allowed is not None or self.tokenizer.definition is None:
            return bool(self.allowed)
        firsts, near = (
            {token.encode()[0] for token in self.tokenizer.vocabulary.special if token},
            4 * _END_CHARACTERS,
        )
        for some, first in itertools.product(texts.batches(_SEARCHED_AT_ONCE), firsts):
            rows = some.rows_at(places := np.flatnonzero(some.data == first))
            is_near = (
                np.minimum(places - some.offsets[rows], some.offsets[rows + 1] - places) <= near
            )
            if any(self.means_tokens(some.text(row)) for row in set(rows[is_near].tolist())):
                return True
        return False

    def trimmed(self, text: str) -> str:
        """A template's line break after its last EOS would bring a second EOS."""
        ends_in_eos = text.rstrip().endswith(self.tokenizer.spelled([self.tokenizer.eos_id]))
        return text.rstrip() if ends_in_eos and self.allowed is None else text


def _is_word(token: re.Match[str]) -> bool:
    text, (start, end) = token.string, token.span()
    return text[start - 1 : start] in _BEFORE_A_WORD and text[end : end + 1] in _AFTER_A_WORD


_MASK = "attention_mask"
_LONG = 1 << 12  # tokens


@dataclass
class Documents:
    """Row i has tokens[offsets[i]:offsets[i + 1]]."""

    tokens: Array
    offsets: Array
    bad: dict[int, BadRecord] = field(default_factory=dict)
    #: For fine-tuning: which tokens are trained on, and how many each row lost to truncation.
    targets: Array | None = None
    truncated: Array | None = None
    #: How many rows have a spelled control token as that token.
    control_tokens: int = 0
    #: What the user should know, and of which rows.
    notices: dict[str, list[int]] = field(default_factory=dict)
    #: Why some rows would teach the wrong thing. Unlike bad ones, they have their tokens.
    unfit: dict[int, str] = field(default_factory=dict)
    #: Under --where: each row's fate, which is 0 if it passed; and those of its fields that some have.
    filtered: Array | None = None
    filtered_by: list[str] = field(default_factory=list)
    #: Each row's content hash, or NO_DIGEST. None if no row has one.
    hashes: Array | None = None

    @classmethod
    def merged(
        cls, parts: Sequence[tuple[Sequence[int], "Documents"]], count: int, dtype: Any
    ) -> "Documents":
        """Each part has tokens for some of the `count` rows, a lone one for all. They go end to end."""
        if len(parts) == 1:
            return parts[0][1]
        lengths = np.zeros(count, np.int64)
        for rows, part in parts:
            lengths[rows] += part.lengths
        found = cls(np.empty(lengths.sum(), dtype), offsets_of(lengths))
        found.hashes = np.zeros(count, DIGEST)
        filled_to = found.offsets[:-1].copy()
        if any(part.targets is not None and len(part.tokens) for _, part in parts):
            found.targets = np.zeros(len(found.tokens), bool)
        for rows, part in parts:
            places = ranges(filled_to[rows], part.lengths)
            filled_to[rows] += part.lengths
            found.tokens[places] = part.tokens
            if found.targets is not None and part.targets is not None:
                found.targets[places] = part.targets
            if part.hashes is not None:
                found.hashes[rows] = part.hashes
            found.bad |= {rows[row]: problem for row, problem in part.bad.items()}
            found.unfit |= {rows[row]: cause for row, cause in part.unfit.items()}
            found.control_tokens += part.control_tokens
            for notice, own in part.notices.items():
                found.notices.setdefault(notice, []).extend(rows[row] for row in own)
        return found

    @classmethod
    def by_flag(
        cls, flags: list[bool], build: Callable[[list[int], bool], "Documents"], dtype: Any
    ) -> "Documents":
        """`build` is given the rows that have one value of the flag, and that value."""
        rows = {flag: np.flatnonzero(np.equal(flags, flag)).tolist() for flag in set(flags)}
        return cls.merged([(own, build(own, f)) for f, own in rows.items()], len(flags), dtype)

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def rows_at(self, where: Array) -> list[int]:
        """The rows in which a mask over the tokens is true somewhere."""
        rows = np.searchsorted(self.offsets, np.flatnonzero(where), "right") - 1
        return list(np.unique(rows).tolist())

    def without_bad(self) -> "Documents":
        """Bad rows keep their numbers, and lose their tokens."""
        if not self.lengths[list(self.bad)].any():
            return self
        good = np.ones(len(self.offsets) - 1, bool)
        good[list(self.bad)] = False
        truncated = None if self.truncated is None else self.truncated * good
        return replace(self.only(np.repeat(good, self.lengths)), truncated=truncated)

    def with_ids_checked(self, tokenizer: Tokenizer) -> "Documents":
        tokens, size = self.tokens, tokenizer.vocab_size
        if len(tokens) and (int(tokens.min()) < 0 or int(tokens.max()) >= size):
            for row in self.rows_at((tokens < 0) | (tokens >= size)):
                own = tokens[self.offsets[row] : self.offsets[row + 1]]
                token = own[(own < 0) | (own >= size)][0]
                vocabulary = f"the vocabulary of {tokenizer.name} (0 to {size - 1})"
                self.bad[row] = BadRecord(f"token id {token} is outside {vocabulary}")
        return self

    def without_padding(self, rows: Rows) -> "Documents":
        """Leave out what a record's attention mask, if it has one, marks as padding."""
        if not rows.present([_MASK]):
            return self
        mask = id_lists(rows, _MASK, is_mask=True)
        if mask.bad:
            given = rows.field_values(_MASK)
            unreadable = {row: why for row, why in mask.bad.items() if given[row] is not None}
            self.bad = unreadable | self.bad
        if np.array_equal(mask.offsets, self.offsets):
            return self if mask.tokens.all() else self.only(mask.tokens != 0)
        agree = mask.lengths == self.lengths
        problem = BadRecord("attention_mask has another length than the token ids")
        for row in np.flatnonzero(~agree & (mask.lengths > 0)).tolist():
            self.bad.setdefault(row, problem)
        kept = np.ones(len(self.tokens), bool)
        kept[np.repeat(agree, self.lengths)] = mask.tokens[np.repeat(agree, mask.lengths)]
        return self.only(kept)

    def only(self, kept: Array) -> "Documents":
        targets = None if self.targets is None else self.targets[kept]
        offsets = offsets_of(kept)[self.offsets]
        return replace(self, tokens=self.tokens[kept], offsets=offsets, targets=targets)

    def with_marker(self, marker: int, at_end: bool, unless_there: bool) -> "Documents":
        """Add a token to each document that has any. An end marker is trained on after a target."""
        edges, needs = self.offsets[1:] if at_end else self.offsets[:-1], self.lengths > 0
        if unless_there:
            outermost = edges[needs] - 1 if at_end else edges[needs]
            needs[needs] = self.tokens[outermost] != marker
        if not needs.any():
            return self
        edges, targets = edges[needs], self.targets
        if targets is not None:
            targets = np.insert(targets, edges, targets[edges - 1] if at_end else False)
        if len(self.tokens) > _LONG * len(edges):  # np.insert would add a mask over all the tokens
            first, *others = np.split(self.tokens, edges)
            mark = np.array([marker], first.dtype)
            tokens = np.concatenate([first, *(part for own in others for part in (mark, own))])
        else:
            tokens = np.insert(self.tokens, edges, marker)
        offsets = self.offsets + offsets_of(needs)
        return replace(self, tokens=tokens, offsets=offsets, targets=targets)


def checked_text(value: Any, name: str) -> str | BadRecord:
    """Of the field with this name. A null is empty."""
    if isinstance(value, str):
        return value if len(value) <= MAX_RECORD_BYTES else BadRecord(TOO_LARGE)
    if not isinstance(value, bytes):
        return "" if value is None else wrong_type(value, f"field {name!r} must be text")
    try:  # it comes from a binary column
        return checked_text(value.decode(), name)
    except UnicodeDecodeError:
        return BadRecord(f"field {name!r} is not valid UTF-8")


def wrong_type(value: Any, demand: str) -> BadRecord:
    known = isinstance(value, BadRecord)
    return value if known else BadRecord(f"{demand}, not {type(value).__name__}")


def id_lists(rows: Rows, name: str, is_mask: bool = False) -> Documents:
    lists = rows.arrow_column(name)
    if lists is not None and (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
        # A slice shares its parent's values, so its own offsets say where it begins.
        offsets = arrow_to_numpy(lists.offsets).astype(np.int64)
        values = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
        if pa.types.is_integer(values.type) and not (values.null_count or lists.null_count):
            return Documents(arrow_to_numpy(values), offsets - offsets[0])
    return _id_lists_of(rows.column(name), name, {int, bool} if is_mask else {int})


def _id_lists_of(values: list[Any], name: str, allowed: set[type]) -> Documents:
    flat, lengths, bad = array.array("q"), np.zeros(len(values), np.int64), {}
    for row, value in enumerate(values):
        if isinstance(value, list):
            try:
                if not allowed.issuperset(map(type, value)):  # pandas writes 5 as 5.0
                    value = [int(v) if type(v) is float and v.is_integer() else v for v in value]
                    if not allowed.issuperset(map(type, value)):
                        raise TypeError
                flat.fromlist(value)
                lengths[row] = len(value)
            except (TypeError, OverflowError):
                odd = next(v for v in value if type(v) not in allowed or abs(v) >> 63)
                bad[row] = BadRecord(f"field {name!r} holds {odd!r:.40}, which is not a token id")
        elif value is not None:
            bad[row] = wrong_type(value, f"field {name!r} must be a list of token ids")
    return Documents(np.frombuffer(flat, np.int64), offsets_of(lengths), bad)
