"""CSV and TSV with a header. The delimiter is whichever the header uses."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..._core.errors import DefragError
from ..reading import InputFormat
from ..rows import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, LazyRows, in_blocks
from ..streams import FileSource

_DELIMITERS = ",\t;|"


@dataclass(frozen=True)
class Delimited(FileSource):
    def blocks(self) -> Iterator[LazyRows]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        with self.file.open() as (stream, raw):
            yield from in_blocks(self._records(self._lines(stream)), self.name, raw.tell)

    def _lines(self, stream: Any) -> Iterator[str]:
        number = 0
        while data := stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise DefragError(f"{self.name}, line {number + 1}: {TOO_LARGE}")
            for line in data.splitlines(keepends=True):  # old spreadsheets end lines with \r alone
                number += 1
                try:
                    yield line.decode("utf-8-sig" if number == 1 else "utf-8")
                except UnicodeDecodeError as error:
                    problem = "not valid UTF-8; save it as UTF-8"
                    raise DefragError(f"{self.name}, line {number}: {problem}") from error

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
        reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True)
        line = before + 1
        try:
            header = [name.strip() for name in next(reader)]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise csv.Error(f"two columns are named {twice[0]!r}")
            line = before + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield _record(header, cells, delimiter), line, sum(map(len, cells))
                line = before + reader.line_num + 1
        except csv.Error as error:
            raise DefragError(f"{self.name}, line {line}: not valid CSV ({error})") from error


def _record(header: list[str], cells: list[str], delimiter: str) -> Any:
    if len(cells) < len(header) - (header[-1] == "") or any(cells[len(header) :]):
        cause = f"{len(cells)} cells under a header of {len(header)}"
        return BadRecord(cause, delimiter.join(cells))
    return dict(zip(header, cells, strict=False))


CSV = InputFormat("csv", (".csv", ".tsv"), lambda file, _: Delimited(file))
