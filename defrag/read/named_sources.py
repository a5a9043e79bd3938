"""The `[[source]]` tables of a recipe: inputs that have a name, a share and options of their own.

`add_sources` checks the tables, and gives each source its own `Settings`, under which its files are
found and tokenized. The stages after that see one corpus, under the run's settings. Those name a
*merged field* wherever the sources may differ, which `tokenize/by_source.py` fills in for each.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from defrag.documents.constraints import CONSTRAINT_OPTIONS
from defrag.folder.lineage import parse_share
from defrag.options import PathString
from defrag.read.inputs import (
    announce_sources,
    check_options_apply,
    find_sources,
    open_packed_inputs,
)
from defrag.read.listing import resolve_links
from defrag.read.sources import ReadContext, Source
from defrag.settings import OPTIONS, SOURCE_OPTIONS, NamedSource, Settings, check_option_name
from defrag.support.errors import DefragError, format_flag, redact_url
from defrag.support.workers import Workers

#: The merged field that holds the name of each document's source. The mix goes by it.
SOURCE_NAME_FIELD = "<source name>"
#: For each grouping option, the merged field that holds the values of each source's own field.
MERGED_FIELDS = {option: f"<{option}>" for option in CONSTRAINT_OPTIONS if option in SOURCE_OPTIONS}

_TABLE_KEYS = ("name", "inputs", "share")
_NAME_PATTERN = re.compile(r"\w[\w .+-]*(?<! )")
#: A source that gives one option of such a pair does not take the other as a default.
_ALTERNATIVES = (("text_field", "text_template"), ("control_token", "allow_control_tokens"))


@contextmanager
def blame_source(name: str) -> Iterator[None]:
    """Put the source's name before the message of any error that is the user's to correct."""
    try:
        yield
    except DefragError as error:
        raise DefragError(f"In source {name!r}: {error}") from error


def add_sources(settings: Settings, tables: Sequence[Mapping[str, Any]]) -> Settings:
    """Return the settings of a run that packs these sources, with `settings` as their defaults."""
    is_list = isinstance(tables, list | tuple)
    if not is_list or not tables or not all(isinstance(table, Mapping) for table in tables):
        raise DefragError(
            "The sources must be a list of tables (dicts in Python), each with a name and its "
            "inputs."
        )
    sources: list[NamedSource] = []
    for number, table in enumerate(tables, 1):
        name = table.get("name")
        if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
            for key in table:
                check_option_name(key, {*OPTIONS, *_TABLE_KEYS})
            raise DefragError(
                f"Source number {number} needs a name of letters, digits, dots and dashes, such as "
                f"'wiki', but has {name!r}."
            )
        if any(name == earlier.name for earlier in sources):
            raise DefragError(f"Two sources are named {name!r}. Give each a name of its own.")
        with blame_source(name):
            sources.append(_parse_table(table, settings))

    changes = _mix_sources(sources, settings)
    for option, merged_field in MERGED_FIELDS.items():
        is_used = any(source.settings.options.get(option) for source in sources)
        changes[option] = merged_field if is_used else None
    for option in _list_defaults(settings):
        if all(option in source.overridden for source in sources):
            raise DefragError(
                f"{format_flag(option)} has no effect, since every source overrides it. "
                "Change it in the sources' tables."
            )
    return replace(settings.with_options(**changes), sources=tuple(sources), defaults=settings)


def _parse_table(table: Mapping[str, Any], defaults: Settings) -> NamedSource:
    """Check the keys and values of one source's table."""
    options = {key: value for key, value in table.items() if key not in _TABLE_KEYS}
    for key in options:
        check_option_name(key, {*OPTIONS, *_TABLE_KEYS, "tokenizer", "chunk_size", "output"})
        if key not in SOURCE_OPTIONS:
            raise DefragError(
                f"The option {key} applies to the whole run, so give it outside the sources. In a "
                "recipe, write it above the first [[source]]."
            )
    if "validation" in options:
        if options["validation"] != "none" and parse_share(options["validation"]) is None:
            raise DefragError(
                "The value of validation must be a share such as 10%, or 'none', not "
                f"{options['validation']!r}."
            )
        if defaults.options["validation"] is None:
            raise DefragError(
                "This source sets its own validation share, so the run needs --validation too. "
                "Pass it to say how much of the other sources to hold out."
            )
    # TOML has no null, so `false` switches a default off.
    for key, value in options.items():
        if value is False and OPTIONS[key].value_type is not bool:
            options[key] = OPTIONS[key].default

    inputs = table.get("inputs")
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    is_list = isinstance(inputs, list | tuple)
    if not inputs or not is_list or not all(isinstance(x, str | os.PathLike) for x in inputs):
        raise DefragError(
            f"The value of inputs must be a list of paths, globs or URLs, not {inputs!r:.60}."
        )
    paths = tuple(PathString(os.fspath(path)) for path in inputs)
    for folder in open_packed_inputs(paths):
        raise DefragError(
            f"{folder.path} is a packed folder, which cannot be a source's input. Name the files "
            "that it was packed from, or mix packed folders with --mix input."
        )

    share = None
    if table.get("share") is not None:
        share = parse_share(table["share"], may_be_whole=True)
        if share is None:
            raise DefragError(
                "The value of share must be a fraction such as 0.3 or '30%', not "
                f"{table['share']!r}."
            )

    cleared: dict[str, object] = {}
    for pair in _ALTERNATIVES:
        if any(map(options.get, pair)):
            cleared |= {name: OPTIONS[name].default for name in pair}
    settings = defaults.with_options(**cleared | options)
    given = {name: settings.options.get(name) for name in options}
    held_out = (
        0.0 if options.get("validation") == "none" else parse_share(options.get("validation"))
    )
    overridden = frozenset(cleared | options)
    return NamedSource(table["name"], paths, share, given, overridden, settings, held_out)


def _mix_sources(sources: Sequence[NamedSource], settings: Settings) -> dict[str, object]:
    """Return the options of the mix that the sources' shares ask for, if they have any."""
    shares = {source.name: source.share for source in sources if source.share}
    if not shares:
        return {}
    if settings.options["mix"] or settings.options["share"]:
        raise DefragError("The sources have shares, so --mix and --share cannot be given as well.")
    total = sum(shares.values())
    listed = ", ".join(f"{name} {share:g}" for name, share in shares.items())
    without_share = [source.name for source in sources if not source.share]
    if without_share and round(total, 9) >= 1:
        raise DefragError(
            f"The sources' shares ({listed}) leave nothing for {without_share[0]!r}. Lower them."
        )
    if without_share:
        shares["*"] = 1 - total
    elif round(abs(total - 1), 9) > 0.01:  # Three times 0.33 is near enough.
        raise DefragError(
            f"The sources' shares ({listed}) add up to {total:g}, not 1. Change them, or leave out "
            "the share of a source that should take the rest."
        )
    return {"mix": SOURCE_NAME_FIELD, "share": shares}


def _list_defaults(settings: Settings) -> list[str]:
    """Return the options that the user gave outside the sources, and that a source could have."""
    # --validation asks for the folder, so it has an effect even if every source has its own share.
    names = [name for name in SOURCE_OPTIONS if name != "validation"]
    return [name for name in names if settings.options.get(name) != OPTIONS[name].default]


def list_sources_under(settings: Settings, source: NamedSource, option: str) -> list[NamedSource]:
    """Return the sources on one of which this source's value of an option must have an effect.

    That is the source itself if its table gives the option, and else all that take the default.
    """
    if option in source.overridden:
        return [source]
    return [other for other in settings.sources if option not in other.overridden]


def find_named_sources(reading: ReadContext, scratch: Path, workers: Workers) -> list[Source]:
    """Return the readers of all named sources' files, each found under its source's options."""
    settings = reading.settings
    readers = {}
    sources_without_splits = set()
    for number, named in enumerate(settings.sources):
        with blame_source(named.name):
            context = replace(
                reading, settings=named.settings, skipped_files=[], skipped_members={}
            )
            context.may_lack_splits = "split" not in named.overridden
            folder = scratch / f"source-{number}"
            readers[named.name] = find_sources(named.inputs, context, folder, workers=workers)
        reading.skipped_files += context.skipped_files
        if context.lacks_splits:
            sources_without_splits.add(named.name)
        for reader in readers[named.name]:
            reader.source_name = named.name
            reader.input_number = number  # A dry run samples and reports each source as one input.

    def check_applies(options: Mapping[str, object], sources: Sequence[NamedSource]) -> None:
        check_options_apply(
            Settings.from_options(settings.chunk_size, options),
            [path for source in sources for path in source.inputs],
            [reader for source in sources for reader in readers[source.name]],
        )

    for named in settings.sources:
        with blame_source(named.name):
            check_applies(named.options, [named])
    for option in _list_defaults(settings.defaults or settings):
        takers = [source for source in settings.sources if option not in source.overridden]
        if option == "split" and sources_without_splits == {source.name for source in takers}:
            raise DefragError(
                "--split has no effect, since none of the sources that it applies to has splits. "
                "Leave it out."
            )
        check_applies({option: settings.options.get(option)}, takers)
    _check_sources_are_disjoint(readers)
    for named in settings.sources:
        options = named.settings.options
        announce_sources(readers[named.name], options)
    return [reader for of_source in readers.values() for reader in of_source]


def _check_sources_are_disjoint(readers: Mapping[str, Sequence[Source]]) -> None:
    """Refuse a file that two sources read, since its documents could be packed twice."""
    name_by_path: dict[str, str] = {}
    for name, of_source in readers.items():
        files = [file for reader in of_source for file in reader.files]
        paths = resolve_links([file.path for file in files if not file.is_remote])
        for path in paths + [file.path for file in files if file.is_remote]:
            if name_by_path.setdefault(path, name) != name:
                raise DefragError(
                    f"The sources {name_by_path[path]!r} and {name!r} both read {redact_url(path)}. "
                    "Exclude it from one, or divide one source's records with --mix FIELD."
                )
