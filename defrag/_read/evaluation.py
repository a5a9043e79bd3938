"""The items of evaluation sets, from files in any input format."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._documents.contamination import Contamination, Found, Item, Questions
from .._options.settings import Settings
from .._support.errors import DefragError, log
from .._support.files import digest_of
from .._support.stores import public_name
from .formats.texts import TextFiles
from .inputs import find_sources
from .layouts import ALL_SPLITS
from .rows import BadRecord, Rows, absent_fields, refuse_absent
from .source import Reading, Source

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
