"""Flags that several commands share, most of them built from the table of settings."""

from collections.abc import Callable, Collection
from typing import Any

import click

from .._settings import Settings

Command = Callable[..., Any]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
workers = click.option("--workers", type=int, metavar="N", help="Cores to use. Default: all.")


def several(flag: str, name: str, default: str, text: str) -> Callable[[Command], Command]:
    """A flag that takes names separated by commas, and may be repeated."""

    def split(context: Any, option: Any, values: tuple[str, ...]) -> list[str]:
        return [part.strip() for value in values for part in value.split(",")]

    return click.option(
        flag,
        name,
        multiple=True,
        default=[default],
        callback=split,
        metavar="A,B",
        show_default=True,
        help=text,
    )


def packing(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """The inputs, the tokenizer, the chunk size, and a flag for each setting."""
    flags = [
        click.argument("inputs", nargs=-1, required=True, metavar="INPUT..."),
        click.option(
            "--tokenizer",
            required=True,
            metavar="NAME",
            help="A Hugging Face name, a path, or 'bytes'.",
        ),
        click.option(
            "--chunk-size", required=True, type=int, metavar="N", help="Tokens in a chunk."
        ),
    ]
    for setting in Settings.options():
        rules = setting.metadata
        if setting.name in without:
            continue
        if rules["kind"] is bool:
            form: dict[str, Any] = {"is_flag": True}
        else:
            kind = str if rules["kind"] is object else rules["kind"]
            form = {
                "type": click.Choice(rules["choices"]) if "choices" in rules else kind,
                "multiple": rules.get("many", False),
                "metavar": rules.get("metavar", "N" if kind in (int, float) else None),
                "default": setting.default,
                "show_default": setting.default not in (None, ()),
            }
        flags.append(
            click.option("--" + setting.name.replace("_", "-"), help=rules["help"], **form)
        )

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate
