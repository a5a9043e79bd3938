"""Inputs that overlap: a file named twice or beside a packing of it, and folders with equal paths."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence

from .._documents.fields import Field
from .._folder.manifest import InputEntry
from .._support.errors import DefragError, log
from .packed import PackedSource
from .source import FileRun, FileSource, Source
from .streams import File


def entries_of(sources: Sequence[Source], reading: str) -> list[InputEntry]:
    """For the manifest. `reading` is the digest by which `without_held` knows a file again."""
    entries = ((entry, source.files) for source in sources for entry in source.entries())
    return [entry | {"reading": reading} if files else entry for entry, files in entries]


def without_held(sources: Sequence[Source], reading: str) -> list[Source]:
    """Without the inputs that a packed folder among them has read already, in the same way."""
    held = {
        (os.path.normpath(entry["name"]), entry["fingerprint"]): source
        for source in sources
        if isinstance(source, PackedSource) and not source.folders[0].is_blend
        for entry in source.folders[0].manifest["inputs"]
        if ("packed" in entry or entry.get("reading") == reading) and "until" not in entry
    }
    found, names = [], {name for name, _ in held}
    for source in sources:
        name = os.path.normpath(source.name)
        marks = _marks(source) if name in names else []
        holder = next((held[name, own] for own in marks if (name, own) in held), None)
        if holder is None or holder is source:
            found.append(source)
            if marks and source.files:
                log.warning("%s was packed before, has changed, and is added again in full", name)
        elif len(holder.folders) == 1 and "split" in holder.folders[0].manifest:
            raise DefragError(f"{holder.name} holds one side of {name}: name the other side too")
        else:
            log.warning("%s is in %s already, and is not added more than once", name, holder.name)
    return found


def warn_of_doubles(sources: Sequence[Source]) -> None:
    paths = Counter(file.path for source in sources for file in source.files)
    if repeats := [File.public_name(path) for path, count in paths.items() if count > 1]:
        more = f" and {len(repeats) - 1} more are" if len(repeats) > 1 else " is"
        log.warning("%s%s named more than once, and packed each time", repeats[0], more)
    if packed := [used for s in sources if isinstance(s, PackedSource) for used in s.used]:
        raw = {mark for s in sources if not isinstance(s, PackedSource) for mark in _marks(s)}
        if any(ours & theirs for ours, theirs in itertools.combinations([*packed, raw], 2)):
            problem = "the inputs hold one file's documents more than once, and each copy is packed"
            log.warning("%s: name only one packing of it", problem)


def warn_of_shared_names(sources: Sequence[Source], fields: Sequence[Field]) -> None:
    folders = {source.prefix for source in sources if isinstance(source, FileRun)} - {""}
    if len(folders) > 1 and any(field.name in ("root", "folder") for field in fields):
        problem = "paths count from each input folder, so equal ones in two are taken for one"
        log.warning("%s; for a tree of repositories, name the folder above them", problem)


def _marks(source: Source) -> list[str]:
    """A manifest has one or the other, by whether the file was bundled."""
    stamps = [source.stamp()] if isinstance(source, FileSource) else []
    return [source.fingerprint(), *stamps]
