"""Inspects a --where condition, and has DuckDB evaluate it on records of one type.

DuckDB runs the user's own text, with no access to files, the network or extensions. The syntax
tree is only read. It shows which fields the condition needs and what must be refused. Together with
the types that DuckDB gives to the subexpressions, it also shows which fields' text must be cast.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from defrag.read.where_columns import (
    ITEM,
    SQL_TYPES,
    Cast,
    Casts,
    Column,
    Path,
    Usage,
    build_tables,
    fold_case,
    format_path,
)
from defrag.support.arrays import Array
from defrag.support.errors import DefragError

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
TOO_DEEP = "--where is nested too deeply. Shorten it, for example with IN (...) or list_sum([...])."
# No field is likely to have this name, so `meta.score` is never taken for a table and its column.
_TABLE = "defrag_where_records"

# The value of these expressions depends on the other records of a block, or on the moment.
_REFUSED_CLASSES = ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE")
_CLOCK_KEYWORDS = {
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
}
# DuckDB's catalogue does not mark these, or not in every version.
_REFUSED_FUNCTIONS = {"unnest", "unlist", "current_localtime", "current_localtimestamp"}
_FUNCTIONS_QUERY = """
    SELECT function_name, string_agg(macro_definition, ' '),
        bool_and(stability <> 'CONSISTENT') OR bool_and(function_type = 'aggregate')
    FROM duckdb_functions() WHERE function_type IN ('scalar', 'aggregate', 'macro') GROUP BY 1
"""

# The following are kinds of expression: a function's name, or another node's type in the tree.
# These have a value even if an operand is NULL.
_NULL_CHECKS = {"OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL"}
_NULL_TESTS = _NULL_CHECKS | {
    "OPERATOR_COALESCE", "ifnull", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM",
}  # fmt: skip
# These give the value of one of their operands, or one of a list's items.
_BRANCHES = {"CASE_EXPR", "if"}
_CHOICES = _BRANCHES | {"OPERATOR_COALESCE", "ifnull", "nullif", "greatest", "least"}
_ITEM_CHOICES = {"list_max", "list_min"}
# These depend on the order of their operands' values.
_ORDERINGS = _ITEM_CHOICES | {
    "COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_GREATERTHAN",
    "COMPARE_GREATERTHANOREQUALTO", "COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN", "greatest", "least",
}  # fmt: skip
# These give a member or an item of their first operand, or some of its items.
_EXTRACTIONS = {
    "ARRAY_EXTRACT", "STRUCT_EXTRACT", "struct_extract", "list_extract", "array_extract",
    "list_element",
}  # fmt: skip
_SUBLISTS = {"ARRAY_SLICE", "list_slice", "list_filter", "array_filter", "filter", "list_reverse"}
_SORTS = {"list_sort", "list_reverse_sort", "list_distinct"}
_TRANSFORMS = {"list_transform", "list_apply", "array_transform", "array_apply", "apply"}
_LOGIC = {"CONJUNCTION_AND", "CONJUNCTION_OR", "OPERATOR_NOT"}
_CONVERSIONS = {"OPERATOR_CAST", "strptime", "try_strptime"}

# Types, as DuckDB's `typeof` spells them.
_TEXT = "VARCHAR"
_NULL = '"NULL"'
_CASTS_BY_TYPE = {
    re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)"): Cast.NUMBER,
    re.compile(r"DATE|TIMESTAMP[\w ]*"): Cast.TIME,
    re.compile("BOOLEAN"): Cast.BOOLEAN,
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d.*)?")

#: An expression in the syntax tree that DuckDB's `json_serialize_sql` returns.
_Tree = dict[str, Any]
#: The Arrow type of each column that the condition reads.
_Schema = tuple[tuple[Path, Any], ...]


class _Parameter(NamedTuple):
    """A lambda's parameter."""

    name: str
    #: The list over whose items it ranges, or None if it counts them.
    source: "_Expression | None"


@dataclass(eq=False)
class _Expression:
    """A subexpression of the condition."""

    tree: _Tree
    #: The function's name, or the type of any other node, such as "COMPARE_EQUAL".
    kind: str
    #: The parameters of the lambdas around it, outermost first.
    scope: tuple[_Parameter, ...]
    operands: list["_Expression"] = field(default_factory=list)

    @cached_property
    def field_path(self) -> Path | None:
        """The field that it names, if any. A lambda's parameter hides a field of the same name."""
        path = tuple(map(fold_case, self.tree.get("column_names", ())))
        is_field = path and all(parameter.name != path[0] for parameter in self.scope)
        return path if is_field else None

    @cached_property
    def paths(self) -> list[Path]:
        """The parts of the record that it may give unchanged. A computed value has none."""
        return self.trace(())

    def trace(self, steps: Path) -> list[Path]:
        """Return the parts of the record that may be found at these steps into its value."""
        if self.field_path:
            return [self.field_path + steps]
        sources: list[_Expression] = []
        enters_list = steps[:1] == (ITEM,)
        if self.kind == "COLUMN_REF":
            name, *members = map(fold_case, self.tree["column_names"])
            source = dict(self.scope)[name]
            return source.trace((ITEM, *members, *steps)) if source else []
        if self.kind in _CHOICES:
            sources = self.compared
        elif self.kind in _SUBLISTS | _SORTS:
            sources = self.operands[:1]
        elif self.kind in _EXTRACTIONS | _ITEM_CHOICES and self.operands:
            key = self.operands[-1].text_literal
            sources = self.operands[:1]
            steps = (ITEM if key is None else fold_case(key), *steps)
        elif self.kind == "flatten" and enters_list:
            sources = self.operands
            steps = (ITEM, *steps)
        elif self.kind in _TRANSFORMS and enters_list:
            sources = self.operands[1:]
            steps = steps[1:]
        elif self.kind == "list_value" and enters_list:
            sources = self.operands
            steps = steps[1:]
        elif self.kind == "struct_pack" and steps:  # The parser makes one for `[... IF ...]`.
            named = zip(self._member_names, self.operands, strict=False)
            sources = [operand for name, operand in named if fold_case(name) == steps[0]]
            steps = steps[1:]
        return [path for source in sources for path in source.trace(steps)]

    @property
    def _member_names(self) -> list[str]:
        """The names of its operands. DuckDB 1 and 2 store them differently."""
        if "arguments" in self.tree:
            return [argument["name"] for argument in self.tree["arguments"]]
        return [operand.tree.get("alias", "") for operand in self.operands]

    @cached_property
    def dependencies(self) -> frozenset[Path]:
        """All parts of the record on which its type may depend."""
        sources = [parameter.source for parameter in self.scope if parameter.source]
        inner_paths = (other.dependencies for other in (*self.operands, *sources))
        return frozenset(self.paths).union(*inner_paths)

    @property
    def text_literal(self) -> str | None:
        """Its value, if it is text in quotes. DuckDB 1 and 2 store that differently."""
        if self.kind != "VALUE_CONSTANT":
            return None
        if "literal" in self.tree:
            literal = self.tree["literal"]
            return literal["text"] if literal["kind"] == "STRING" else None
        value = self.tree["value"]
        return value.get("value") if value["type"]["id"] == _TEXT else None

    @property
    def conditions(self) -> list["_Expression"]:
        """The operands that must be true or false."""
        if self.kind in _BRANCHES:
            return self.operands[:-1:2]
        return self.operands if self.kind in _LOGIC else []

    @property
    def compared(self) -> list["_Expression"]:
        """The operands that must have one type, since it compares them or chooses among them."""
        if self.kind.startswith("COMPARE") or self.kind in _CHOICES:
            conditions = self.conditions
            return [operand for operand in self.operands if operand not in conditions]
        return []

    @cached_property
    def constant_type(self) -> type | None:
        """This is str or float if it compares one operand with texts or numbers, and else None."""
        constants = [operand for operand in self.operands if operand.kind == "VALUE_CONSTANT"]
        if not self.kind.startswith("COMPARE") or len(constants) != len(self.operands) - 1:
            return None
        types = {float if constant.text_literal is None else str for constant in constants}
        return types.pop() if len(types) == 1 else None


class Condition:
    """A parsed and checked condition. Several threads may evaluate it at once."""

    def __init__(self, text: str) -> None:
        self._database = duckdb.connect(config=dict(_DUCKDB_CONFIG))
        self._database.execute("SET GLOBAL TimeZone='UTC'; SET lock_configuration=true")
        self._find_casts = lru_cache(maxsize=4096)(self._find_casts_uncached)
        self._ask_type = lru_cache(maxsize=16384)(self._ask_type_uncached)
        self._to_sql = cache(self._to_sql_uncached)

        # Only a single expression parses both with and without brackets around it. The line break
        # ends any comment at the end of the text.
        self._parse(f"SELECT {text}")
        self._query = f"SELECT ({text}\n) FROM {_TABLE}"
        self._statement = self._parse(f"SELECT ({text}\n)")
        #: Each subexpression comes after its operands, so the whole condition is the last.
        self._expressions: list[_Expression] = []
        #: The fields that the condition names, each as it is first spelled.
        self.field_names: dict[Path, str] = {}
        (tree,) = self._statement["node"]["select_list"]
        self._root = self._read_expression(tree, ())
        try:
            self._to_sql(self._root)
        except duckdb.SerializationException as error:
            raise DefragError(TOO_DEEP) from error

        self._record_usage = Usage(())
        for path in self._root.paths:
            self._record_usage.add(path).compared_with.add(None)
        #: The parts of a record for whose absence the condition provides, as `score IS NULL` does.
        self.null_tested_paths: set[Path] = set()
        for expression in self._expressions:
            self._note_usage(expression)
        #: The name and usage of each field that is read, which excludes those within another.
        self.columns = [
            (name, self._record_usage.add(path))
            for path, name in self.field_names.items()
            if not any(path[:length] in self.field_names for length in range(len(path)))
        ]

    @property
    def member_paths(self) -> list[Path]:
        """The members that the condition reads other than by a dotted name, as a lambda does."""
        paths = dict.fromkeys(path for expression in self._expressions for path in expression.paths)
        return [path for path in paths if path[-1] != ITEM and path not in self.field_names]

    def evaluate(self, columns: Sequence[Column]) -> tuple[Array, Array]:
        """Return where the condition is true and where it is NULL, for records of one type."""
        casts = self._find_casts(tuple((column.usage.path, column.type) for column in columns))
        is_true = np.zeros(len(columns[0].values), bool)
        is_unknown = np.zeros_like(is_true)
        for rows, table in build_tables(columns, casts):
            with self._database.cursor() as cursor:
                result = cursor.register(_TABLE, table).sql(self._query)
                answers = pa.table(result.arrow()).column(0)
            is_number = pa.types.is_integer(answers.type) or pa.types.is_floating(answers.type)
            is_flag_field = is_number and self._root.paths  # It may hold 1 and 0.
            if not (answers.type == pa.bool_() or answers.null_count == len(rows) or is_flag_field):
                raise DefragError(
                    "--where must be true or false for each record. Write a condition such as "
                    "score >= 3."
                )
            is_true[rows] = np.array(answers.to_pylist(), bool)
            is_unknown[rows] = np.array(answers.is_null(), bool)
        return is_true, is_unknown

    # Reading the syntax tree

    def _parse(self, query: str) -> _Tree:
        parsed = json.loads(self._fetch("SELECT json_serialize_sql(?)", query)[0][0])
        if parsed["error"]:
            problem = parsed["error_message"].partition("\n")[0]
            raise DefragError(
                f"--where cannot be parsed ({problem}). Write one SQL expression, such as score "
                ">= 3."
            )
        statement: _Tree = parsed["statements"][0]
        return statement

    def _read_expression(self, tree: _Tree, scope: tuple[_Parameter, ...]) -> _Expression:
        """Check a subexpression, and add it and all that is within it to `_expressions`."""
        kind = tree.get("function_name", "").lower() or tree["type"]
        expression = _Expression(tree, kind, scope)
        for operand in _list_operands(tree):
            if _is_lambda(operand) and tree["class"] == "FUNCTION" and expression.operands:
                parameters = _list_parameters(operand, expression)
                expression.operands.append(
                    self._read_expression(operand["expr"], scope + parameters)
                )
            else:
                expression.operands.append(self._read_expression(operand, scope))
        self._check_is_allowed(expression)
        if expression.field_path:
            self.field_names.setdefault(expression.field_path, ".".join(tree["column_names"]))
        self._expressions.append(expression)
        return expression

    def _check_is_allowed(self, expression: _Expression) -> None:
        """Refuse a function or a keyword whose value does not follow from each record alone."""
        if expression.field_path and expression.field_path[0] in _CLOCK_KEYWORDS:
            raise _make_refusal(expression.field_path[0])
        if expression.tree["class"] != "FUNCTION" or expression.tree.get("is_operator"):
            return
        reads_clock = expression.kind == "age" and len(expression.operands) == 1
        if reads_clock or expression.kind in self._refused_functions:
            raise _make_refusal(expression.kind)

    @cached_property
    def _refused_functions(self) -> set[str]:
        """The aggregates, the volatile functions, and the macros that call any of them."""
        functions = self._fetch(_FUNCTIONS_QUERY)
        refused = _REFUSED_FUNCTIONS | {name for name, _, is_refused in functions if is_refused}
        uses_by_macro = {
            name: {*re.findall(r'(\w+)"?\(', body), *_CLOCK_KEYWORDS & {*re.findall(r"\w+", body)}}
            for name, body, _ in functions
            if body
        }
        refused |= _CLOCK_KEYWORDS
        while True:
            callers = {name for name, uses in uses_by_macro.items() if uses & refused}
            if callers <= refused:
                return refused
            refused |= callers

    def _note_usage(self, expression: _Expression) -> None:
        """Note which parts of a record an expression reads."""
        for path in expression.paths:
            self._record_usage.add(path)
        if expression.kind in _NULL_TESTS:
            self.null_tested_paths.update(
                *(operand.dependencies for operand in expression.operands)
            )
        operands = expression.operands
        if expression.kind == "contains" and operands and operands[-1].dependencies:
            # DuckDB cannot read `lang IN tags` if both are missing, unless `tags` is a list.
            for path in operands[0].trace((ITEM,)):
                self._record_usage.add(path)

        if expression.kind not in _NULL_CHECKS:
            constant_type = expression.constant_type
            if constant_type is str and expression.kind in _ORDERINGS:
                constant_type = None  # A missing value must not be refused as text that is ordered.
            for operand in operands:
                for path in operand.paths:
                    self._record_usage.add(path).compared_with.add(constant_type)

        has_lambda = any(operand.scope != expression.scope for operand in operands)
        if has_lambda or expression.kind in _EXTRACTIONS | _SUBLISTS | _NULL_CHECKS | {"len"}:
            operands = operands[1:]  # These do not look into the first operand's other members.
        for operand in operands:
            for path in operand.paths:
                self._record_usage.add(path).mark_whole()

    # Deciding which text is cast

    def _find_casts_uncached(self, schema: _Schema) -> Casts:
        """Return the casts that records of this type need, or raise if text would be misread."""
        casts = dict.fromkeys(self._root.paths, Cast.BOOLEAN)
        cast_count = None
        while cast_count != len(casts):  # In `a > b AND b > 3`, the cast of b leads to that of a.
            cast_count = len(casts)
            for expression in self._expressions:
                casts = self._propose_casts(expression, schema, casts) | casts

        for expression in self._expressions:
            if expression.kind in _ORDERINGS:
                self._check_orders_no_text(expression, schema, casts)
            elif not expression.compared:
                self._check_reads_no_cast_text(expression, schema, casts)

        # An empty CSV cell is missing for `lang IS NULL`, and must not make `n::INT` fail.
        for expression in self._expressions:
            is_parsed = expression.kind in _CONVERSIONS
            is_parsed = is_parsed and self._type_of(expression, schema, casts) != _TEXT
            if is_parsed or (
                expression.kind in _NULL_TESTS and expression.constant_type is not str
            ):
                for operand in expression.operands:
                    if self._type_of(operand, schema, casts) == _TEXT:
                        casts = dict.fromkeys(operand.paths, Cast.UNLESS_BLANK) | casts
        return casts

    def _propose_casts(
        self, expression: _Expression, schema: _Schema, casts: dict[Path, Cast]
    ) -> dict[Path, Cast]:
        """Return the casts that one expression asks of the fields that are its operands."""
        proposal: dict[Path, Cast] = {}
        for operand in expression.conditions:
            proposal |= dict.fromkeys(operand.paths, Cast.BOOLEAN)
        if not any(operand.trace((ITEM,)) for operand in expression.operands):
            return proposal
        if not expression.compared:
            return proposal or self._find_casts_that_bind(expression, schema, casts)

        for operand in expression.compared:
            operand_type = self._type_of(operand, schema, casts) if operand.paths else None
            if operand_type == _TEXT:
                cast = self._find_comparison_cast(expression, schema, casts)
                if cast is not None:
                    proposal |= dict.fromkeys(operand.paths, cast)
            elif operand_type == f"{_NULL}[]" and expression.kind not in _ORDERINGS:
                # A missing value is taken for a list if it is indexed, but text can be indexed too.
                types = [self._type_of(other, schema, casts) for other in expression.compared]
                if _TEXT in types:
                    proposal |= dict.fromkeys(operand.paths, Cast.UNLESS_BLANK)
        return proposal

    def _find_comparison_cast(
        self, expression: _Expression, schema: _Schema, casts: Casts
    ) -> Cast | None:
        """Return what text must be read as to be compared with the other operands, if not as text."""
        for operand in expression.compared:
            if expression.kind in _ORDERINGS and _ISO_DATE.fullmatch(operand.text_literal or ""):
                return Cast.TIME
            operand_type = self._type_of(operand, schema, casts)
            for pattern, cast in _CASTS_BY_TYPE.items():
                if pattern.fullmatch(operand_type or ""):
                    return cast
        return None

    def _find_casts_that_bind(
        self, expression: _Expression, schema: _Schema, casts: dict[Path, Cast]
    ) -> dict[Path, Cast]:
        """If a function does not take its operands as they are, return casts with which it does.

        That makes numbers of the text in `abs(n)` and `up - down`. It also gives a type to a missing
        value where DuckDB cannot choose among a function's overloads, as in `year(day)`.
        """
        choices = []
        for operand in expression.operands:
            item_paths = operand.trace((ITEM,))
            operand_type = self._type_of(operand, schema, casts) if item_paths else None
            if operand_type in (_TEXT, _NULL, f"{_NULL}[]"):
                choices.append(operand.paths)
            elif operand_type == f"{_TEXT}[]":
                choices.append(item_paths)
        if not choices or self._type_of(expression, schema, casts) is not None:
            return {}
        all_paths = [path for paths in choices for path in paths]
        for cast in (Cast.UNLESS_BLANK, Cast.NUMBER, Cast.TIME):
            for paths in (*choices, all_paths):
                proposal = dict.fromkeys(paths, cast)
                if self._type_of(expression, schema, proposal | casts) is not None:
                    return proposal
        return {}

    def _check_orders_no_text(self, expression: _Expression, schema: _Schema, casts: Casts) -> None:
        """Refuse to order text, unless the condition asks for that with a cast or a collation."""
        texts = []
        for operand in expression.operands:
            operand_type = self._type_of(operand, schema, casts) or ""
            is_text = operand_type.rstrip("[]") in (_TEXT, "JSON")
            if is_text and operand.kind in ("OPERATOR_CAST", "COLLATE"):
                return
            if is_text and operand.dependencies:
                texts.append((operand, operand_type))
        if not texts:
            return
        operand, operand_type = texts[0]
        brackets = "[]" * operand_type.count("[]")
        cast = self._find_comparison_cast(expression, schema, casts) or Cast.NUMBER
        sql = self._to_sql(operand)
        raise DefragError(
            f"--where would order {sql} as text in {self._to_sql(expression)}, and as text '10' "
            f"sorts before '9'. Write {sql}::{SQL_TYPES[cast]}{brackets} or another cast, "
            f"or {sql}::{_TEXT}{brackets} for alphabetical order."
        )

    def _check_reads_no_cast_text(
        self, expression: _Expression, schema: _Schema, casts: Casts
    ) -> None:
        """Refuse to use a field as text if it is cast for another use, which loses its spelling."""
        for operand in expression.operands:
            for path in operand.paths:
                if casts.get(path) not in SQL_TYPES or self._type_of(operand, schema, {}) != _TEXT:
                    continue
                takes_text = self._type_of(expression, schema, {}) is not None
                if takes_text and self._type_of(expression, schema, casts) in (None, _TEXT):
                    name = format_path(path)
                    raise DefragError(
                        f"--where uses the field {name!r} as text in {self._to_sql(expression)}, "
                        f"and elsewhere as {casts[path].value}. Write "
                        f"{name}::{SQL_TYPES[casts[path]]} in those other places."
                    )

    # Asking DuckDB about subexpressions

    def _type_of(self, expression: _Expression, schema: _Schema, casts: Casts) -> str | None:
        """Return an expression's SQL type after these casts, or None if DuckDB does not accept it."""
        if expression.text_literal is not None:
            return _TEXT
        # Other fields are left out, so that the answer serves records of many types.
        names = {path[0] for path in expression.dependencies}
        used_schema = tuple(column for column in schema if column[0][0] in names)
        used_casts = frozenset(item for item in casts.items() if item[0][0] in names)
        sql = self._to_sql(expression)
        for name, source in reversed(expression.scope):
            items = self._to_sql(source) if source else "[1::BIGINT]"
            sql = f"list_transform({items}, lambda {_quote(name)}: {sql})[1]"
        return self._ask_type(sql, used_schema, used_casts)

    def _ask_type_uncached(
        self, sql: str, schema: _Schema, casts: frozenset[tuple[Path, Cast]]
    ) -> str | None:
        query = f"SELECT typeof({sql})"
        with self._database.cursor() as cursor:
            if schema:
                usage = self._record_usage
                columns = [Column(usage.add(path), [None], kind) for path, kind in schema]
                ((_, table),) = build_tables(columns, dict(casts))
                cursor.register(_TABLE, table)
                query += f" FROM {_TABLE}"
            try:
                return str(cursor.sql(query).fetchall()[0][0])
            except duckdb.Error:  # Unless a cast mends it, evaluating the condition reports this.
                return None

    def _to_sql_uncached(self, expression: _Expression) -> str:
        select = self._statement["node"] | {"select_list": [expression.tree | {"alias": ""}]}
        parsed = {"error": False, "statements": [self._statement | {"node": select}]}
        query = self._fetch("SELECT json_deserialize_sql(?)", json.dumps(parsed))[0][0]
        return str(query).removeprefix("SELECT ")

    def _fetch(self, query: str, *parameters: str) -> list[Any]:
        with self._database.cursor() as cursor:
            return cursor.execute(query, parameters).fetchall()


def _make_refusal(name: str) -> DefragError:
    message = (
        f"--where cannot use {name}, because the condition must depend only on the record that it "
        "tests."
    )
    if name in ("subquery", "unnest"):
        message += " To look for an item in a list, write 'a' IN tags."
    return DefragError(message)


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _list_operands(tree: _Tree) -> list[_Tree]:
    """Return the expressions directly below a node, or raise if the node's class is refused."""
    if tree["class"] in _REFUSED_CLASSES:
        raise _make_refusal(tree["class"].lower())
    if tree["class"] == "CAST":  # DuckDB 2 stores the target type as a second expression.
        return [tree["child"]]
    operands = list(_find_expressions(tree))
    # In the call `meta.lang.lower()`, the parser takes the first operand for the function's schema.
    qualifiers = [name for name in (tree.get("catalog"), tree.get("schema")) if name]
    if "qualified_name" in tree:
        qualifiers = tree["qualified_name"]["path"][:-1]
    if qualifiers not in ([], ["main"], ["system", "main"], ["pg_catalog"]):
        operands.insert(
            0, {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": qualifiers}
        )
    return operands


def _find_expressions(container: dict[str, Any] | list[Any]) -> Iterator[_Tree]:
    """Yield the outermost expressions within a node, through any lists and dicts that wrap them."""
    members = container.values() if isinstance(container, dict) else container
    for member in members:
        if isinstance(member, dict) and "class" in member:
            yield member
        elif isinstance(member, dict | list):
            yield from _find_expressions(member)


def _is_lambda(tree: _Tree) -> bool:
    """Tell a lambda from the JSON operator in `meta->'key'`, which is parsed as one too."""
    if tree["class"] != "LAMBDA":
        return False
    return tree.get("syntax_type") == "LAMBDA_KEYWORD" or tree["expr"]["class"] != "CONSTANT"


def _list_parameters(lambda_tree: _Tree, call: _Expression) -> tuple[_Parameter, ...]:
    """Return a lambda's parameters. It gets an item, or two in a reduction, and then an index."""
    left = lambda_tree["lhs"]
    references = [left] if left["class"] == "COLUMN_REF" else _find_expressions(left)
    names = [fold_case(name) for tree in references for name in tree.get("column_names", ())]
    item_count = 2 if call.kind.endswith("reduce") else 1
    return tuple(
        _Parameter(name, call.operands[0] if position < item_count else None)
        for position, name in enumerate(names)
    )
