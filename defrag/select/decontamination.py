"""Which documents hold an item of an evaluation set.

Both are read as a stream of folded letters, without white space and punctuation. A document holds a
question if it has most of its windows of letters, in their places, and both of its ends. A window
counts less the more questions share it.

The items of evaluation sets, from files in any input format.
"""

import functools
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from defrag.folder.report import Contamination, Found
from defrag.options import Settings
from defrag.read.inputs import find_sources
from defrag.read.listing import ALL_SPLITS
from defrag.read.records import BadRecord, Rows, absent_fields, refuse_absent
from defrag.read.sources import Reading, Source
from defrag.read.text_files import TextFiles
from defrag.support.arrays import Array, changes, offsets_of, ranges
from defrag.support.errors import DefragError, log
from defrag.support.files import digest_of
from defrag.support.stores import public_name
from retrievers import Fragments
from retrievers.kernels import Arrays, kernel, signed
from retrievers.terms import MARK, SEPARATOR, UNSPACED, character_table

_WINDOW = (
    20  # letters, or about four words. A character of a script without spaces counts as three.
)
_ALONE = 40  # letters; a shorter question counts only with its answer soon after it
_SOON = 120
_MANY = 8  # questions; what so many share is their template, and counts for nothing
_MOST = 0.7  # of a question's windows
_DRIFT = 16  # letters that a match may lack at each end, or shift by
_QUOTED = 400  # characters of a match


class Item(NamedTuple):
    question: str
    answers: list[str]
    #: Its evaluation file's number, and its line there.
    file: int
    line: int


class Match(NamedTuple):
    row: int
    file: int
    line: int
    words: str


class Questions(NamedTuple):
    """All arrays, so that tasks can map them from files."""

    #: A filter of bits; then for each window that counts, ascending: its hash, its item, its place in
    #: that, and its share of the item's weight.
    bits: Array
    hashes: Array
    items: Array
    places: Array
    weights: Array
    #: For each item: its file and line, and its first and last window that counts.
    origins: Array
    ends: Array
    #: The answers that short questions need, as rows of: item, length, hash.
    answers: Array

    @classmethod
    def of(cls, items: Sequence[Item]) -> tuple["Questions", Array]:
        """With a mask of the items that are too short or too common to be looked for."""
        letters, offsets, _ = _letters(Fragments.from_texts(item.question for item in items))
        own = [letters[a:b].tobytes() for a, b in pairwise(offsets)]
        first_with = {text: number for number, text in reversed(list(enumerate(own)))}
        same_as = np.array([first_with[text] for text in own])
        is_short = np.diff(offsets) < _ALONE
        answers = _answers(
            [(same_as[i], a) for i in np.flatnonzero(is_short).tolist() for a in items[i].answers]
        )
        counts = (np.diff(offsets) - _WINDOW + 1).clip(min=0) * (same_as == np.arange(len(items)))
        counts *= ~is_short | np.isin(np.arange(len(items)), answers[:, 0])
        owners, places = np.arange(len(items)).repeat(counts), ranges(0 * counts, counts)
        hashes = _hashes(letters, _WINDOW)[offsets[owners] + places]
        order = np.argsort(hashes, kind="stable")
        hashes, owners, places = hashes[order], owners[order], places[order]
        number = np.cumsum(changes(hashes)) - 1
        sharers = np.bincount(number, changes(hashes, owners))[number]
        # A window that recurs within a question, as in a row of numbers, says as little.
        counting = np.bincount(number)[number] < _MANY
        hashes, owners, places, weights = (
            a[counting] for a in (hashes, owners, places, 1 / sharers)
        )
        ends = np.tile([offsets[-1], -1], (len(items), 1))
        np.minimum.at(ends[:, 0], owners, places)
        np.maximum.at(ends[:, 1], owners, places)
        totals, bits = np.bincount(owners, weights, len(items)), _filter(hashes)
        origins = np.array([(item.file, item.line) for item in items])
        small = (
            owners.astype(np.int32),
            places.astype(np.int32),
            (weights / totals[owners]).astype("f4"),
        )
        return cls(bits, hashes, *small, origins, ends, answers), totals[same_as] == 0

    def matches(self, fragments: Fragments) -> Iterator[Match]:
        """At most one for each of the fragments and each evaluation file."""
        letters, offsets, before = _letters(fragments)
        at, hashes = _candidates(letters, np.asarray(self.bits))
        first, stop = self.hashes.searchsorted(hashes), self.hashes.searchsorted(hashes, "right")
        entries, at = ranges(first, stop - first), at.repeat(stop - first)
        rows, items = offsets.searchsorted(at, "right") - 1, self.items[entries]
        shifts = at - self.places[entries]
        order = np.lexsort((shifts, items, rows))
        opens = changes(rows[order], items[order]) | (np.diff(shifts[order], prepend=0) > _DRIFT)
        starts, done = np.flatnonzero(opens), set[tuple[int, int]]()
        likely = np.add.reduceat(self.weights[entries[order]], starts) >= _MOST
        for start, end in zip(
            starts[likely], np.append(starts, len(order))[1:][likely], strict=True
        ):
            own = order[start:end]
            row, item, found = int(rows[own[0]]), items[own[0]], np.unique(entries[own])
            (file, line), places = self.origins[item].tolist(), self.places[found]
            lacking = abs(self.ends[item] - [places.min(), places.max()]).max()
            span = np.array([at[own].min(), at[own].max() + _WINDOW])
            after = letters[span[1] : min(span[1] + _SOON, offsets[row + 1])]
            if self.weights[found].sum() < _MOST or lacking > _DRIFT or (row, file) in done:
                continue
            if span[1] <= offsets[row + 1] and self._is_answered(item, after):
                done.add((row, file))
                tokens = np.array(
                    [before.searchsorted(span[0], "right") - 1, before.searchsorted(span[1])]
                )
                text = Fragments(fragments.tokens, tokens, fragments.pieces).text(0, 4 * _QUOTED)
                yield Match(row, file, line, " ".join(text.split())[:_QUOTED])

    def _is_answered(self, item: int, after: Array) -> bool:
        needed = self.answers[self.answers[:, 0] == item]
        found = (hashed in _hashes(after, length).view(np.int64) for _, length, hashed in needed)
        return not len(needed) or any(found)


def _answers(given: list[tuple[int, str]]) -> Array:
    letters, offsets, _ = _letters(Fragments.from_texts(text for _, text in given))
    found = [
        (item, length, _hashes(letters[start : start + length], length).view(np.int64)[0])
        for (item, _), start, length in zip(
            given, offsets, np.diff(offsets).clip(max=_ALONE), strict=False
        )
        if length > 1  # one letter is found anywhere
    ]
    return np.array(found, np.int64).reshape(-1, 3)


def _letters(fragments: Fragments) -> Arrays:
    """With how many come before each fragment, and before each token."""
    data, starts = _flat(tuple(fragments.pieces or ()))
    size = int(np.diff(starts)[fragments.tokens].sum())
    letters, before = np.empty(size + 3, np.uint32), np.empty(len(fragments.tokens) + 1, np.int64)
    _fold(fragments.tokens, data, starts, character_table(), letters, before)
    return letters[: before[-1]], before[fragments.offsets], before


@functools.lru_cache(maxsize=4)
def _flat(pieces: Sequence[bytes]) -> Arrays:
    return np.frombuffer(b"".join(pieces), np.uint8).copy(), offsets_of(list(map(len, pieces)))


@kernel
def _fold(
    tokens: Array, data: Array, starts: Array, table: Array, letters: Array, before: Array
) -> None:
    count = code = due = 0
    for i, token in enumerate(tokens):
        before[i] = count
        for place in range(starts[token], starts[token + 1]):
            byte = signed(data[place])
            if byte < 0x80:
                letters[count], due = table[byte, 2], 0
                count += table[byte, 0] != SEPARATOR
            elif byte >= 0xC0:
                due = 1 + (byte >= 0xE0) + (byte >= 0xF0)
                code = byte & (0x3F >> due)
            elif due:
                code, due = code << 6 | byte & 0x3F, due - 1
                kind = SEPARATOR if due or code > 0xFFFF else signed(table[code, 0])
                if kind == MARK and count:
                    letters[count - 1] += table[code, 2]
                elif kind != SEPARATOR:
                    for _ in range(2 * (kind == UNSPACED and code >= 0x800)):
                        letters[count], count = 1, count + 1
                    letters[count], count = table[code, 2], count + 1
    before[-1] = count


@kernel
def _hashes(letters: Array, size: int) -> Array:
    """Of the window of this size that starts at each letter."""
    base, power, state = np.uint64(0x9E3779B97F4A7C15), np.uint64(1), np.uint64(0)
    for _ in range(size):
        power *= base
    found = np.empty(max(len(letters) - size + 1, 0), np.uint64)
    for i in range(len(letters)):
        state = (
            state * base + letters[i] - (power * letters[i - size] if i >= size else np.uint64(0))
        )
        if i >= size - 1:
            found[i - size + 1] = state * base
    return found


def _filter(hashes: Array) -> Array:
    """Each sets two bits of one word, so that few others pass."""
    bits, one = np.zeros(len(hashes) // 2 + 1024, np.uint64), np.uint64(1)
    words = (hashes >> 32) * np.uint64(len(bits)) >> 32
    np.bitwise_or.at(bits, words, one << (hashes >> 26 & 63) | one << (hashes >> 20 & 63))
    return bits


def _candidates(letters: Array, bits: Array) -> Arrays:
    """The places and hashes of the windows that pass the filter. A slice at a time stays in the cache."""
    found = [(np.zeros(0, np.int64), np.zeros(0, np.uint64))]
    for first in range(0, len(letters), step := 1 << 16):
        hashes = _hashes(letters[first : first + step + _WINDOW - 1], _WINDOW)
        found.append((first + (places := np.flatnonzero(_passing(hashes, bits))), hashes[places]))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


@kernel
def _passing(hashes: Array, bits: Array) -> Array:
    passes, high, low = np.empty(len(hashes), np.bool_), np.uint64(32), np.uint64(63)
    for i, hashed in enumerate(hashes):
        word = bits[(hashed >> high) * np.uint64(len(bits)) >> high]
        both = word >> (hashed >> np.uint64(26) & low) & word >> (hashed >> np.uint64(20) & low)
        passes[i] = both & np.uint64(1)
    return passes


# A record's question is in the first of these that it has.
_QUESTIONS = (
    "question question.stem question.text question_stem problem problem_statement query prompt instruction "
    "goal ctx sentence input inputs messages conversations turns text"
)
_REPORTED = 100  # matches of each file
_ANSWERS = (
    "answer answers answers.text answer.value solution target output choices choices.text options"
)


@dataclass(frozen=True)
class Evaluation:
    questions: Questions
    #: With no matches yet.
    files: list[Contamination]
    #: Changes when the items do.
    digest: str

    @classmethod
    def read(cls, names: Sequence[Any], fields: Sequence[str]) -> "Evaluation | None":
        """`fields` hold the question, if the usual ones do not."""
        if not names:
            if fields:
                raise DefragError("--question-field needs --decontaminate")
            return None
        files, items = dict[str, int](), list[Item]()
        unseen = set(fields)
        reading = Reading(Settings.of(2, {"split": ALL_SPLITS}), 0, "uint16", None)
        for name in dict.fromkeys(names):
            count = len(items)
            with tempfile.TemporaryDirectory() as scratch:
                for source in find_sources(name, reading, Path(scratch)):
                    for file, line, question, answers in _items(source, fields, unseen):
                        file = (
                            os.path.abspath(file) if os.path.exists(file) else file
                        )  # as in a recipe
                        items.append(
                            Item(question, answers, files.setdefault(file, len(files)), line)
                        )
            if len(items) == count:
                raise DefragError(f"--decontaminate {public_name(name)}: it has no items")
        refuse_absent(unseen)
        questions, is_unusable = Questions.of(items)
        found = []
        for file, number in files.items():
            own = is_unusable[questions.origins[:, 0] == number]
            if own.all():
                problem = f"no item of {file} is long and distinct enough to be looked for"
                raise DefragError(f"{problem}; does another --question-field hold the questions?")
            if own.any():
                log.warning("%s: %d items are too short or too alike to look for", file, own.sum())
            found.append(
                Contamination(
                    file=file, items=len(own), unusable=int(own.sum()), documents=0, matches=[]
                )
            )
        return cls(questions, found, digest_of(items))

    def with_matches(self, matches: Iterable[tuple[int, Found]]) -> list[Contamination]:
        """Each comes with the number of its file."""
        files = [own | {"matches": []} for own in self.files]
        for file, found in matches:
            files[file]["documents"] += 1
            files[file]["matches"] += [found] if files[file]["documents"] <= _REPORTED else []
        return files


def _items(
    source: Source, fields: Sequence[str], unseen: set[str]
) -> Iterator[tuple[str, int, str, list[str]]]:
    """Each one's file, line, question and answers. A text file has an item on each line.

    Those of the `fields` that it has are taken out of `unseen`.
    """
    for rows in (read() for read in source.blocks()):
        if isinstance(source, TextFiles):
            for row, text in enumerate(rows.field_values("text")):
                lines = enumerate(_first_text(rows, row, [text]).splitlines(), 1)
                yield from ((rows.file_of(row), n, line, []) for n, line in lines if line.strip())
            continue
        unseen.intersection_update(absent_fields(list(unseen), [rows]))
        columns = {name: rows.field_values(name) for name in (*fields, *_QUESTIONS.split())}
        # An instruction that several items share is their task, and the input their question.
        tasks = Counter(map(str, columns["instruction"]))
        pairs = zip(columns["instruction"], columns["input"], strict=True)
        columns["instruction"] = [
            own if own and tasks[str(task)] > 1 and task else task for task, own in pairs
        ]
        questions = zip(*columns.values(), strict=True)
        answers = zip(*map(rows.field_values, _ANSWERS.split()), strict=True)
        before = rows.lines_before()
        for row, (asked, answered) in enumerate(zip(questions, answers, strict=True)):
            file = rows.file_of(row)
            own = [text for value in answered for text in _texts(value)]
            yield file, before + rows.lines[row], _first_text(rows, row, asked), own


def _first_text(rows: Rows, row: int, found: Sequence[Any]) -> str:
    for value in found:
        if isinstance(value, list) and value and isinstance(value[0], Mapping):  # a conversation
            asking = (turn for turn in value if turn.get("role", turn.get("from")) != "system")
            value = [turn.get("content", turn.get("value")) for turn in asking]
        if texts := _texts(value):
            return texts[0]
    if isinstance(record := rows.record_at(row), BadRecord):
        raise DefragError(f"{rows.place(row)}: {record.cause}")
    names = ", ".join(rows.take([row]).field_names())
    raise DefragError(f"{rows.place(row)}: which of {names} is the question? Pass --question-field")


def _texts(value: Any) -> list[str]:
    own = value if isinstance(value, list) else [value]
    return [str(one) for one in own if type(one) in (str, int, float) and str(one).strip()]
