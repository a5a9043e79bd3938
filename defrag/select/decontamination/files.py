"""Read the items of evaluation files, which may be in any input format.

This module decides which field of a file holds its questions, and it reads the two layouts that have
no field names: text files with an item on each line, and CSV files without a header.
"""

import fnmatch
import itertools
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from defrag.read.files import InputFile
from defrag.read.inputs import INPUT_FORMATS, find_sources
from defrag.read.json_files import JsonValues
from defrag.read.records import BadRecord, RecordBlock
from defrag.read.sources import ReadContext, Source
from defrag.read.splits import ALL_SPLITS
from defrag.read.table_files import CsvFile
from defrag.read.text_files import TextFiles
from defrag.select.decontamination.items import (
    LAST_RESORT_FIELD,
    QUESTION_FIELDS,
    Item,
    Leaf,
    choose_field,
    find_items,
    is_answer_or_choice,
    is_phrase,
    list_leaves,
)
from defrag.settings import Settings
from defrag.support.errors import DefragError, log

_SUFFIXES_OF_RECORDS = [
    suffix
    for name in ("jsonl", "json", "csv", "parquet", "arrow")
    for suffix in INPUT_FORMATS[name].suffixes
]
_FILE_OF_RECORDS = re.compile("|".join(rf"\{suffix}(\.\w+)?$" for suffix in _SUFFIXES_OF_RECORDS))
#: A file's fields are judged by so many of its first records.
_SAMPLED_RECORDS = 100
#: A cell of a header is blank, or a name of up to four words.
_COLUMN_NAME = re.compile(r"\s*([^\W\d][\w.:()/-]*( [\w.:()/-]+){0,3})?\s*")
_LONGEST_COLUMN_NAME = 40
#: A header may lie below a title of fewer rows than this.
_TITLE_ROWS = 6
#: The last column of a multiple-choice set has the right choice's letter or number.
_CHOICE_LABEL = re.compile(r"\s*([A-Ja-j]|\d)\s*")


class PlacedItem(NamedTuple):
    """An item, and where it was read."""

    item: Item
    file: str
    #: The item's line or row. If one record holds several items, this is their position in the file.
    line: int


class _Record(NamedTuple):
    leaves: list[Leaf]
    file: str
    line: int


def open_sources(path: Any, scratch: Path) -> list[Source]:
    """Return the sources of a file, folder, glob or URL, from all of its splits.

    A published folder may hold a licence, scripts or lists of labels beside its files of records.
    Unless they outnumber those threefold, they are skipped with a warning.
    """
    options: dict[str, Any] = {"split": ALL_SPLITS}
    names = [name for _, _, names in os.walk(path) for name in names]
    others = [name for name in names if not _FILE_OF_RECORDS.search(name)]
    if 0 < len(others) <= 3 * (len(names) - len(others)):
        options["include"] = [f"*{suffix}*" for suffix in _SUFFIXES_OF_RECORDS]
        log.warning(
            "%s: Files that hold no records, such as %s, are not read. This folder has %d of them. "
            "If one of them has an evaluation item on each line, pass it to --decontaminate "
            "too.",
            *(path, max(others), len(others)),
        )
    # Only text is read, so the chunk size, the EOS and the type of tokens are placeholders.
    reading = ReadContext(Settings.from_options(2, options), 0, "uint16", None)
    scratch.mkdir()
    return find_sources(path, reading, scratch)


@contextmanager
def explain_reading_errors() -> Iterator[None]:
    """Correct an error's advice to pass a flag for reading, since those apply only to the corpus."""
    try:
        yield
    except DefragError as error:
        if not re.search("--(encoding|format|include|exclude|separator)", str(error)):
            raise
        raise DefragError(
            f"--decontaminate: {error} However, the flags for reading inputs do not apply to "
            "evaluation files. Name only the files that hold items, saved as UTF-8 with the "
            "suffix of their format."
        ) from error


class Hints:
    """The values of --question-field, each `FIELD` or `FILE=FIELD`, and the files that they are for.

    A hint without a file is for the files that have its field and none of the usual ones. Only if
    there is no such file does it replace the usual field, in every file that has it.
    """

    def __init__(self, values: Sequence[str], sources: Sequence[Source]) -> None:
        self._values = values
        self._needed_by_some_file: set[str] = set()
        unused = set(values)
        for source in sources if values else ():
            for record in itertools.islice(_read_records(source), _SAMPLED_RECORDS):
                present = {
                    value
                    for value in values
                    if choose_field(record.leaves, _list_fields_for(record.file, [value]))
                }
                unused -= present
                if not choose_field(record.leaves, QUESTION_FIELDS):
                    self._needed_by_some_file |= present
        for value in unused:
            raise DefragError(
                f"--question-field {value}: None of the evaluation files that this applies to has "
                f"the field {value.rpartition('=')[2]!r} in its first {_SAMPLED_RECORDS} records. "
                "Check its spelling."
            )

    def fields_for(self, file: str) -> list[str]:
        """Return the hinted fields that may apply to a file."""
        return _list_fields_for(file, self._values)

    def rank_fields(self, file: str) -> list[str]:
        """Return all fields that may hold a file's questions, with the preferred ones first."""
        for_one_file = [value for value in self._values if "=" in value]
        for_any_file = [value for value in self._values if "=" not in value]
        replacing = [name for name in for_any_file if name not in self._needed_by_some_file]
        preferred = [*_list_fields_for(file, for_one_file), *replacing]
        return [*preferred, *QUESTION_FIELDS, *for_any_file, LAST_RESORT_FIELD]


def _list_fields_for(file: str, hints: Sequence[str]) -> list[str]:
    """Return the fields of those hints that name no file, or a part of this one's path."""
    fields = []
    path = f"/{file}/".replace("\\", "/")
    for hint in hints:
        pattern, _, name = hint.rpartition("=")
        pattern = pattern.replace("\\", "/").removeprefix("./").strip("/")
        if not pattern or fnmatch.fnmatchcase(path, f"*/{pattern}/*"):
            fields.append(name)
    return fields


def read_items(source: Source, hints: Hints, is_only_file: bool) -> Iterator[PlacedItem]:
    """Yield a source's items. A record without a question gives an item that has none."""
    for file, records in itertools.groupby(_read_records(source), lambda record: record.file):
        sample = list(itertools.islice(records, _SAMPLED_RECORDS))
        categories = _list_categories(sample)
        candidates = [name for name in hints.rank_fields(file) if name.lower() not in categories]
        if not any(choose_field(record.leaves, candidates) for record in sample):
            candidates += _find_only_text_field(sample, is_only_file)
        count = 0
        for record in itertools.chain(sample, records):
            question_field = choose_field(record.leaves, candidates)
            items = find_items(record.leaves, question_field) if question_field else [Item("")]
            for item in items:
                count += 1
                yield PlacedItem(item, file, record.line if len(items) == 1 else count)


def _list_categories(records: Sequence[_Record]) -> set[str]:
    """Return the fields that only repeat a few words, as COPA's `question` does "cause" and "effect"."""
    texts_by_field = defaultdict(list)
    for record in records:
        for leaf in record.leaves:
            texts_by_field[leaf.name].append(leaf.text)
    return {
        name
        for name, texts in texts_by_field.items()
        if 2 * len(set(texts)) < len(texts)
        and all(re.fullmatch("[A-Za-z]+", text) for text in texts)
    }


def _find_only_text_field(records: Sequence[_Record], is_only_file: bool) -> list[str]:
    """Return the field that has text and is no answer or choice, if there is exactly one.

    Several are an error, unless the file is a single object among other files, such as a description.
    """
    leaves = [leaf for record in records for leaf in record.leaves]
    with_text = dict.fromkeys(leaf.name for leaf in leaves if is_phrase(leaf.text))
    possible = [name for name in with_text if not is_answer_or_choice(name)]
    if len(possible) <= 1:
        return possible
    if len(records) == 1 and not is_only_file:
        return []
    file = records[0].file
    raise DefragError(
        f"{file}: It is unclear which field holds the questions. The candidates are "
        f"{', '.join(possible[:12])}. Pass --question-field {file}=FIELD, or leave the file out if "
        "it is not an evaluation set."
    )


def _read_records(source: Source) -> Iterator[_Record]:
    if isinstance(source, TextFiles):
        for file in source.files:
            yield from _read_text_file(file)
    elif isinstance(source, CsvFile) and not _has_header(source):
        yield from _read_rows_without_header(source)
    else:
        for read_block in source.blocks():
            yield from _read_block(read_block())


def _read_block(block: RecordBlock) -> Iterator[_Record]:
    lines_before = block.lines_before()
    for row, line in enumerate(block.lines):
        record = _get_readable_record(block, row)
        if isinstance(record, str):
            record = {LAST_RESORT_FIELD: record}
        yield _Record(list_leaves(record), block.file_of(row), lines_before + line)


def _read_text_file(file: InputFile) -> Iterator[_Record]:
    """Yield a record for each line that is not blank, unless the file holds JSON, as RACE's do."""
    (read_block,) = TextFiles(file.name, [file], prefix="", chosen=True, base="").blocks()
    text = _get_readable_record(read_block(), 0)["text"]
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        yield from _read_records(JsonValues(file))
        return
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            yield _Record([Leaf(("question",), "question", line)], file.name, number)


def _get_readable_record(block: RecordBlock, row: int) -> Any:
    """Return a record, or raise an error if it is damaged, since it may be an item to look for."""
    record = block.record_at(row)
    if isinstance(record, BadRecord):
        raise DefragError(f"{block.describe_location(row)}: {record.cause}")
    return record


# CSV files without a header


def _has_header(source: CsvFile) -> bool:
    """Return whether the first row has a usual question field, or nothing but short names."""
    rows = list(itertools.islice(source.read_rows(source.find_even_delimiter()), _TITLE_ROWS))
    if not rows or _names_question_field(rows[0][0]):
        return True
    first_cells = rows[0][0]
    for cells, line in rows[1:]:
        is_much_fuller = 2 * sum(map(bool, first_cells)) < sum(map(bool, cells))
        is_header = _names_question_field(cells) and all(map(_COLUMN_NAME.fullmatch, cells))
        if is_header or len(cells) != len(first_cells) or is_much_fuller:
            problem = "This row does not fit the first one. Remove any title above the table."
            raise source.file.make_error(problem, line)
    are_short = all(len(cell.encode()) <= _LONGEST_COLUMN_NAME for cell in first_cells)
    ends_in_label = len(first_cells) > 2 and _CHOICE_LABEL.fullmatch(first_cells[-1])
    return are_short and not ends_in_label and all(map(_COLUMN_NAME.fullmatch, first_cells))


def _names_question_field(cells: Sequence[str]) -> bool:
    """Return whether a row is a header with a usual question field, and not an item that has the word."""
    names = [cell.strip().lower() for cell in cells]
    has_field = not set(names).isdisjoint([*QUESTION_FIELDS, LAST_RESORT_FIELD])
    return has_field and all(
        len(name) <= 2 * _LONGEST_COLUMN_NAME and "?" not in name for name in names
    )


def _read_rows_without_header(source: CsvFile) -> Iterator[_Record]:
    """Yield each row as a question, followed by choices if the last column labels one of them."""
    rows = source.read_rows(source.find_even_delimiter())
    sample = list(itertools.islice(rows, _SAMPLED_RECORDS))
    columns = list(zip(*(cells for cells, _ in sample), strict=False))
    while len(columns) > 1 and not any(columns[-1]):  # A spreadsheet may add empty ones.
        columns.pop()
    question_column = _find_question_column(columns)
    is_multiple_choice = len(columns) > question_column + 3 and all(
        map(_CHOICE_LABEL.fullmatch, columns[-1])
    )
    for cells, line in itertools.chain(sample, rows):
        record = {
            "passage": [cell for cell in cells[:question_column] if is_phrase(cell)],
            "question": cells[question_column : question_column + 1],
        }
        if is_multiple_choice:
            record["choices"] = cells[question_column + 1 : len(columns) - 1]
        else:
            record["answers"] = cells[question_column + 1 :]
        yield _Record(list_leaves(record), source.name, line)


def _find_question_column(columns: Sequence[Sequence[str]]) -> int:
    """Return the first column in which most cells end in a question mark, or else are phrases."""
    for is_likely in (lambda cell: cell.rstrip().endswith(("?", "？")), is_phrase):
        for number, cells in enumerate(columns):
            if statistics.mean(map(is_likely, cells)) > 0.5 and len(set(cells)) > len(cells) // 2:
                return number
    return 0
