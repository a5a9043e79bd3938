"""Let `help()` show what the types of a function's options and result declare."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NotRequired, TypeVar, get_args, get_origin, is_typeddict

from .options import Option

F = TypeVar("F", bound=Callable[..., Any])


def described(function: F) -> F:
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
