"""CSV and TSV with a header. The delimiter is whichever the header uses."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..rows import MAX_RECORD_BYTES, NAME_IT, TOO_LARGE, BadRecord, LazyRows, in_blocks
from ..source import FileSource, InputFormat

_DELIMITERS = ",\t;|"
_PLAIN_TABS = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
_TITLE = " (the first row is taken for the header: remove any title above it)"
_QUOTES = "pass --format tsv if its quotes are plain text, or --format csv if they enclose cells"


@dataclass
class Delimited(FileSource):
    #: The format that the user named, if any: cells may be quoted in "csv", and never are in "tsv".
    chosen: str | None

    def blocks(self) -> Iterator[LazyRows]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        with self.file.open() as (stream, raw):
            yield from in_blocks(self._records(self._lines(stream)), self.name, raw.tell, _TITLE)

    def _lines(self, stream: Any) -> Iterator[str]:
        number = 0
        while data := stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise self.file.fault(TOO_LARGE, number + 1)
            for line in data.splitlines(keepends=True):  # old spreadsheets end lines with \r alone
                number += 1
                try:
                    yield line.decode("utf-8-sig" if number == 1 else "utf-8")
                except UnicodeDecodeError as error:
                    raise self.file.fault(f"not valid UTF-8{NAME_IT}", number) from error

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[Any, int, int]]:
        before, delimiter, first = 0, "", ""
        for first in lines:
            if hint := re.fullmatch(r'"?sep=(.)"?\s*', first):  # Excel's
                delimiter = hint[1]
            elif first.strip(_DELIMITERS + " \r\n"):
                break
            before += 1
        else:
            return
        candidates = "\t" + _DELIMITERS if ".tsv" in self.name.lower() else _DELIMITERS
        delimiter = delimiter or max(candidates, key=re.sub(r'".*?"', "", first).count)
        dialect: Any = _PLAIN_TABS if self.chosen == "tsv" else {"delimiter": delimiter}
        reader = csv.reader(itertools.chain([first], lines), strict=True, **dialect)
        in_doubt = delimiter == "\t" and not self.chosen
        line = before + 1
        try:
            header = [name.strip() for name in next(reader)]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise csv.Error(f"two columns are named {twice[0]!r}")
            line = before + reader.line_num + 1
            for cells in reader:
                if in_doubt and any(_holds_rows(cell, len(header)) for cell in cells):
                    raise csv.Error("a quoted cell seems to hold further rows")
                if any(cell.strip() for cell in cells):
                    yield _record(header, cells, delimiter), line, sum(map(len, cells))
                line = before + reader.line_num + 1
        except csv.Error as error:
            advice = f"; {_QUOTES}" if in_doubt else ""
            raise self.file.fault(f"not valid CSV ({error}){advice}", line) from error


def _holds_rows(cell: str, columns: int) -> bool:
    """Rows that an opening quote has merged still have their tabs, and not only as indentation."""
    return "\n" in cell and len(re.findall(r"\S\t", cell)) >= columns // 2


def _record(header: list[str], cells: list[str], delimiter: str) -> Any:
    fewest = len(header) if header[-1] else len(header) - 1  # a header may end in a delimiter
    if len(cells) < fewest or any(cells[len(header) :]):
        cause = f"{len(cells)} cells under a header of {len(header)}"
        return BadRecord(cause, delimiter.join(cells))
    return dict(zip(header, cells, strict=False))


CSV = InputFormat("csv", (".csv", ".tsv"), lambda f, how: Delimited(f, how.options["format"]))
TSV = InputFormat("tsv", (), lambda file, _: Delimited(file, "tsv"))
