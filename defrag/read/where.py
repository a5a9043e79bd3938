"""Evaluates --where, an SQL condition on a record's fields, for each block before it is tokenized.

A record's verdict is what DuckDB answers for a table that holds that record alone. Since a CSV file
has only text, a field's text is first cast where the condition needs a number, a date or a boolean.
`where_condition.py` inspects and runs the condition, and `where_columns.py` builds the tables. They
are imported on first use, so that a run without --where loads neither them nor DuckDB.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.read.records import RecordBlock
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, first_line

if TYPE_CHECKING:
    from defrag.read.where_columns import Column, Path


class WhereResult(NamedTuple):
    """The value of the condition for each record of a block."""

    is_true: Array
    #: True where the condition is NULL, as it is when a record lacks a field.
    is_unknown: Array
    #: For each of the condition's fields, which records have a value in it.
    has_value: dict[str, Array]


class WhereFilter:
    """A parsed and checked --where condition. Several threads may evaluate it at once."""

    def __init__(self, text: str) -> None:
        from defrag.read.where_columns import ITEM, format_path
        from defrag.read.where_condition import TOO_DEEP, Condition

        self.text = text
        try:
            text.encode()
            self._condition = Condition(text)
        except UnicodeEncodeError as error:
            raise DefragError(
                f"--where has a byte that is not UTF-8 after {text[: error.start][-40:]!r}. "
                "Set the terminal's encoding to UTF-8, or put the condition into a recipe."
            ) from error
        except RecursionError as error:
            raise DefragError(TOO_DEEP) from error
        if not self._condition.columns:
            raise DefragError(
                "--where names no field of the records. Write a condition such as score >= 3."
            )

        null_tested_paths = self._condition.null_tested_paths
        self._paths = {name: path for path, name in self._condition.field_names.items()}
        for path in self._condition.member_paths:
            if path not in null_tested_paths:  # A map may well lack the key in coalesce(m['k'], 0).
                self._paths.setdefault(format_path(path), path)
        #: The distinct names of the fields that the condition mentions. A member of a list's items
        #: has a name such as "spans[].score".
        self.fields = list(self._paths)
        #: The fields for whose absence the condition provides, as in `score IS NULL`. A list's
        #: items count too, since a list may be empty.
        self.null_tested_fields = {
            name for name, path in self._paths.items() if path in null_tested_paths or ITEM in path
        }

    def evaluate(self, block: RecordBlock) -> WhereResult:
        """Evaluate the condition for every record of a block."""
        from defrag.read.where_columns import group_by_type, read_column

        columns = [read_column(block, name, usage) for name, usage in self._condition.columns]
        is_true = np.zeros(len(block.lines), bool)
        is_unknown = np.zeros(len(block.lines), bool)
        try:
            for rows, group in group_by_type(columns):
                is_true[rows], is_unknown[rows] = self._evaluate_group(block, rows, group)
        except RecursionError as error:
            raise DefragError(
                f"{block.describe_location(0)} or later: --where or a value that it reads is "
                "nested too deeply. Shorten the condition, or name a field within the value."
            ) from error
        has_value = {
            name: _find_values(columns, path, is_unknown) for name, path in self._paths.items()
        }
        return WhereResult(is_true, is_unknown, has_value)

    def _evaluate_group(
        self, block: RecordBlock, rows: list[int], columns: list["Column"]
    ) -> tuple[Array, Array]:
        """Evaluate records of one type. If that fails, find the record at fault by bisection."""
        import duckdb

        try:
            return self._condition.evaluate(columns)
        except (DefragError, duckdb.Error, pa.ArrowException, OverflowError, UnicodeError) as error:
            if len(rows) == 1:
                problem = _explain_failure(error, columns)
                raise DefragError(f"{block.describe_location(rows[0])}: {problem}") from error
        # Both halves may succeed, as they do if DuckDB has run out of memory.
        halves = []
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            half_columns = [column._replace(values=column.values[half]) for column in columns]
            halves.append(self._evaluate_group(block, rows[half], half_columns))
        is_true, is_unknown = np.concatenate(halves, axis=1)
        return is_true, is_unknown


def _explain_failure(error: Exception, columns: list["Column"]) -> str:
    """Describe why the condition has no value for the single record that `columns` hold."""
    if isinstance(error, DefragError):
        return str(error)
    values = {".".join(column.usage.path): column.values[0] for column in columns}
    shown = ", ".join(f"{name} is {value!r:.60}" for name, value in values.items())
    advice = "If a field has another type than the condition needs, cast it, as in id::VARCHAR."
    for name, value in values.items():
        if isinstance(value, list):
            advice += f" To look for an item in a list, write 'a' IN {name}."
            break
    cause = first_line(error).rstrip(".")
    return f"--where fails on this record, in which {shown} ({cause}). {advice}"


def _find_values(columns: list["Column"], path: "Path", is_unknown: Array) -> Array:
    """Return which records have a value at a path."""
    from defrag.read.where_columns import find_parts

    column = next(one for one in columns if path[: len(one.usage.path)] == one.usage.path)
    steps = path[len(column.usage.path) :]
    unknown = is_unknown.tolist()
    if not steps:
        return np.fromiter(map(_is_value, column.values, unknown), bool)
    parts_by_record = [find_parts(value, steps) for value in column.values]
    if not any(parts_by_record):  # Lists that are all empty cannot show that a name is misspelt.
        return np.array([value is not None for value in column.values], bool)
    return np.array([any(part is not None for part in parts) for parts in parts_by_record], bool)


def _is_value(value: Any, is_unknown: bool) -> bool:
    """Return whether a field has a value. A blank or NaN is one only if it led to a verdict."""
    if value is None or not is_unknown:
        return value is not None
    if isinstance(value, str):
        return bool(value.strip())
    return not (isinstance(value, float) and value != value)
