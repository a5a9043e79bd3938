"""--where: a condition in SQL on a record's fields, which DuckDB judges with no access to anything.

Each mention of a field gets a column of its own, in the type that it is compared with. So a CSV file,
whose values are all text, gives what JSON does.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.read.records import Rows
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, first_line
from retrievers import values

_CLOSED = (
    "enable_external_access autoinstall_known_extensions autoload_known_extensions "
    "allow_community_extensions python_enable_replacements"
)
# What these give depends on the other records of a block, or on the moment.
_REFUSED = ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE")
_UNSTEADY = (
    "SELECT function_name FROM duckdb_functions() GROUP BY 1 HAVING "
    "bool_and(stability <> 'CONSISTENT') OR bool_and(function_type = 'aggregate')"
)
_Node = dict[str, Any]


def _number(value: Any) -> object:
    is_whole = isinstance(value, int) or str(value).strip().lstrip("-").isdecimal()
    return int(value) if is_whole and abs(int(value)) < 1 << 63 else float(value)


def _truth(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(values.key(value)).lower()]


def _text(value: Any) -> object:
    """A time stays one, so that the text it is compared with is read as a time."""
    if isinstance(value, date | time):
        return value
    return values.as_id(value) if isinstance(value, str) else values.key(value)


def _time(value: Any) -> object:
    found = value if isinstance(value, date) else datetime.fromisoformat(value.strip())
    is_zoned = isinstance(found, datetime) and found.tzinfo
    return found.astimezone(UTC).replace(tzinfo=None) if is_zoned else found  # type: ignore[attr-defined]


_AS: dict[str, Callable[[Any], object]] = {
    "a number": _number, "true or false": _truth, "text": _text, "a time": _time,
}  # fmt: skip
_NUMERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


class Where:
    def __init__(self, text: str) -> None:
        import duckdb

        limits = {"threads": 1, "memory_limit": "512MB", "temp_directory": ""}
        self._database = duckdb.connect(config=dict.fromkeys(_CLOSED.split(), False) | limits)  # type: ignore[arg-type]
        self._database.execute("SET GLOBAL TimeZone='UTC'; SET lock_configuration=true")
        #: Each column's field, and what its values are read as, if the condition says.
        self._columns: list[tuple[str, str | None]] = []
        with self._explained():
            duckdb.SQLExpression(text)  # which refuses all but one expression
            self._tree = json.loads(self._one("SELECT json_serialize_sql(?)", f"SELECT ({text}\n)"))
            if self._tree["error"]:
                raise DefragError(f"--where: {self._tree['error_message']}")
            (condition,) = self._tree["statements"][0]["node"]["select_list"]
            self._rename(condition, "true or false")
            self._query = f"{self._sql(condition)} FROM records"
        self.fields = list(dict.fromkeys(name for name, _ in self._columns))
        if not self.fields:
            raise DefragError("--where names no field")

    def judged(self, rows: Rows) -> tuple[Array, Array, list[str]]:
        """For which records it is true, for which unknown, and the fields that some have."""
        import duckdb

        found = {name: _values(rows, name) for name in self.fields}

        def answered(with_numerals: bool) -> Any:
            own = (_column(rows, n, found[n], kind, with_numerals) for n, kind in self._columns)
            table = pa.table({f"c{number}": column for number, column in enumerate(own)})
            with self._database.cursor() as cursor:
                return pa.table(cursor.register("records", table).sql(self._query).arrow()).column(
                    0
                )

        with self._explained(rows):
            try:
                answers = answered(with_numerals=True)
            except duckdb.BinderException:  # as for the length of a postcode
                answers = answered(with_numerals=False)
        if len(answers) != len(rows.lines) or not (
            answers.type == pa.bool_() or not answers.drop_null()
        ):
            raise DefragError("--where must be true or false for each record, as score >= 3 is")
        given = [name for name in found if any(value is not None for value in found[name])]
        return np.array(answers.to_pylist(), bool), np.array(answers.is_null(), bool), given

    def _rename(self, node: _Node, kind: str | None) -> None:
        if node["class"] == "COLUMN_REF":
            self._columns.append((".".join(node["column_names"]), kind))
            node["column_names"] = [f"c{len(self._columns) - 1}"]
            return
        name = node.get("function_name", "")
        if node["class"] in _REFUSED or (name.isidentifier() and self._is_unsteady(name)):
            problem = f"cannot use {name or node['class'].lower()}"
            hint = "; for a list, write 'a' IN tags" if node["class"] == "SUBQUERY" else ""
            raise DefragError(f"--where {problem}: it must follow from each record alone{hint}")
        inner, kind = list(_children(node)), None
        if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
            kind = "true or false"
        elif node["type"].startswith("COMPARE") or node.get("is_operator"):
            kind = next((self._kind(child) for child in inner if _is_constant(child)), None)
        for child in inner:
            self._rename(child, kind)

    def _is_unsteady(self, function: str) -> bool:
        return bool(self._one(f"SELECT lower(?) IN ({_UNSTEADY})", function))

    def _kind(self, constant: _Node) -> str | None:
        value = self._one(self._sql(constant))
        if isinstance(value, bool | str):
            return "text" if isinstance(value, str) else "true or false"
        if isinstance(value, date):
            return "a time"
        return "a number" if hasattr(value, "as_integer_ratio") else None

    def _sql(self, node: _Node) -> str:
        (statement,) = self._tree["statements"]
        tree = self._tree | {
            "statements": [statement | {"node": statement["node"] | {"select_list": [node]}}]
        }
        return str(self._one("SELECT json_deserialize_sql(?)", json.dumps(tree)))

    def _one(self, query: str, *parameters: str) -> Any:
        return self._database.execute(query, parameters).fetchall()[0][0]

    @contextmanager
    def _explained(self, rows: Rows | None = None) -> Iterator[None]:
        import duckdb

        try:
            yield
        except duckdb.Error as error:
            place = f", at {rows.place(0)} or later" if rows else ""
            raise DefragError(f"--where{place}: {first_line(error)}") from error


def _children(value: Any) -> Iterator[_Node]:
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict) and "class" in inner:
            yield inner
        elif isinstance(inner, dict | list):
            yield from _children(inner)


def _is_constant(node: _Node) -> bool:
    is_plain = node["class"] not in ("COLUMN_REF", *_REFUSED)
    return is_plain and all(map(_is_constant, _children(node)))


def _values(rows: Rows, name: str) -> list[Any]:
    """A single-precision 0.7 is that, and not the 0.699999988 that it widens to."""
    column, found = rows.arrow_column(name), rows.field_values(name)
    if column is None or column.type != pa.float32():
        return found
    return [value and float(str(np.float32(value))) for value in found]


def _column(rows: Rows, name: str, found: list[Any], kind: str | None, with_numerals: bool) -> Any:
    """`with_numerals`, text that is all numbers is read so, where the condition does not say."""
    if kind is None and (own := rows.arrow_column(name)) is not None and pa.types.is_map(own.type):
        return own
    given = (value for value in found if value is not None and value != "")
    if (
        kind is None
        and with_numerals
        and all(isinstance(v, str) and _NUMERAL.fullmatch(v) for v in given)
    ):
        kind = "a number"
    cells = []
    for row, value in enumerate(found):
        is_blank = isinstance(value, str) and not value.strip() and kind != "text"
        try:
            cell = None if value is None or is_blank else _AS[kind](value) if kind else value
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            problem = f"--where needs {kind} in the field {name!r}, not {value!r:.60}"
            raise DefragError(f"{rows.place(row)}: {problem}") from error
        cells.append(None if cell != cell else cell)  # in SQL, NaN is above all numbers
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError):  # several types, which a cast can read
        return pa.array([None if cell is None else str(_text(cell)) for cell in cells], pa.string())
