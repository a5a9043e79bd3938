"""This module builds the flags that commands share, and decides how help lists them.

The flags of the packing options are generated from their declarations in `defrag.options`, so the
command line and the Python API always have the same names, defaults and descriptions.
"""

from collections.abc import Callable
from typing import Any

import click

from defrag import options
from defrag.options import Option
from defrag.settings import collect_options
from defrag.support.errors import format_flag

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

# Flags that several commands share

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
tokenizer_flag = click.option(
    "--tokenizer",
    metavar="NAME",
    help="Use this tokenizer: a Hugging Face name, a path, or 'bytes'. If an input is a packed "
    "folder, the default is that folder's tokenizer.",
)
workers_flag = click.option(
    "--workers", type=int, metavar="N", help="Use N cores. By default, all of them are used."
)
scheduler_flag = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask or Ray cluster at this address, or with 'auto' on this machine's Ray "
    "cluster. Its workers must share a file system.",
)
work_flag = click.option(
    "--work",
    metavar="DIR",
    help="If the output is a URL, build it in this local folder. The default is in the cache.",
)


def split_at_commas(
    context: click.Context, flag: click.Parameter, values: tuple[str, ...]
) -> list[str]:
    """Return the names that a flag lists, so that `-x a,b -x c` gives a, b and c.

    Pass this function as the `callback` of a flag that may be repeated.
    """
    return [name.strip() for value in values for name in value.split(",")]


# Flags that are generated from the declared options


def option_flags(group: type) -> Decorator:
    """Return a decorator that adds a flag for each option of a TypedDict in `defrag.options`."""

    def add_flags(callback: Callback) -> Callback:
        # Decorators apply from the bottom up, so the first option must be added last.
        for name, option in reversed(collect_options(group).items()):
            add_flag = _build_flag(name, option)
            callback = add_flag(callback)
        return callback

    return add_flags


def _build_flag(name: str, option: Option) -> Decorator:
    """Return the decorator that adds one declared option's flag to a command."""
    spelling = format_flag(name)
    if option.value_type is bool:
        if option.default is None:
            # The data decides by default, so the user needs a way to say both yes and no.
            spelling += "/" + format_flag(f"no_{name}")
        return click.option(spelling, is_flag=True, default=option.default, help=option.help_text)

    value_type: Any
    if option.choices:
        value_type = click.Choice(option.choices)
        metavar = None
    elif option.value_type in (int, float) and not option.counted_unit:
        value_type = option.value_type
        metavar = "N"
    else:
        # The API parses all other values itself, such as the count 10B.
        value_type = str
        metavar = option.metavar
    return click.option(
        spelling,
        type=value_type,
        default=option.default,
        multiple=option.is_repeatable,
        metavar=metavar,
        help=option.help_text,
    )


# Help

#: Each title of a long help page has the names of its flags. A flag stands under the first title that
#: lists it, and under "Other" if none does.
_HELP_SECTIONS = {
    "Everyday": [
        "output",
        "tokenizer",
        "chunk_size",
        "text_field",
        "strategy",
        "strategies",
        "retriever",
        "retrievers",
        "overwrite",
    ],
    "Measuring": [
        "seeds",
        "sweep",
        "sample",
        "score_all",
        "topic_field",
        "with_links",
        "model",
        "model_documents",
        "attention",
        "html",
        "csv",
        "plot",
    ],
    "The trial": ["minutes", "tokens", "step_tokens", "learning_rate", "relatives", "device"],
    "Finding and reading input": [*collect_options(options.ReadOptions)],
    "From records to tokens": [*collect_options(options.TokenizeOptions)],
    "Laying out code": [*collect_options(options.LayoutOptions)],
    "Choosing documents": [*collect_options(options.ChoiceOptions), "epochs", "config", "dry_run"],
    "Your own links and sets": ["link_field", "related_by", "keep_together", "order_by", "within"],
    "Dense retrieval": ["embedding_model", "embedding_tokens", "embedding_device", "embeddings"],
    "Filling chunks": [*collect_options(options.PlanOptions)],
    "What the folder holds": [
        *collect_options(options.WriteOptions),
        *collect_options(options.SplitOptions),
    ],
    "Large runs": [*collect_options(options.RouteOptions), "workers", "scheduler", "work"],
}


class SectionedCommand(click.Command):
    """A command with so many flags that its help groups them by purpose."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        unlisted_rows = self._collect_help_rows(ctx)
        sections = {**_HELP_SECTIONS, "Other": list(unlisted_rows)}
        for title, names in sections.items():
            rows = [unlisted_rows.pop(name) for name in names if name in unlisted_rows]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _collect_help_rows(self, context: click.Context) -> dict[str, tuple[str, str]]:
        """Return each flag's spelling and description, by the name of its parameter."""
        rows = {}
        for parameter in self.get_params(context):
            if not isinstance(parameter, click.Option):
                continue
            row = parameter.get_help_record(context)
            if row and parameter.name:
                rows[parameter.name] = row
        return rows
