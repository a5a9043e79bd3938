"""This module turns help texts and docstrings into Markdown that GitHub and MkDocs render alike."""

import re
import textwrap
from collections.abc import Iterable

WIDTH = 115

#: The parts of a text that are shown as code. Markdown would otherwise take some of them for markup.
_CODE = re.compile(
    r"""
    `(?P<marked>[^`]+)`
    | (?<!\w)'(?P<quoted>[^'\s]*[<*{\\][^'\s]*)'(?!\w)
    | (?P<flag>(?<![\w-])--[a-z][a-z-]*)
    | (?P<tag><[^\s<>]+>)
    | (?P<placeholder>\{\w+\})
    | (?P<dunder>\b__\w+__\b)
    """,
    re.VERBOSE,
)
#: An indented line of a docstring that starts the description of one or several names.
_ITEM = re.compile(r" {4}(?P<names>\*{0,2}\w+(?:, \w+)*): (?P<text>.*)")
#: The headings of a docstring's sections, and what the page calls them.
_SECTION_TITLES = {"Args:": "Parameters:", "Attributes:": "Attributes:"}


def mark_code(text: str) -> str:
    """Return a text on one line, with its flags, templates and special tokens marked as code."""
    return _CODE.sub(lambda match: f"`{match[match.lastgroup or 0]}`", " ".join(text.split()))


def wrap(text: str, first_indent: str = "", indent: str = "") -> str:
    """Wrap Markdown, without starting a line with a word that would begin a list or a heading."""
    # textwrap does not break a line at a no-break space.
    protected = re.sub(r" (?=(?:[-+*>#]+|\d+[.)])(?: |$))", "\N{NO-BREAK SPACE}", text)
    wrapped = textwrap.fill(
        protected,
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace("\N{NO-BREAK SPACE}", " ")


def paragraph(text: str) -> str:
    """Return plain text as a paragraph."""
    return wrap(mark_code(text))


def bullets(items: Iterable[str]) -> str:
    """Return a list whose items are already Markdown."""
    return "\n".join(wrap(item, "- ", "  ") for item in items)


def text_block(text: str) -> str:
    """Return a fenced block that the tests of the manual do not run."""
    return f"```text\n{text}\n```"


def link(label: str, heading: str) -> str:
    """Return a link to a heading on the same page."""
    anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
    return f"[{label}](#{anchor})"


def convert_docstring(docstring: str) -> list[str]:
    """Return the blocks of a dedented docstring. Indented lines become a list or a fenced block."""
    blocks = []
    for section in docstring.split("\n\n"):
        lines = section.splitlines()
        # click's mark for a paragraph that must not be wrapped is a line with only a backspace.
        prose = [line for line in lines if not line.startswith((" ", "\b"))]
        indented = [line for line in lines if line.startswith(" ")]
        if prose:
            text = " ".join(prose)
            blocks.append(paragraph(_SECTION_TITLES.get(text, text)))
        if indented and _ITEM.match(indented[0]):
            blocks.append(bullets(_convert_items(indented)))
        elif indented:
            blocks.append(text_block(textwrap.dedent("\n".join(indented))))
    return blocks


def _convert_items(lines: list[str]) -> list[str]:
    """Return an item for each "name: description", whose description may go on over several lines."""
    items = []
    for line in lines:
        match = _ITEM.match(line)
        if match:
            names = ", ".join(f"`{name}`" for name in match["names"].split(", "))
            items.append(f"{names}: {match['text']}")
        else:
            items[-1] += line
    return [mark_code(item) for item in items]
