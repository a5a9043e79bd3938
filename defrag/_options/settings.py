"""What follows from the declarations in `options.py`: the checked settings of a run, the text of
`help()`, and the strategy or format that a name stands for, in the file that implements it."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from types import UnionType
from typing import Any, Literal, NotRequired, TypeVar, Union, get_args, get_origin, is_typeddict

from .._support.errors import DefragError, checked, count_of, flag_of
from .options import ChoiceOptions, Need, Option, PackOptions, Stage

MAX_CHUNK_SIZE = 1 << 24
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _checked(name: str, option: Option, given: Mapping[str, Any]) -> Any:
    value, kind = given.get(name, option.default), option.kind
    if value is None and option.default is None:
        return None
    if option.repeats:
        if isinstance(value, Mapping):
            value = _assignments(value)
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(checked(name, one, kind=kind) for one in (value if is_several else [value]))
    value = count_of(name, value, option.counts) if option.counts else value
    return checked(name, value, kind=kind, choices=option.choices, low=option.low, high=option.high)


def _assignments(given: Mapping[str, Any]) -> list[str]:
    """TOML takes a key with a dot for a table."""
    found = []
    for key, own in given.items():
        found += (
            [f"{key}.{one}" for one in _assignments(own)]
            if isinstance(own, Mapping)
            else [f"{key}={own}"]
        )
    return found


def declared(options: type) -> dict[str, Option]:
    found = {}
    for name, annotated in options.__annotations__.items():
        hint, option = get_args(annotated)
        first, *others = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        form = get_origin(first)
        is_plain = isinstance(first, type) and not {int, float} & {*others}
        kind = str if form else first if is_plain else object
        choices = get_args(first) if form is Literal else ()
        found[name] = option._replace(kind=kind, choices=choices, repeats=form is Sequence)
    return found


OPTIONS = declared(PackOptions)


def refuse_unknown(name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = "".join(f"; did you mean {n!r}?" for n in get_close_matches(name, known, 1))
        raise DefragError(f"there is no option {name!r}{hint}")


def typed(name: str, value: object) -> object:
    """An option's value, from text where its flag would take that."""
    kind = OPTIONS[name].kind if name in OPTIONS else int
    if name in OPTIONS and OPTIONS[name].counts:
        return count_of(name, value, OPTIONS[name].counts)
    if not isinstance(value, str) or kind not in (int, float, bool):
        return value
    try:
        return {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError) as error:
        problem = f"must be of type {kind.__name__}, not {value!r}"
        raise DefragError(f"{flag_of(name)} {problem}") from error


@dataclass(frozen=True)
class Settings:
    """Every option has a value. A stage asks for its own part of them by its type."""

    chunk_size: int
    options: PackOptions

    @classmethod
    def of(cls, chunk_size: int, given: Mapping[str, object]) -> "Settings":
        for name in given:
            refuse_unknown(name, OPTIONS)
        found: Any = {name: _checked(name, option, given) for name, option in OPTIONS.items()}
        return cls(checked("chunk_size", chunk_size, kind=int, low=2, high=MAX_CHUNK_SIZE), found)

    @property
    def chooses(self) -> list[str]:
        """The options that are given to choose among the documents."""
        return [name for name in ChoiceOptions.__annotations__ if self.options.get(name)]

    def but(self, **changes: object) -> "Settings":
        return self.of(self.chunk_size, {**self.options, **changes})

    def spoiling(self, stage: Stage) -> dict[str, object]:
        return {n: v for n, v in self.options.items() if OPTIONS[n].spoils is stage}

    def needing(self, needs: Need) -> dict[str, object]:
        """The options that were given, and act on any of these."""
        given = {n: v for n, v in self.options.items() if v != OPTIONS[n].default}
        given = {
            n: v for n, v in given.items() if v != "" or n == "separator"
        }  # '' switches others off
        return {name: given[name] for name in given if OPTIONS[name].needs & needs}

    def refuse(self, lacking: Need, where: str) -> None:
        for name in self.needing(lacking):
            raise DefragError(f"{flag_of(name)} has no effect {where}")

    def without(self, lacking: Need) -> "Settings":
        return self.but(**{name: OPTIONS[name].default for name in self.needing(lacking)})

    def refuse_those_of_pack(self, caller: str) -> None:
        """For a caller that sees its input a part at a time."""
        self.refuse(Need.WHOLE_CORPUS, f"in {caller}; it needs `pack`")
        if str(self.options["embeddings"]).lower().endswith(".npy"):
            raise DefragError(f"a file of embeddings needs `pack`, not {caller}")


def table_of(package: str, kind: type[T], names: Any) -> dict[str, T]:
    """The `kind`s that the package's modules declare, for each of the `Literal` names."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    values = (v for module in modules for v in vars(importlib.import_module(module.name)).values())
    found = {vars(value)["name"]: value for value in values if isinstance(value, kind)}
    return {name: found[name] for name in get_args(names)}


def described(function: F) -> F:
    """Let `help()` show what the types of its options and result declare."""
    hints, parts = function.__annotations__, [inspect.cleandoc(function.__doc__ or "")]
    for title, name in (("Options", "options"), ("Result", "return")):
        if lines := list(_keys(hints.get(name), "    ")):
            parts.append("\n".join([f"{title}:", *lines]))
    function.__doc__ = "\n\n".join(parts)
    return function


def _keys(hint: Any, indent: str) -> Iterator[str]:
    """The described keys of each TypedDict within the hint."""
    for inner in get_args(hint):
        yield from _keys(inner, indent)
    for name, value in hint.__annotations__.items() if is_typeddict(hint) else ():
        kind, text = get_args(get_args(value)[0] if get_origin(value) is NotRequired else value)
        shown = re.sub(r"\b(\w+\.)+|ForwardRef\('|'\)", "", inspect.formatannotation(kind))
        if isinstance(text, Option):
            shown, text = f"{shown} = {text.default!r}", text.text
        yield f"{indent}{name} ({shown}): {text}"
        yield from _keys(kind, indent + "    ")
