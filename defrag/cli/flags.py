"""This module builds the flags that commands share, and decides how help lists them.

The flags of the packing options are generated from their declarations in `defrag.options`, so the
command line and the Python API always have the same names, defaults and descriptions.

A flag that several commands have means the same in each. Its help starts with one shared sentence, and
a command that uses the flag in its own way says so in the sentences that follow.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from defrag import options
from defrag.options import Option
from defrag.settings import OPTIONS, collect_options
from defrag.support.errors import format_flag

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

# Flags that several commands share

#: The first sentence of each shared flag's help. For a packing option, `defrag.options` has it.
_SHARED_MEANINGS = {
    "--attention": "Say which earlier tokens a token may attend to: those of its 'group' of related "
    "documents, of its own 'document', or of its whole 'chunk'.",
    "--chunk-size": "Make every chunk (training sequence) N tokens long.",
    "--config": "Read this recipe, a TOML file that holds the inputs and options for `defrag pack`.",
    "--doc": "Select the document at this position in the input, counted from 0.",
    "--html": "Also write the result to this file as a web page.",
    "--id": "Select the document that has this id.",
    "--model": "Use this pretrained causal language model, given as a Hugging Face name or a path.",
    "--output": "Write the output to this path.",
    "--sample": "Use at most N records of the input, drawn at random.",
    "--seeds": "Repeat each run with N different seeds, counting up from --seed.",
    "--tokenizer": "Use this tokenizer, given as a Hugging Face name, a path, or 'bytes'.",
    "--work": "Keep temporary work files in this folder.",
}


def shared_flag(flag: str, *other_names: str, usage: str = "", **attributes: Any) -> Decorator:
    """Return `click.option` for a flag that several commands have.

    Its help is the flag's shared first sentence, followed by `usage`, which says how this command
    uses it.
    """
    if flag in _SHARED_MEANINGS:
        meaning = _SHARED_MEANINGS[flag]
    else:
        option = OPTIONS[flag.removeprefix("--").replace("-", "_")]
        meaning = option.help_text.partition(". ")[0].removesuffix(".") + "."
    return click.option(*other_names, flag, help=f"{meaning} {usage}".strip(), **attributes)


json_flag = click.option(
    "--json", "as_json", is_flag=True, help="Print the whole result as JSON instead of as text."
)
overwrite_flag = click.option(
    "--overwrite", is_flag=True, help="Replace the output if it already exists."
)
tokenizer_flag = shared_flag(
    "--tokenizer",
    metavar="NAME",
    usage="It is required, unless an input is a packed folder, whose tokenizer is then the default.",
)
workers_flag = click.option(
    "--workers", type=int, metavar="N", help="Use N CPU cores. By default, all of them are used."
)
scheduler_flag = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask or Ray cluster at this address. Pass 'auto' for the Ray cluster that this "
    "machine belongs to. All workers must share a file system.",
)
work_flag = shared_flag(
    "--work",
    metavar="DIR",
    usage="It applies only if the output is a URL, which is built here and then uploaded. The "
    "default is in defrag's cache folder.",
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


#: A list of choices that is longer than this many characters is given in the flag's description.
_MAX_CHOICES_WIDTH = 50


def list_choices(choices: Sequence[str]) -> str:
    """Return a sentence that lists a flag's choices, for when they are too many for its placeholder."""
    *others, last = (f"'{choice}'" for choice in choices)
    return f"The choices are {', '.join(others)} and {last}."


def _build_flag(name: str, option: Option) -> Decorator:
    """Return the decorator that adds one declared option's flag to a command."""
    spelling = format_flag(name)
    if option.value_type is bool:
        if option.default is None:
            # The data decides by default, so the user needs a way to say both yes and no.
            spelling += "/" + format_flag(f"no_{name}")
        return click.option(spelling, is_flag=True, default=option.default, help=option.help_text)

    help_text = option.help_text
    value_type: Any
    if option.choices:
        value_type = click.Choice(option.choices)
        metavar = None
        if len("|".join(option.choices)) > _MAX_CHOICES_WIDTH:
            metavar = "NAME"
            help_text += " " + list_choices(option.choices)
    elif option.value_type in (int, float) and not option.counted_unit:
        value_type = option.value_type
        metavar = option.metavar or "N"
    else:
        # The API parses all other values itself, such as the count 10B.
        value_type = str
        metavar = option.metavar or "FIELD"
    if option.is_repeatable:
        help_text += " You can repeat this flag."
    return click.option(
        spelling,
        type=value_type,
        default=option.default,
        multiple=option.is_repeatable,
        metavar=metavar,
        help=help_text,
    )


# Help

#: The parameters in each section of a long help page. These sections follow the command's own.
SHARED_SECTIONS = {
    "Finding and reading the input": [*collect_options(options.ReadOptions)],
    "Turning records into tokens": [*collect_options(options.TokenizeOptions)],
    "Choosing documents": [*collect_options(options.ChoiceOptions), "epochs"],
    "Holding out validation data": [*collect_options(options.SplitOptions)],
    "Grouping by your own fields": [
        "link_field",
        "related_by",
        "keep_together",
        "order_by",
        "within",
    ],
    "Retrieving with embeddings": [
        "embedding_model",
        "embedding_tokens",
        "embedding_device",
        "embeddings",
    ],
    "Filling chunks": [*collect_options(options.PlanOptions)],
    "Laying out source code": [*collect_options(options.LayoutOptions)],
    "Writing the folder": [*collect_options(options.WriteOptions)],
    "Large runs": [*collect_options(options.RouteOptions), "workers", "scheduler", "work"],
}


class SectionedCommand(click.Command):
    """A command with so many flags that its help groups them by purpose.

    `sections` maps the title of each of the command's own sections to the names of its parameters. A
    flag stands in the first section that lists it, and under "Other options" if none does.
    """

    def __init__(self, *args: Any, sections: Mapping[str, Sequence[str]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sections = {**sections, **SHARED_SECTIONS}

    def group_flags(self, context: click.Context) -> dict[str, list[click.Option]]:
        """Return the flags of each section that has any, by the section's title."""
        unlisted = {
            parameter.name: parameter
            for parameter in self.get_params(context)
            if isinstance(parameter, click.Option)
        }
        groups = {}
        for title, names in self.sections.items():
            groups[title] = [unlisted.pop(name) for name in names if name in unlisted]
        groups["Other options"] = list(unlisted.values())
        return {title: group for title, group in groups.items() if group}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in self.group_flags(ctx).items():
            rows = [flag.get_help_record(ctx) for flag in group]
            with formatter.section(title):
                formatter.write_dl([row for row in rows if row])
