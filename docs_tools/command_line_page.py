"""This module builds docs/reference/command-line.md from the commands' click declarations.

It formats each flag itself, because click's own help depends on its version and on the terminal.
"""

import inspect

import click

from defrag.cli.commands import commands
from defrag.cli.flags import SectionedCommand
from defrag.settings import OPTIONS
from docs_tools.markdown_text import bullets, convert_docstring, link, mark_code, text_block, wrap


def build() -> list[str]:
    """Return the page's blocks of Markdown."""
    names = commands.list_commands(click.Context(commands))
    summaries = []
    for name in names:
        summary = _get_description(commands.commands[name]).partition("\n")[0]
        summaries.append(f"{link(f'`{name}`', f'defrag {name}')}: {summary}")

    blocks = [
        "# Command-line reference",
        *convert_docstring(_get_description(commands)),
        wrap(
            "`defrag --version` prints the version. This page lists every command and its flags, and "
            "[Concepts](../concepts.md) explains the terms that they use."
        ),
        bullets(summaries),
    ]
    for name in names:
        blocks += _describe_command(name, commands.commands[name])
    return blocks


def group_flags(command: click.Command) -> dict[str, list[click.Option]]:
    """Return a command's flags by the sections of its help. --help itself is left out."""
    if isinstance(command, SectionedCommand):
        return command.group_flags(click.Context(command, help_option_names=[]))
    return {"Options": [flag for flag in command.params if isinstance(flag, click.Option)]}


def _get_description(command: click.Command) -> str:
    return inspect.cleandoc(command.help or "")


def _describe_command(name: str, command: click.Command) -> list[str]:
    """Return a command's section: its usage, its description and its flags."""
    arguments = [
        _spell_argument(parameter)
        for parameter in command.params
        if isinstance(parameter, click.Argument)
    ]
    blocks = [
        f"## defrag {name}",
        text_block(" ".join(["defrag", name, "[OPTIONS]", *arguments])),
        *convert_docstring(_get_description(command)),
    ]

    sections = group_flags(command)
    borrowed_lines = []
    for title, flags in sections.items():
        pack_title = _find_section_of_pack(flags)
        if name != "pack" and pack_title:
            spellings = ", ".join(
                f"`{spelling}`" for flag in flags for spelling in [*flag.opts, *flag.secondary_opts]
            )
            borrowed_lines.append(f"{link(title, f'pack: {pack_title}')}: {spellings}.")
        elif flags:
            blocks.append(f"### {name}: {title}" if len(sections) > 1 else f"{title}:")
            blocks.append(bullets(map(_describe_flag, flags)))
    if borrowed_lines:
        blocks += [
            f"### {name}: Options shared with pack",
            "These options work as they do in `defrag pack`. Each link leads to their descriptions.",
            bullets(borrowed_lines),
        ]
    return blocks


def _find_section_of_pack(flags: list[click.Option]) -> str | None:
    """Return the title of the section of `pack` that has all these packing options, if one does."""
    if not any(flag.name in OPTIONS for flag in flags):
        return None
    descriptions = set(map(_describe_flag, flags))
    for title, pack_flags in group_flags(commands.commands["pack"]).items():
        if descriptions <= set(map(_describe_flag, pack_flags)):
            return title
    return None


def _spell_argument(argument: click.Argument) -> str:
    if argument.metavar:
        return argument.metavar
    placeholder = str(argument.name).upper()
    return placeholder if argument.required else f"[{placeholder}]"


def _describe_flag(flag: click.Option) -> str:
    """Return a flag's spelling, its help, and its default if the help does not put that in words."""
    spelling = ", ".join(sorted([*flag.opts, *flag.secondary_opts], key=len))
    if flag.metavar:
        spelling += f" {flag.metavar}"
    elif isinstance(flag.type, click.Choice):
        spelling += " " + "|".join(flag.type.choices)

    sentences = [mark_code(flag.help or "")]
    default = flag.default
    if isinstance(default, list):
        default = ",".join(default)
    if flag.required:
        sentences.append("It is required.")
    elif not flag.is_flag and isinstance(default, str | int | float):
        sentences.append(f"The default is `{default}`.")
    return f"`{spelling}`: {' '.join(sentences)}"
