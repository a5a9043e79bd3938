"""This module builds docs/reference/python.md from the source of the three public packages."""

import ast
import re

from defrag.cli.commands import commands
from defrag.settings import OPTIONS
from docs_tools.command_line_page import group_flags
from docs_tools.markdown_text import (
    bullets,
    convert_docstring,
    link,
    mark_code,
    paragraph,
    text_block,
    wrap,
)
from docs_tools.source import (
    Definition,
    Module,
    format_default,
    format_hint,
    get_defined_name,
    read_module,
)

#: Each public package, with its documented names that are not in its `__all__`.
PACKAGES = {
    "defrag": [],
    "defrag.training": ["MegatronPackedDataset"],
    "retrievers": [],
}
#: The special methods that a user of a class needs to know about, and how Python calls each.
_SPECIAL_METHODS = {"__len__": "len(x)", "__getitem__": "x[index]", "__iter__": "iter(x)"}
_MAX_SIGNATURE_WIDTH = 88

_INTRODUCTION = """
This page describes every public name in `defrag`, `defrag.training` and `retrievers`.
[Concepts](../concepts.md) explains the terms that it uses. A parameter `**options: Unpack[T]` takes
the keys of the type `T` as keyword arguments. Results and options are `TypedDict`s, so at run time
they are plain dictionaries.
"""


def build() -> list[str]:
    """Return the page's blocks of Markdown."""
    return _Page().build()


class _Page:
    """The page while it is being built. It adds the types that the public names refer to."""

    def __init__(self) -> None:
        self._public = {package: _list_public_definitions(package) for package in PACKAGES}
        #: The heading of each definition that the page describes.
        self._headings: dict[Definition, str] = {}
        for package, definitions in self._public.items():
            for definition in definitions:
                self._headings[definition] = _make_heading(definition, f"{package}.")
        #: The types that are not public themselves, but have been referred to and await a section.
        self._pending: list[Definition] = []

    def build(self) -> list[str]:
        blocks = ["# Python reference", paragraph(_INTRODUCTION)]
        for package, definitions in self._public.items():
            blocks += [f"## The {package} package", *_introduce_package(package)]
            blocks.append(self._list_contents(definitions))
            for definition in definitions:
                blocks += self._describe(definition)

        other_sections = {}
        while self._pending:
            definition = self._pending.pop()
            other_sections[self._headings[definition]] = self._describe(definition)
        blocks += [
            "## Other types",
            "These types occur in the signatures and results above. You do not need to import them.",
        ]
        for heading in sorted(other_sections, key=lambda heading: heading.partition(" ")[2]):
            blocks += other_sections[heading]
        return blocks

    def _list_contents(self, definitions: list[Definition]) -> str:
        """Return a list of links to a package's names, with an item for each kind of name."""
        links_by_kind: dict[str, list[str]] = {}
        for definition in definitions:
            links_by_kind.setdefault(_classify(definition), []).append(self._link_to(definition))
        return bullets(f"{kind}: {', '.join(links)}." for kind, links in links_by_kind.items())

    def _link_to(self, definition: Definition) -> str:
        """Return a link to a definition's section, and see to it that there will be one."""
        if definition not in self._headings:
            heading = _make_heading(definition)
            namesakes = [other for other, text in self._headings.items() if text == heading]
            if not namesakes:
                self._pending.append(definition)
            elif ast.dump(namesakes[0].node) != ast.dump(definition.node):
                raise ValueError(f"Two different types are called {definition.name}. Rename one.")
            self._headings[definition] = heading
        return link(f"`{definition.name}`", self._headings[definition])

    def _link_to_types(self, code: str, module: Module) -> list[str]:
        """Return links to the project's types that a signature or a type hint names."""
        without_strings = re.sub(r"'[^']*'", "", code)
        links = []
        for name in dict.fromkeys(re.findall(r"(?<![\w.])[A-Z]\w*[a-z]\w*", without_strings)):
            definition = module.find(name)
            if definition and not _is_type_variable(definition):
                links.append(self._link_to(definition))
        return links

    def _show_code(self, code: str, owner: Definition) -> list[str]:
        """Return a signature or an assignment as a fenced block, and then links to its types."""
        links = self._link_to_types(code.partition(owner.name)[2], owner.module)
        if not links:
            return [text_block(code)]
        return [text_block(code), wrap(f"See also {', '.join(links)}.")]

    def _describe(self, definition: Definition) -> list[str]:
        """Return the section of a function, a class, a dictionary type or a type alias."""
        heading = f"### {self._headings[definition]}"
        description = convert_docstring(definition.description)
        if definition.name == "__version__":
            return [heading, "This string is the version of the installed package."]
        if definition.is_typed_dict():
            return [heading, *description, *self._describe_keys(definition)]
        if isinstance(definition.node, ast.ClassDef):
            return [heading, *self._describe_class(definition)]
        if definition.value:
            code = f"{definition.name} = {format_hint(definition.value)}"
        else:
            code = _format_function(definition)
        block, *links = self._show_code(code, definition)
        return [heading, block, *description, *links]

    def _describe_keys(self, definition: Definition) -> list[str]:
        """Return the keys of a TypedDict. Only `PackOptions` describes the packing options in full."""
        keys = definition.collect_members()
        if definition.name == "PackOptions":
            blocks = []
            for title, flags in group_flags(commands.commands["pack"]).items():
                in_section = [keys[flag.name] for flag in flags if flag.name in keys]
                if in_section:
                    blocks += [f"{title}:", bullets(map(self._describe_key, in_section))]
            return blocks

        packing_options = [name for name, key in keys.items() if _is_packing_option(key)]
        other_keys = [key for name, key in keys.items() if name not in packing_options]
        blocks = [bullets(map(self._describe_key, other_keys))]
        if packing_options:
            target = link("`PackOptions`", "type defrag.PackOptions")
            names = ", ".join(f"`{name}`" for name in sorted(packing_options))
            blocks.insert(0, wrap(f"It has these options, which {target} describes: {names}."))
        return blocks

    def _describe_key(self, key: Definition) -> str:
        """Return the list item for one key of a TypedDict."""
        assert isinstance(key.node, ast.AnnAssign)
        hint = format_hint(key.node.annotation)
        details = f"`{hint}`"
        if _is_packing_option(key):
            option = OPTIONS[key.name]
            details += f", default `{option.default!r}`"
            description = option.help_text
        else:
            description = _read_annotated_description(key) or key.description
        if ast.unparse(key.node.annotation).startswith("NotRequired"):
            details += ", may be absent"
        links = self._link_to_types(hint, key.module)
        if links:
            description += f" See {', '.join(links)}."
        return _format_item(key.name, details, description)

    def _describe_class(self, definition: Definition) -> list[str]:
        """Return a class's constructor, its description, its attributes and its methods."""
        members = definition.collect_members()
        block, *links = self._show_code(_format_constructor(definition), definition)
        blocks = [block, *convert_docstring(definition.description)]
        if "__init__" in members:
            blocks += convert_docstring(members["__init__"].description)
        blocks += links

        attributes = _describe_attributes(definition)
        if attributes:
            blocks += ["Fields and properties:", bullets(attributes)]
        uses = [f"`{use}`" for name, use in _SPECIAL_METHODS.items() if name in members]
        if uses:
            blocks.append(f"An instance `x` supports {' and '.join(uses)}.")

        for name, member in members.items():
            is_method = isinstance(member.node, ast.FunctionDef) and not _is_property(member)
            is_special = name in ("__call__", *_SPECIAL_METHODS) and bool(member.description)
            if is_method and (is_special or not name.startswith("_")):
                block, *links = self._show_code(_format_function(member), member)
                blocks += [f"#### `{definition.name}.{name}`", block]
                blocks += [*convert_docstring(member.description), *links]
        return blocks


def _list_public_definitions(package: str) -> list[Definition]:
    """Return the definitions of a package's public names, sorted by their kind and then by name."""
    module = read_module(package)
    assert module
    listing = module.find("__all__")
    assert listing and listing.value
    definitions = []
    for name in sorted([*ast.literal_eval(listing.value), *PACKAGES[package]]):
        definition = module.find(name)
        if definition is None:
            raise ValueError(f"{package} lists {name} as public, but does not import it.")
        definitions.append(definition)
    kinds = ["Functions", "Classes", "Option types", "Result types", "Other names"]
    return sorted(definitions, key=lambda definition: kinds.index(_classify(definition)))


def _introduce_package(package: str) -> list[str]:
    """Return the paragraphs of a package's docstring, up to any list of its internal modules."""
    module = read_module(package)
    assert module
    paragraphs = (ast.get_docstring(module.tree) or "").split("\n\n")
    return [paragraph(text) for text in paragraphs if ".py`" not in text]


def _classify(definition: Definition) -> str:
    if isinstance(definition.node, ast.FunctionDef):
        return "Functions"
    if definition.is_typed_dict():
        return "Option types" if definition.name.endswith("Options") else "Result types"
    if isinstance(definition.node, ast.ClassDef):
        return "Classes"
    return "Other names"


def _make_heading(definition: Definition, prefix: str = "") -> str:
    """Return a heading. Its first word keeps apart the anchors of `trial` and `Trial`."""
    name = f"`{prefix}{definition.name}`"
    kind = _classify(definition)
    if kind == "Functions" or definition.name == "__version__":
        return name
    return f"class {name}" if kind == "Classes" else f"type {name}"


def _format_item(name: str, details: str, description: str) -> str:
    label = f"`{name}` ({details})" if details else f"`{name}`"
    return f"{label}: {mark_code(description)}" if description else label


def _is_packing_option(key: Definition) -> bool:
    return key.module is read_module("defrag.options")


def _is_type_variable(definition: Definition) -> bool:
    return definition.value is not None and ast.unparse(definition.value).startswith("TypeVar(")


def _is_property(member: Definition) -> bool:
    assert isinstance(member.node, ast.FunctionDef)
    decorators = [ast.unparse(decorator) for decorator in member.node.decorator_list]
    return any(decorator.endswith("property") for decorator in decorators)


def _read_annotated_description(key: Definition) -> str:
    """Return the description in a key's `Annotated[type, description]`, or "" if it has none."""
    for node in ast.walk(key.node):
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Annotated":
            assert isinstance(node.slice, ast.Tuple)
            return str(ast.literal_eval(node.slice.elts[1]))
    return ""


def _describe_attributes(definition: Definition) -> list[str]:
    """Return an item for each public property, and for each attribute that has a `#:` comment."""
    members = definition.collect_members()
    attributes = list(members.values())
    if "__init__" in members:
        constructor = members["__init__"]
        assert isinstance(constructor.node, ast.FunctionDef)
        for statement in constructor.node.body:
            name = get_defined_name(statement) or ""
            if name.startswith("self."):
                attribute = Definition(name.removeprefix("self."), statement, constructor.module)
                attributes.append(attribute)

    items = []
    for attribute in attributes:
        if attribute.name.startswith("_"):
            continue
        original = (
            members.get(attribute.value.id) if isinstance(attribute.value, ast.Name) else None
        )
        if original and isinstance(original.node, ast.FunctionDef):
            items.append(f"`{attribute.name}`: This is the same as `{original.name}`.")
            continue
        if isinstance(attribute.node, ast.FunctionDef):
            if not _is_property(attribute):
                continue
            hint = attribute.node.returns
        elif attribute.description:
            hint = attribute.node.annotation if isinstance(attribute.node, ast.AnnAssign) else None
        else:
            continue
        details = f"`{format_hint(hint)}`" if hint else ""
        items.append(_format_item(attribute.name, details, attribute.description))
    return items


def _format_function(function: Definition) -> str:
    """Return the signature of a function or a method."""
    assert isinstance(function.node, ast.FunctionDef)
    returns = function.node.returns
    ending = f" -> {format_hint(returns)}" if returns else ""
    decorators = "".join(
        f"@{name}\n"
        for name in map(ast.unparse, function.node.decorator_list)
        if name in ("classmethod", "staticmethod")
    )
    return decorators + _lay_out_call(function.name, _list_parameters(function), ending)


def _format_constructor(definition: Definition) -> str:
    """Return how a class is called or, if it has no constructor, how it is declared."""
    assert isinstance(definition.node, ast.ClassDef)
    members = definition.collect_members()
    if "__init__" in members:
        return _lay_out_call(definition.name, _list_parameters(members["__init__"]))
    decorators = " ".join(map(ast.unparse, definition.node.decorator_list))
    if "dataclass" not in decorators and "NamedTuple" not in definition.base_names:
        bases = f"({', '.join(definition.base_names)})" if definition.base_names else ""
        return f"class {definition.name}{bases}"

    parameters = ["*"] if "kw_only=True" in decorators else []
    for name, member in members.items():
        if not isinstance(member.node, ast.AnnAssign):
            continue
        hint = format_hint(member.node.annotation)
        if hint.endswith("KW_ONLY"):
            parameters.append("*")
        elif not name.startswith("_") and not hint.startswith("ClassVar"):
            parameter = ast.arg(name, member.node.annotation)
            parameters.append(_format_parameter(parameter, member.value, member.module))
    return _lay_out_call(definition.name, parameters)


def _list_parameters(function: Definition) -> list[str]:
    """Return a function's parameters as they are written, without `self` or `cls`."""
    assert isinstance(function.node, ast.FunctionDef)
    arguments = function.node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    missing_defaults = [None] * (len(positional) - len(arguments.defaults))
    parameters = [
        _format_parameter(parameter, default, function.module)
        for parameter, default in zip(
            positional, [*missing_defaults, *arguments.defaults], strict=True
        )
        if parameter.arg not in ("self", "cls")
    ]
    if arguments.vararg:
        parameters.append("*" + _format_parameter(arguments.vararg, None, function.module))
    elif arguments.kwonlyargs:
        parameters.append("*")
    for parameter, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(_format_parameter(parameter, default, function.module))
    if arguments.kwarg:
        parameters.append("**" + _format_parameter(arguments.kwarg, None, function.module))
    return parameters


def _format_parameter(parameter: ast.arg, default: ast.expr | None, module: Module) -> str:
    text = parameter.arg
    if parameter.annotation:
        text += f": {format_hint(parameter.annotation)}"
    if default:
        text += f" = {format_default(default, module)}"
    return text


def _lay_out_call(name: str, parameters: list[str], ending: str = "") -> str:
    """Return a signature on one line if it fits, and otherwise with a line for each parameter."""
    one_line = f"{name}({', '.join(parameters)}){ending}"
    if len(one_line) <= _MAX_SIGNATURE_WIDTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){ending}"])
