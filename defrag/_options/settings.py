"""From the options that a user gave to the checked and complete options of each stage, and from
the name of a strategy or a format to the one declaration of it, in the file that implements it."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from .._support.errors import DefragError, checked
from .options import (
    Option,
    PlanOptions,
    ReadOptions,
    RouteOptions,
    SplitOptions,
    TokenizeOptions,
    WriteOptions,
)

MAX_CHUNK_SIZE = 1 << 24
T = TypeVar("T")


class Declared(NamedTuple):
    """An option, with what its type says."""

    option: Option
    #: `object` where several types will do.
    kind: type
    choices: tuple[str, ...]
    repeats: bool

    def check(self, name: str, value: Any) -> Any:
        if value is None and self.option.default is None:
            return None
        if self.repeats:
            values = [value] if isinstance(value, str) else value
            return tuple(checked(name, one, kind=self.kind) for one in values)
        low, high = self.option.low, self.option.high
        return checked(name, value, kind=self.kind, choices=self.choices, low=low, high=high)


def declared(options: type) -> dict[str, Declared]:
    found = {}
    for name, annotated in options.__annotations__.items():
        hint, option = get_args(annotated)
        first, *others = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        form = get_origin(first)
        kind = (
            str
            if form
            else first
            if isinstance(first, type) and not {int, float} & {*others}
            else object
        )
        choices = get_args(first) if form is Literal else ()
        found[name] = Declared(option, kind, choices, form is Sequence)
    return found


@dataclass(frozen=True)
class Settings:
    """Each stage is handed its own part."""

    chunk_size: int
    read: ReadOptions
    tokenize: TokenizeOptions
    route: RouteOptions
    plan: PlanOptions
    write: WriteOptions
    split: SplitOptions

    @classmethod
    def of(cls, chunk_size: int, given: Mapping[str, object]) -> "Settings":
        groups = ReadOptions, TokenizeOptions, RouteOptions, PlanOptions, WriteOptions, SplitOptions
        known = [name for group in groups for name in group.__annotations__]
        for name in given.keys() - known:
            hint = "".join(f"; did you mean {n!r}?" for n in get_close_matches(name, known, 1))
            raise DefragError(f"there is no option {name!r}{hint}")
        stages: list[Any] = [
            {n: d.check(n, given.get(n, d.option.default)) for n, d in declared(group).items()}
            for group in groups
        ]
        return cls(checked("chunk_size", chunk_size, kind=int, low=2, high=MAX_CHUNK_SIZE), *stages)

    def options(self) -> dict[str, object]:
        return {**self.plan, **self.route, **self.read, **self.tokenize, **self.write, **self.split}

    def but(self, **changes: object) -> "Settings":
        return self.of(self.chunk_size, self.options() | changes)

    def refuse_those_of_pack(self, caller: str) -> None:
        """For a caller that sees its input a part at a time."""
        by_file = str(self.plan["embeddings"]).lower().endswith(".npy")
        if self.plan["drop_last"] or by_file or any(self.split.values()):
            raise DefragError(
                f"drop_last, validation and a file of embeddings need `pack`, not {caller}"
            )

    def pad_id(self, eos_id: int) -> int:
        return eos_id if self.write["pad_id"] is None else self.write["pad_id"]


def table_of(package: str, kind: type[T], names: Any) -> dict[str, T]:
    """The `kind`s that the package's modules declare, for each of the `Literal` names."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    values = (v for module in modules for v in vars(importlib.import_module(module.name)).values())
    found = {vars(value)["name"]: value for value in values if isinstance(value, kind)}
    return {name: found[name] for name in get_args(names)}
