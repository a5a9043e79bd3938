"""Evaluates --where, an SQL condition on a record's fields, for each block before it is tokenized.

DuckDB evaluates the condition, with no access to files, the network or extensions. Each mention of a
field becomes a column of its own, converted to the type that the field is compared with there. So a
CSV file, whose values are all text, gives the same result as JSON does.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from defrag.read.records import RecordBlock
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, first_line
from retrievers import values

_DUCKDB_CONFIG: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
    "memory_limit": "512MB",
    "temp_directory": "",
}
# The result of these kinds of expression, and of the functions that the query lists, depends on the
# other records of a block or on the moment.
_REFUSED_CLASSES = ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE")
_REFUSED_FUNCTIONS_QUERY = (
    "SELECT function_name FROM duckdb_functions() GROUP BY 1 HAVING "
    "bool_and(stability <> 'CONSISTENT') OR bool_and(function_type = 'aggregate')"
)
# These kinds of expression have a value even if an operand is NULL.
_NULL_TESTS = (
    "OPERATOR_IS_NULL",
    "OPERATOR_IS_NOT_NULL",
    "OPERATOR_COALESCE",
    "COMPARE_DISTINCT_FROM",
    "COMPARE_NOT_DISTINCT_FROM",
)

# The types that a field can be converted to, as error messages name them.
_NUMBER = "a number"
_BOOLEAN = "true or false"
_TEXT = "text"
_TIME = "a time"
# A number as JSON writes it. A text with a leading zero, such as a postcode, is none.
_NUMERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")

# An expression in the syntax tree that DuckDB's json_serialize_sql returns.
_Node = dict[str, Any]


class _FieldMention(NamedTuple):
    """One occurrence of a field in the condition."""

    name: str
    #: The type that its values are converted to, or None if the condition does not imply one.
    value_type: str | None


class WhereResult(NamedTuple):
    """The value of the condition for each record of a block."""

    is_true: Array
    #: True where the condition is NULL, as it is when a record lacks a field.
    is_unknown: Array
    #: For each of the condition's fields, which records have a value in it.
    has_value: dict[str, Array]

    @property
    def fields_with_values(self) -> list[str]:
        """The condition's fields in which at least one record of the block has a value."""
        return [name for name, mask in self.has_value.items() if mask.any()]


class WhereFilter:
    """A parsed and checked --where condition. Several threads may evaluate it at once."""

    def __init__(self, text: str) -> None:
        import duckdb

        self._database = duckdb.connect(config=dict(_DUCKDB_CONFIG))
        self._database.execute("SET GLOBAL TimeZone='UTC'; SET lock_configuration=true")
        #: The query calls the n-th of these mentions "c{n}".
        self._mentions: list[_FieldMention] = []
        self.text = text
        #: The fields for whose absence the condition provides, as in `score IS NULL`.
        self.null_tested_fields: set[str] = set()
        with _translate_duckdb_errors():
            duckdb.SQLExpression(text)  # this refuses anything but a single expression
            # The line break ends any SQL comment at the end of the text.
            tree_json = self._fetch_value("SELECT json_serialize_sql(?)", f"SELECT ({text}\n)")
            self._tree = json.loads(tree_json)
            if self._tree["error"]:
                raise DefragError(f"--where: {self._tree['error_message']}")
            (condition,) = self._tree["statements"][0]["node"]["select_list"]
            self._replace_fields_with_columns(condition, _BOOLEAN)
            self._query = f"{self._to_select_statement(condition)} FROM records"
        #: The distinct names of the fields that the condition mentions.
        self.fields = list(dict.fromkeys(mention.name for mention in self._mentions))
        if not self.fields:
            raise DefragError("--where names no field")

    def evaluate(self, block: RecordBlock) -> WhereResult:
        """Evaluate the condition for every record of a block."""
        import duckdb

        values_by_field = {name: _read_field_values(block, name) for name in self.fields}
        with _translate_duckdb_errors(block):
            try:
                answers = self._run_query(block, values_by_field, infers_numbers=True)
            except duckdb.BinderException:  # the digits were meant as text, as in length(postcode)
                answers = self._run_query(block, values_by_field, infers_numbers=False)

        is_boolean = answers.type == pa.bool_() or len(answers.drop_null()) == 0
        if not is_boolean or len(answers) != len(block.lines):
            raise DefragError("--where must be true or false for each record, as score >= 3 is")
        is_unknown = np.array(answers.is_null(), bool)
        has_value = {}
        for name, field_values in values_by_field.items():
            has_value[name] = np.array([value is not None for value in field_values], bool)
            # A blank is a value only where the condition could use it, as in comparing texts.
            for row in np.flatnonzero(has_value[name] & is_unknown).tolist():
                has_value[name][row] = _convert_value(field_values[row], None) is not None
        return WhereResult(np.array(answers.to_pylist(), bool), is_unknown, has_value)

    def _run_query(
        self, block: RecordBlock, values_by_field: dict[str, list[Any]], *, infers_numbers: bool
    ) -> Any:
        """Build a column for each mention of a field, and return the condition's Arrow column.

        With `infers_numbers`, a field whose type the condition does not imply is read as numbers if
        all its values are texts that spell numbers.
        """
        columns = {}
        for number, mention in enumerate(self._mentions):
            field_values = values_by_field[mention.name]
            columns[f"c{number}"] = _build_column(block, mention, field_values, infers_numbers)
        with self._database.cursor() as cursor:
            result = cursor.register("records", pa.table(columns)).sql(self._query)
            return pa.table(result.arrow()).column(0)

    def _replace_fields_with_columns(self, node: _Node, value_type: str | None) -> None:
        """Rename each field in an expression to a new column, in place, and note it in `_mentions`.

        `value_type` is the type that the surrounding expression expects of this one, if it is known.
        """
        if node["class"] == "COLUMN_REF":
            column_name = f"c{len(self._mentions)}"
            self._mentions.append(_FieldMention(".".join(node["column_names"]), value_type))
            node["column_names"] = [column_name]
            return
        self._check_is_allowed(node)
        operands = list(_child_expressions(node))
        operand_type = self._infer_operand_type(node, operands)
        first_mention = len(self._mentions)
        for operand in operands:
            self._replace_fields_with_columns(operand, operand_type)
        if node["type"] in _NULL_TESTS:
            self.null_tested_fields.update(name for name, _ in self._mentions[first_mention:])

    def _check_is_allowed(self, node: _Node) -> None:
        """Refuse an expression whose value does not follow from each record alone."""
        function = node.get("function_name", "")
        is_refused = node["class"] in _REFUSED_CLASSES
        if not is_refused and function.isidentifier():  # an operator's name is no identifier
            query = f"SELECT lower(?) IN ({_REFUSED_FUNCTIONS_QUERY})"
            is_refused = bool(self._fetch_value(query, function))
        if is_refused:
            problem = f"cannot use {function or node['class'].lower()}"
            hint = "; for a list, write 'a' IN tags" if node["class"] == "SUBQUERY" else ""
            raise DefragError(f"--where {problem}: it must follow from each record alone{hint}")

    def _infer_operand_type(self, node: _Node, operands: list[_Node]) -> str | None:
        """Return the type that an expression implies for its operands, or None.

        AND, OR and NOT take booleans. A comparison or an operator takes its first constant's type.
        """
        if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
            return _BOOLEAN
        if node["type"].startswith("COMPARE") or node.get("is_operator"):
            for operand in operands:
                if _is_constant(operand):
                    return self._infer_constant_type(operand)
        return None

    def _infer_constant_type(self, constant: _Node) -> str | None:
        value = self._fetch_value(self._to_select_statement(constant))
        if isinstance(value, bool):
            return _BOOLEAN
        if isinstance(value, str):
            return _TEXT
        if isinstance(value, date):
            return _TIME
        if hasattr(value, "as_integer_ratio"):  # an int, a float or a Decimal
            return _NUMBER
        return None

    def _to_select_statement(self, expression: _Node) -> str:
        """Return the SQL text "SELECT expression" for a node of the syntax tree."""
        (statement,) = self._tree["statements"]
        select = statement["node"] | {"select_list": [expression]}
        tree = self._tree | {"statements": [statement | {"node": select}]}
        return str(self._fetch_value("SELECT json_deserialize_sql(?)", json.dumps(tree)))

    def _fetch_value(self, query: str, *parameters: str) -> Any:
        return self._database.execute(query, parameters).fetchall()[0][0]


@contextmanager
def _translate_duckdb_errors(block: RecordBlock | None = None) -> Iterator[None]:
    """Turn DuckDB's errors into a DefragError, which says where `block` starts if one is given."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        location = "" if block is None else f", at {block.describe_location(0)} or later"
        raise DefragError(f"--where{location}: {first_line(error)}") from error


def _child_expressions(container: dict[str, Any] | list[Any]) -> Iterator[_Node]:
    """Yield the expressions directly below a node, through any lists and dicts that wrap them."""
    members = container.values() if isinstance(container, dict) else container
    for member in members:
        if isinstance(member, dict) and "class" in member:
            yield member
        elif isinstance(member, dict | list):
            yield from _child_expressions(member)


def _is_constant(node: _Node) -> bool:
    """Return whether an expression mentions no field, and has no part of a refused class."""
    if node["class"] in ("COLUMN_REF", *_REFUSED_CLASSES):
        return False
    return all(map(_is_constant, _child_expressions(node)))


def _read_field_values(block: RecordBlock, name: str) -> list[Any]:
    """Return a field's values. A float32 0.7 becomes 0.7, not the 0.699999988 that it widens to."""
    column = block.arrow_column(name)
    field_values = block.field_values(name)
    if column is None or column.type != pa.float32():
        return field_values
    return [None if value is None else float(str(np.float32(value))) for value in field_values]


def _build_column(
    block: RecordBlock, mention: _FieldMention, field_values: list[Any], infers_numbers: bool
) -> Any:
    """Convert a field's values to the type that this mention of it needs, as an Arrow array."""
    value_type = mention.value_type
    if value_type is None:
        column = block.arrow_column(mention.name)
        if column is not None and pa.types.is_map(column.type):  # dicts would become a struct
            return column
        if infers_numbers and _are_all_numerals(field_values):
            value_type = _NUMBER

    cells = []
    for row, value in enumerate(field_values):
        try:
            cells.append(_convert_value(value, value_type))
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            problem = f"--where needs {value_type} in the field {mention.name!r}, not {value!r:.60}"
            raise DefragError(f"{block.describe_location(row)}: {problem}") from error
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError):
        # The values have several types. As text, they can still be cast in the condition.
        texts = [None if cell is None else str(_to_text(cell)) for cell in cells]
        return pa.array(texts, pa.string())


def _are_all_numerals(field_values: list[Any]) -> bool:
    """Return whether every value that is not None or "" is a text that spells a number."""
    return all(
        isinstance(value, str) and _NUMERAL.fullmatch(value)
        for value in field_values
        if value is not None and value != ""
    )


def _convert_value(value: Any, value_type: str | None) -> object:
    """Convert a value to `value_type`, if one is given. A value that stands for a gap gives None."""
    if value is None:
        return None
    if isinstance(value, str) and not value.strip() and value_type != _TEXT:  # an empty CSV cell
        return None
    if value_type is not None:
        value = _CONVERTERS[value_type](value)
    is_nan = value != value  # SQL would put NaN above all numbers
    return None if is_nan else value


def _to_number(value: Any) -> int | float:
    """Return an int if the value is a whole number that fits 64 bits, and otherwise a float."""
    is_whole = isinstance(value, int) or str(value).strip().lstrip("-").isdecimal()
    if is_whole and abs(int(value)) < 1 << 63:
        return int(value)
    return float(value)


def _to_boolean(value: Any) -> bool:
    """Read true, false, 1 or 0, also as text. Any other value raises KeyError."""
    spelling = str(values.canonicalize(value)).lower()
    return {"true": True, "1": True, "false": False, "0": False}[spelling]


def _to_text(value: Any) -> object:
    """Return a value as text. A time stays a time, so that the text it is compared with becomes one."""
    if isinstance(value, date | time):
        return value
    if isinstance(value, str):
        return values.to_id(value)  # this escapes lone surrogates, which Arrow refuses
    return values.canonicalize(value)


def _to_time(value: Any) -> date:
    """Read a date, a time or ISO text. A time with a zone is converted to UTC and loses its zone."""
    moment = value if isinstance(value, date) else datetime.fromisoformat(value.strip())
    if isinstance(moment, datetime) and moment.tzinfo:
        return moment.astimezone(UTC).replace(tzinfo=None)
    return moment


_CONVERTERS: dict[str, Callable[[Any], object]] = {
    _NUMBER: _to_number,
    _BOOLEAN: _to_boolean,
    _TEXT: _to_text,
    _TIME: _to_time,
}
