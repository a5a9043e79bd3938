"""This module finds the definitions of names in the project's source files, without importing them.

The source has what a running program lacks: the `#:` comments that describe attributes, and type hints
as they were written, whichever versions of Python, numpy and torch are installed.
"""

import ast
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Module:
    """A parsed source file."""

    tree: ast.Module
    lines: tuple[str, ...]

    def find(self, name: str) -> "Definition | None":
        """Return a name's definition, following imports. Return None if it is not the project's."""
        for statement in self._list_statements():
            if get_defined_name(statement) == name:
                return Definition(name, statement, self)
            if not isinstance(statement, ast.ImportFrom):
                continue
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    origin = read_module(statement.module or "")
                    return origin.find(alias.name) if origin else None
        return None

    def get_comment(self, statement: ast.stmt) -> str:
        """Return the text of the `#:` lines directly above a statement."""
        comment: list[str] = []
        for line in reversed(self.lines[: statement.lineno - 1]):
            if not line.lstrip().startswith("#:"):
                break
            comment.insert(0, line.lstrip().removeprefix("#:").strip())
        return " ".join(comment)

    def _list_statements(self) -> list[ast.stmt]:
        """Return the top-level statements, including those under `if TYPE_CHECKING:`."""
        statements: list[ast.stmt] = []
        for statement in self.tree.body:
            statements += statement.body if isinstance(statement, ast.If) else [statement]
        return statements


@dataclass(frozen=True)
class Definition:
    """The statement that defines a function, a class, a type alias, a constant or a class's member."""

    name: str
    node: ast.stmt
    module: Module

    @property
    def description(self) -> str:
        """The docstring or, for an assignment, the `#:` comment."""
        if isinstance(self.node, ast.FunctionDef | ast.ClassDef):
            return ast.get_docstring(self.node) or ""
        return self.module.get_comment(self.node)

    @property
    def value(self) -> ast.expr | None:
        """The right-hand side, if this is an assignment."""
        return self.node.value if isinstance(self.node, ast.Assign | ast.AnnAssign) else None

    @property
    def base_names(self) -> list[str]:
        """The base classes as they are written, if this is a class."""
        if not isinstance(self.node, ast.ClassDef):
            return []
        return [ast.unparse(base) for base in self.node.bases]

    def list_bases(self) -> list["Definition"]:
        """Return the base classes that the project itself defines."""
        bases = [self.module.find(name) for name in self.base_names]
        return [base for base in bases if base]

    def is_typed_dict(self) -> bool:
        inherits = any(base.is_typed_dict() for base in self.list_bases())
        return inherits or "TypedDict" in self.base_names

    def collect_members(self) -> dict[str, "Definition"]:
        """Return a class's attributes and methods by name, including those of the project's bases."""
        assert isinstance(self.node, ast.ClassDef)
        members: dict[str, Definition] = {}
        for base in self.list_bases():
            members |= base.collect_members()
        for statement in self.node.body:
            name = get_defined_name(statement)
            if name is None:
                continue
            member = Definition(name, statement, self.module)
            inherited = members.get(name)
            # An undescribed override keeps the inherited description, but a constructor is its own.
            if member.description or inherited is None or name == "__init__":
                members[name] = member
        return members


@cache
def read_module(name: str) -> Module | None:
    """Return one of the project's modules, or None if the name is that of another library."""
    path = ROOT.joinpath(*name.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        if file.is_file():
            text = file.read_text(encoding="utf-8")
            return Module(ast.parse(text), tuple(text.split("\n")))
    return None


def get_defined_name(statement: ast.stmt) -> str | None:
    """Return the name that a statement defines, if any. For `self.x = 1` that is "self.x"."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name
    if isinstance(statement, ast.AnnAssign):
        return ast.unparse(statement.target)
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return None


def format_hint(hint: ast.expr) -> str:
    """Return a type hint as it is written, but without descriptions or quoted forward references."""
    return ast.unparse(_HintSimplifier().visit(_parse_expression(ast.unparse(hint))))


def format_default(value: ast.expr, module: Module) -> str:
    """Return a default value as it is written. A named constant is replaced by its value."""
    constant = _find_constant(value, module)
    if constant and constant.value:
        return format_default(constant.value, constant.module)
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "get_args":
        literal = _find_constant(value.args[0], module)
        if literal and isinstance(literal.value, ast.Subscript):
            return ast.unparse(literal.value.slice)
    if isinstance(value, ast.Call) and ast.unparse(value.func) in ("field", "dataclasses.field"):
        for keyword in value.keywords:
            if keyword.arg == "default":
                return format_default(keyword.value, module)
            if keyword.arg == "default_factory":
                return f"{ast.unparse(keyword.value)}()"
    return ast.unparse(value)


def _find_constant(value: ast.expr, module: Module) -> Definition | None:
    """Return the definition that an expression like `NAME` or `Class.name` refers to, if it is one."""
    if isinstance(value, ast.Name):
        return module.find(value.id)
    if isinstance(value, ast.Attribute):
        owner = _find_constant(value.value, module)
        if owner and isinstance(owner.node, ast.ClassDef):
            return owner.collect_members().get(value.attr)
    return None


def _parse_expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _HintSimplifier(ast.NodeTransformer):
    """A transformer that unquotes forward references, and unwraps `Annotated` and `NotRequired`."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return _parse_expression(node.value) if isinstance(node.value, str) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        generic = ast.unparse(node.value)
        if generic == "Literal":
            return node
        if generic not in ("Annotated", "NotRequired"):
            return self.generic_visit(node)
        wrapped = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) else node.slice
        simplified: ast.AST = self.visit(wrapped)
        return simplified
