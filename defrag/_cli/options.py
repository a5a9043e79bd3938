"""Flags that several commands share, most of them built from the table of settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from .._core.errors import flag_of
from .._core.settings import declared

Command = Callable[..., Any]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
workers = click.option("--workers", type=int, metavar="N", help="Cores to use. Default: all.")


def several(flag: str, name: str, default: str, text: str) -> Callable[[Command], Command]:
    """A flag that takes names separated by commas, and may be repeated."""

    def split(context: Any, option: Any, values: tuple[str, ...]) -> list[str]:
        return [part.strip() for value in values for part in value.split(",")]

    listed = partial(click.option, multiple=True, callback=split, metavar="A,B")
    return listed(flag, name, default=[default], help=text)


def packing(options: type) -> Callable[[Command], Command]:
    """The inputs, the tokenizer, the chunk size, and a flag for each setting."""
    required, names = (
        partial(click.option, required=True),
        "A Hugging Face name, a path, or 'bytes'.",
    )
    flags = [
        click.argument("inputs", nargs=-1, required=True, metavar="INPUT..."),
        required("--tokenizer", metavar="NAME", help=names),
        required("--chunk-size", type=int, metavar="N", help="Tokens in a chunk."),
    ]
    for name, (option, kind, choices, repeats) in declared(options).items():
        form: dict[str, Any] = {
            "type": click.Choice(choices) if choices else str if kind is object else kind,
            "multiple": repeats,
            "metavar": "N" if kind in (int, float) else option.metavar,
            "default": option.default,
        }
        form = {"is_flag": True} if kind is bool else form
        flags.append(click.option(flag_of(name), help=option.text, **form))

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate
