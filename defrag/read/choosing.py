"""Chooses which of a run's listed files are read, and records why each of the others is not.

`choose_files` looks at all inputs together. A shell expands `data/*` into many inputs, and they must
give the same documents as the quoted glob does. It leaves out side files, then the old files of Delta
tables, and then the splits that are not wanted. Wherever a guess could lose data, it stops the run.
"""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from defrag import earlier_releases
from defrag.folder.manifest import SkippedFile
from defrag.read import lake_tables, side_files, splits
from defrag.read.base_folders import choose_base_folders
from defrag.read.files import InputFile
from defrag.read.listing import Listing, glob_base, relative_path
from defrag.read.sources import ReadContext, Source, peek_first_block
from defrag.read.splits import ALL_SPLITS, SPLIT_FIELD, SplitCandidate
from defrag.read.text_files import TarArchive
from defrag.support.errors import DefragError, log


class FormatLookup(NamedTuple):
    """What the choice must know of the formats, which `inputs.py` lists."""

    #: Returns the name of the format in which a file is read.
    choose_format: Callable[[InputFile], str]
    #: Returns the format that a file's name implies, whatever the options say.
    format_by_suffix: Callable[[str], str]
    #: Returns the source of one file.
    open_file: Callable[[InputFile], Source]


def choose_files(
    listings: Sequence[Listing],
    context: ReadContext,
    lookup: FormatLookup,
    has_packed_input: bool,
) -> None:
    """Move the files that are not to be read from each listing's `files` to its `skipped`.

    Each listing of text files also gets the `base` from which their paths count.
    """
    bases = choose_base_folders([listing.matches for listing in listings])
    formats = {file: lookup.choose_format(file) for listing in listings for file in listing.files}
    if any(format_name != "text" for format_name in formats.values()):
        _skip_side_files(listings, bases, formats, context, lookup)

    # An input that --exclude left empty still counts, so that excluding it changes no other path.
    text_listings = [
        listing
        for listing in listings
        if listing.is_excluded or any(formats[file] == "text" for file in listing.files)
    ]
    if context.follows_earlier_rules:
        for listing in listings:
            _choose_by_earlier_rules(listing, formats, context.options["split"])
        return
    text_bases = choose_base_folders([listing.matches for listing in text_listings])
    for listing, base in zip(text_listings, text_bases, strict=True):
        listing.base = base
    _skip_other_splits(listings, bases, formats, context, lookup, has_packed_input)


def has_split_field(source: Source) -> bool:
    """Return whether a record in the source's first block has a field called `split`."""
    block = peek_first_block(source)
    return block is not None and bool(block.find_present_fields([SPLIT_FIELD]))


def log_skipped_files(skipped_files: Sequence[SkippedFile]) -> None:
    """Tell the user how many files are skipped for each reason."""
    counts = Counter(entry["reason"] for entry in skipped_files)
    examples = {entry["reason"]: entry["name"] for entry in reversed(skipped_files)}
    for reason, count in counts.items():
        more = f" and {count - 1:,} more" if count > 1 else ""
        if reason.endswith(" split"):
            log.warning(
                "Skipping %s%s (%s). Use --split to choose which split is read.",
                examples[reason],
                more,
                reason,
            )
        else:
            log.info("Skipping %s%s (%s).", examples[reason], more, reason)


def _choose_by_earlier_rules(
    listing: Listing, formats: dict[InputFile, str], wanted: str | None
) -> None:
    """Leave in a listing only the files that release 0.3 read with this value of --split."""
    if wanted == ALL_SPLITS or listing.is_split_chosen or len(listing.files) == 1:
        return
    base = listing.prefix or glob_base(listing.name)
    paths = [relative_path(base, file.name) for file in listing.files]
    is_text = all(formats[file] == "text" for file in listing.files)
    is_read = earlier_releases.mark_files_of_split(paths, wanted, is_text)
    listing.files = list(itertools.compress(listing.files, is_read))


def _skip_side_files(
    listings: Sequence[Listing],
    bases: Sequence[str],
    formats: dict[InputFile, str],
    context: ReadContext,
    lookup: FormatLookup,
) -> None:
    """Skip the files that lie among data files and are not data, or are no longer part of a table.

    A tree of text files has no side files: there, a README or a lock file is a document.
    """
    locations: set[str] = set()
    for listing, base in zip(listings, bases, strict=True):
        for file in listing.files:
            top_entry = file.location.removeprefix(base).partition("/")[0]
            locations.update((file.location, f"{base}{top_entry}/"))
    rules_by_listing = [
        _match_side_files(listing, base, locations, lookup)
        for listing, base in zip(listings, bases, strict=True)
    ]
    has_data = [
        any(formats[file] != "text" and file not in rules for file in listing.files)
        for listing, rules in zip(listings, rules_by_listing, strict=True)
    ]
    if not any(has_data):
        return

    table_logs = lake_tables.TableLogs(locations, context.options["exclude"])
    for listing, rules, is_data in zip(listings, rules_by_listing, has_data, strict=True):
        # A shell may have named a side file, or a folder of them, as an input of its own.
        has_only_side_files = len(rules) == len(listing.files) and not context.follows_earlier_rules
        if not is_data and not has_only_side_files:
            continue
        table_logs.check_listed_tables(listing)
        if is_data and (listing.prefix or len(listing.files) > 1):
            lake_tables.check_folder_is_readable(listing)
        if not context.follows_earlier_rules:
            for file, rule in rules.items():
                side_files.check_is_surely_not_data(file, rule)
        reasons = {file: rule.description for file, rule in rules.items()}
        kept_files = [file for file in listing.files if file not in rules]
        if listing.prefix and not context.options["include"]:
            _check_not_mixed(listing.name, kept_files, formats)

        parquet_files = [file for file in kept_files if formats[file] == "parquet"]
        if parquet_files:
            for file in table_logs.find_stale_files(listing, parquet_files):
                reasons[file] = "only in old versions of a Delta table"
        listing.skip(reasons)


def _match_side_files(
    listing: Listing, base: str, locations: set[str], lookup: FormatLookup
) -> dict[InputFile, side_files.SideFileRule]:
    """Return the rule for each file of an input that is not data if it lies among data files."""
    rules = side_files.match_side_files(listing.files, base, locations)
    if listing.prefix:  # a README that the user or a glob names is read
        readme_rule = side_files.SideFileRule("", "a README or a licence")
        for file in side_files.find_readmes(listing.files):
            if lookup.format_by_suffix(file.name) == "text":
                rules[file] = readme_rule
    return rules


def _check_not_mixed(name: str, files: list[InputFile], formats: dict[InputFile, str]) -> None:
    """Refuse a folder that has both data files and files that would be one document each."""
    data_file = next((file for file in files if formats[file] != "text"), None)
    text_file = next((file for file in files if formats[file] == "text"), None)
    if data_file and text_file:
        raise DefragError(
            f"{name} mixes data files, such as {data_file.name}, with files that would each be "
            f"one document, such as {text_file.name}. Choose one kind with --include or "
            "--exclude, or pass --format text to read every file as one document."
        )


def _skip_other_splits(
    listings: Sequence[Listing],
    bases: Sequence[str],
    formats: dict[InputFile, str],
    context: ReadContext,
    lookup: FormatLookup,
    has_packed_input: bool,
) -> None:
    """Skip the files that are not in the split that --split names, or by default are held out."""
    wanted = context.options["split"]
    if wanted == ALL_SPLITS:
        return
    entries = _list_split_entries(listings, bases, formats)
    if not entries:
        return

    unwanted: dict[int, str | None] = {}
    if wanted:
        entries = _replace_archives_by_members(entries, formats, lookup)

        @functools.cache
        def names_own_splits(file: InputFile) -> bool:
            return formats[file] != "text" and has_split_field(lookup.open_file(file))

        candidates = [entry.candidate for entry in entries]
        try:
            unwanted |= splits.find_outside_split(
                candidates, wanted, lambda index: names_own_splits(entries[index].file)
            )
        except splits.NoSplits:
            if not context.may_lack_splits or splits.infer_split(wanted) != splits.TRAIN:
                raise
            context.lacks_splits = True
    else:
        unwanted |= splits.find_held_out([entry.candidate for entry in entries], has_packed_input)

    reasons = {}
    for index, split in unwanted.items():
        candidate, file, member_path = entries[index]
        reason = splits.describe_other_split(split)
        if member_path is None:
            reasons[file] = reason
        else:
            context.skipped_members.setdefault(file.path, set()).add(member_path)
            context.skipped_files.append(SkippedFile(name=candidate.name, reason=reason))
    for listing in listings:
        listing.skip(reasons)


class _SplitEntry(NamedTuple):
    """A candidate for a split, with the file that it is or that holds it."""

    candidate: SplitCandidate
    file: InputFile
    #: Its path within the file, if it is a member of an archive.
    member_path: str | None = None


def _list_split_entries(
    listings: Sequence[Listing], bases: Sequence[str], formats: dict[InputFile, str]
) -> list[_SplitEntry]:
    """Return an entry for each file whose split is still to be judged by its name."""
    entries = []
    base_numbers = {base: number for number, base in enumerate(dict.fromkeys(bases))}
    for listing, base in zip(listings, bases, strict=True):
        if listing.is_split_chosen:
            continue
        # A base folder's own name may be a split's. Entries of two bases are never side by side.
        top = f"{base_numbers[base]}/{os.path.basename(base.rstrip('/'))}/"
        for file in listing.files:
            path = top + file.location.removeprefix(base)
            candidate = SplitCandidate(path, file.name, is_document=formats[file] == "text")
            entries.append(_SplitEntry(candidate, file))
    return entries


def _replace_archives_by_members(
    entries: list[_SplitEntry], formats: dict[InputFile, str], lookup: FormatLookup
) -> list[_SplitEntry]:
    """Put its members in the place of each tar archive whose own path names no split.

    A tar archive has no index, so this reads it. That is why it is done only for --split.
    """
    assigned = splits.assign_splits([entry.candidate for entry in entries])
    replaced = []
    for index, (candidate, file, _) in enumerate(entries):
        source = lookup.open_file(file) if formats[file] == "tar" else None
        if index in assigned or not isinstance(source, TarArchive):
            replaced.append(entries[index])
            continue
        # The archives of one folder are often shards, so their members count as side by side.
        folder = candidate.path.rpartition("/")[0]
        for member in source.list_members():
            member_in_run = member._replace(path=f"{folder}/(archives)/{member.path}")
            replaced.append(_SplitEntry(member_in_run, file, member.path))
    return replaced
