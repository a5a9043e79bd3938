"""Tables of strategies and formats. An entry is declared once, in the file that implements it."""

import importlib
import pkgutil
from typing import Any, TypeVar, get_args

T = TypeVar("T")


def table_of(package: str, kind: type[T], names: Any) -> dict[str, T]:
    """The `kind`s that the package's modules declare, for each of the `Literal` names."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    values = (v for module in modules for v in vars(importlib.import_module(module.name)).values())
    found = {vars(value)["name"]: value for value in values if isinstance(value, kind)}
    return {name: found[name] for name in get_args(names)}
