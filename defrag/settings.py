"""This module checks the values that users give for the options that `options.py` declares.

`Settings` holds the checked values of one run. The text of `help()` is derived here too.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from types import UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    is_typeddict,
)

from defrag.options import (
    MAX_CHUNK_SIZE,
    SOURCE_OPTION_GROUPS,
    WHOLE_RUN_OPTIONS,
    ChoiceOptions,
    LayoutOptions,
    Need,
    Option,
    PackOptions,
    PathString,
    Stage,
)
from defrag.support.errors import DefragError, check_value, format_flag, parse_count

F = TypeVar("F", bound=Callable[..., Any])


def collect_options(group: type) -> dict[str, Option]:
    """Return the options of a TypedDict of `defrag.options` by name, each completed from its Python type."""
    options = {}
    for name, annotation in group.__annotations__.items():
        hint, option = get_args(annotation)
        options[name] = _complete_from_type(option, hint)
    return options


def _complete_from_type(option: Option, hint: Any) -> Option:
    """Return the option with `value_type`, `choices` and `is_repeatable` set from its type hint.

    Of a union, the first member decides.
    """
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    first, *others = members
    if get_origin(first) is Literal:
        return option._replace(value_type=str, choices=get_args(first))
    if get_origin(first) is Sequence:
        return option._replace(value_type=str, is_repeatable=True)
    may_also_be_number = int in others or float in others
    if isinstance(first, type) and not may_also_be_number:
        return option._replace(value_type=first)
    return option._replace(value_type=object)


#: Every option, by name.
OPTIONS = collect_options(PackOptions)
#: A layout also reads these options while tokenizing, for its cuts and for the repository's name.
LAYOUT_INPUTS = ("seed", "keep_together")
#: The names of the options that a named source may have for itself.
SOURCE_OPTIONS = [
    name
    for group in SOURCE_OPTION_GROUPS
    for name in group.__annotations__
    if name not in WHOLE_RUN_OPTIONS
]


class NamedSource(NamedTuple):
    """One `[[source]]` table of a recipe, after `read/named_sources.py` has checked it."""

    name: str
    inputs: Sequence[PathString]
    share: float | None
    #: The options that the table gives.
    options: Mapping[str, object]
    #: The options for which it does not take the run's value as a default.
    overridden: frozenset[str]
    #: Its own options together with the defaults.
    settings: "Settings"
    #: The share that is held out of it, which may be 0, or None if that is the run's.
    validation_share: float | None = None


@dataclass(frozen=True)
class Settings:
    """The checked settings of one run: the chunk size, and a value for every option."""

    chunk_size: int
    options: PackOptions
    #: The run's named sources, if it has any, and the settings that the user gave outside them.
    sources: Sequence[NamedSource] = ()
    defaults: "Settings | None" = None

    @classmethod
    def from_options(cls, chunk_size: int, options: Mapping[str, object]) -> "Settings":
        """Check the options that a user gave, and give all others their defaults."""
        for name in options:
            check_option_name(name, OPTIONS)
        values = {
            name: _check_option(name, option, options.get(name, option.default))
            for name, option in OPTIONS.items()
        }
        chunk_size = check_value("chunk_size", chunk_size, kind=int, low=2, high=MAX_CHUNK_SIZE)
        return cls(chunk_size, cast(PackOptions, values))

    def with_options(self, **changes: object) -> "Settings":
        """Return a copy with these options changed, and checked again."""
        changed = self.from_options(self.chunk_size, {**self.options, **changes})
        return replace(self, options=changed.options)

    @property
    def selection_options(self) -> list[str]:
        """The names of the filter, deduplication and mix options that are in use."""
        return [name for name in ChoiceOptions.__annotations__ if self.options.get(name)]

    @property
    def epochs(self) -> int:
        """The number of passes over the chosen documents."""
        return self.options["epochs"] or 1

    @property
    def has_layout(self) -> bool:
        """Whether a repository format or fill-in-the-middle is switched on."""
        repo_options = ("repo_format", "repo_header", "repo_separator")
        has_repo_format = any(self.options.get(name) is not None for name in repo_options)
        return has_repo_format or bool(self.options["fim"])

    def check_fim_options(self) -> None:
        """Raise an error if an option that refines --fim is given where there is no --fim."""
        of_sources = [source.settings for source in self.sources] or [self]
        for name in ("fim_order", "fim_tokens"):
            is_idle = any(
                source.options.get(name) and source.settings.options["fim"] is None
                for source in self.sources
            )
            if self.options.get(name) and all(one.options["fim"] is None for one in of_sources):
                is_idle = True
            if is_idle:
                raise DefragError(
                    f"{format_flag(name)} has no effect without --fim. Add --fim, or leave it out."
                )

    @property
    def recorded_options(self) -> dict[str, object]:
        """The options that describe the run. Those of a layout count only if it has one."""
        omitted = () if self.has_layout else LayoutOptions.__annotations__
        return {name: value for name, value in self.options.items() if name not in omitted}

    def options_that_invalidate(self, stage: Stage) -> dict[str, object]:
        """Return the values of the options for which this is the first stage that they invalidate."""
        read_by_layout = LAYOUT_INPUTS if self.has_layout and stage is Stage.TOKENS else ()
        return {
            name: value
            for name, value in self.recorded_options.items()
            if OPTIONS[name].invalidates is stage or name in read_by_layout
        }

    def options_that_need(self, needs: Need) -> dict[str, object]:
        """Return the values of the options that are not at their default and have any of these needs."""
        in_use = {}
        for name, value in self.options.items():
            option = OPTIONS[name]
            # An empty string switches an option off, but as a separator it means a blank line.
            is_switched_off = value == "" and name != "separator"
            if value != option.default and not is_switched_off and option.needs & needs:
                in_use[name] = value
        return in_use

    def reset_options_that_need(self, lacking: Need) -> "Settings":
        """Return a copy in which the options that have any of these needs are at their defaults."""
        defaults = {name: OPTIONS[name].default for name in self.options_that_need(lacking)}
        return self.with_options(**defaults)

    def reject_options_that_need(
        self, lacking: Need, where: str, advice: str = "Leave this option out."
    ) -> None:
        """Raise an error if an option is in use that needs something which this run is `lacking`.

        `where` ends the sentence "--flag has no effect ...", as in "on plain documents", and `advice`
        is the sentence that follows it.
        """
        useless = list(self.options_that_need(lacking))
        if useless:
            raise DefragError(f"{format_flag(useless[0])} has no effect {where}. {advice}")

    def reject_whole_corpus_options(self, caller: str) -> None:
        """Raise an error if an option needs the whole corpus, which `caller` sees only in parts."""
        self.reject_options_that_need(
            Need.WHOLE_CORPUS,
            f"in {caller}, which never sees the whole corpus at once",
            advice="This option needs `pack`, so run that first or leave the option out.",
        )
        # The rows of such a file are found by a record's position in the whole corpus.
        if str(self.options["embeddings"]).lower().endswith(".npy"):
            raise DefragError(
                f"A file of embeddings needs `pack`, and cannot be used in {caller}. Store each "
                "embedding in a field of its record, and name that field in --embeddings."
            )


def check_option_name(name: str, known: Collection[str]) -> None:
    """Raise an error, which suggests the closest of the known names, unless `name` is among them."""
    if name in known:
        return
    close_names = get_close_matches(name, known, n=1)
    if close_names:
        raise DefragError(f"There is no option {name!r}; did you mean {close_names[0]!r}?")
    raise DefragError(f"There is no option {name!r}. `defrag pack --help` lists the options.")


def parse_option_value(name: str, value: object) -> object:
    """Convert a value that is given as text to its option's type, as the option's flag would.

    Any other value is returned as it is. A name that is no option, such as "chunk_size", is taken
    for that of an integer.
    """
    option = OPTIONS.get(name)
    if option and option.counted_unit:
        return parse_count(name, value, option.counted_unit)
    kind = option.value_type if option else int
    if not isinstance(value, str) or kind not in (int, float, bool):
        return value
    try:
        if kind is bool:
            return {"true": True, "false": False}[value.lower()]
        return kind(value)
    except (KeyError, ValueError) as error:
        raise DefragError(
            f"{format_flag(name)} must be of type {kind.__name__}, not {value!r}."
        ) from error


def _check_option(name: str, option: Option, value: Any) -> Any:
    """Return an option's value in its standard form, or raise an error that says what is wrong."""
    if value is None and option.default is None:
        return None
    if option.is_repeatable:
        return tuple(check_value(name, item, kind=option.value_type) for item in _as_items(value))
    if option.counted_unit:
        value = parse_count(name, value, option.counted_unit)
    return check_value(
        name,
        value,
        kind=option.value_type,
        choices=option.choices,
        low=option.minimum,
        high=option.maximum,
    )


def _as_items(value: object) -> Iterable[object]:
    """Return the items of a repeatable option, which may be given as one, several or a mapping."""
    if isinstance(value, Mapping):
        return _flatten_to_assignments(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return value
    return [value]


def _flatten_to_assignments(mapping: Mapping[str, Any]) -> list[str]:
    """Return "key=value" for each item. The keys of nested mappings are joined with dots.

    TOML reads `web.jsonl = 0.4` as {"web": {"jsonl": 0.4}}, and this gives the name back.
    """
    assignments: list[str] = []
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            assignments.extend(f"{key}.{nested}" for nested in _flatten_to_assignments(value))
        else:
            assignments.append(f"{key}={value}")
    return assignments


# The text of help()


def document_options_and_result(function: F) -> F:
    """Append to a function's docstring the keys that the TypedDicts of its signature describe.

    Those of `**options` are listed under "Options", and those of the return type under "Result".
    """
    sections = [inspect.cleandoc(function.__doc__ or "")]
    for title, parameter in (("Options", "options"), ("Result", "return")):
        lines = list(_describe_keys(function.__annotations__.get(parameter), indent="    "))
        if lines:
            sections.append("\n".join([f"{title}:", *lines]))
    function.__doc__ = "\n\n".join(sections)
    return function


def _describe_keys(hint: Any, indent: str) -> Iterator[str]:
    """Yield a line for each key of each TypedDict within a type hint. Nested ones are indented.

    Every key must be `Annotated` with a description or an `Option`.
    """
    for argument in get_args(hint):
        yield from _describe_keys(argument, indent)
    if not is_typeddict(hint):
        return
    for name, annotation in hint.__annotations__.items():
        if get_origin(annotation) is NotRequired:
            (annotation,) = get_args(annotation)
        value_type, description = get_args(annotation)
        type_name = _format_type(value_type)
        if isinstance(description, Option):
            yield f"{indent}{name} ({type_name} = {description.default!r}): {description.help_text}"
        else:
            yield f"{indent}{name} ({type_name}): {description}"
        yield from _describe_keys(value_type, indent + "    ")


def _format_type(hint: Any) -> str:
    """Return a type hint as a reader would write it, without module names or ForwardRef."""
    return re.sub(r"\b(\w+\.)+|ForwardRef\('|'\)", "", inspect.formatannotation(hint))
