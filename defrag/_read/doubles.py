"""Inputs that overlap: a file named twice or beside a packing of it, and folders with equal paths."""

import os
from collections import Counter
from collections.abc import Sequence

from .._folder.manifest import InputEntry
from .._options.options import PackOptions
from .._support.errors import DefragError, log
from .._support.stores import public_name
from .folders import real_paths
from .packed import PackedSource
from .source import FileRun, FileSource, Source


def entries_of(sources: Sequence[Source], reading: str | None) -> list[InputEntry]:
    """For the manifest. `reading` is the digest by which `without_held` knows a file again."""
    entries = ((entry, source.files) for source in sources for entry in source.entries())
    return [
        entry | {"reading": reading} if files and reading else entry for entry, files in entries
    ]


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
        elif len(holder.folders) == 1 and "split" in holder.folders[0].manifest:
            raise DefragError(f"{holder.name} holds one side of {name}: name the other side too")
        else:
            log.warning("%s is in %s already, and is not added more than once", name, holder.name)
    return found


def refuse_doubles(sources: Sequence[Source], options: PackOptions) -> None:
    files = [file for source in sources for file in source.files]
    paths = Counter(real_paths([file.path for file in files if not file.is_remote]))
    paths.update(file.path for file in files if file.is_remote)
    for name in (public_name(path) for path, count in paths.items() if count > 1):
        advice = "to repeat data, blend packed folders with 'defrag shuffle --weights'"
        raise DefragError(f"{name} is named more than once, perhaps through a link; {advice}")
    folders = {source.prefix for source in sources if isinstance(source, FileRun)} - {""}
    if len(folders) > 1 and {options["keep_together"], options["related_by"]} & {"root", "folder"}:
        problem = "paths count from each input folder, so equal ones in two would be taken for one"
        raise DefragError(f"{problem}: name the folder above them, and choose with --include")
    if packed := [source for source in sources if isinstance(source, PackedSource)]:
        added = [source for source in sources if source.files]
        _refuse_packed_twice(packed, added, bool(options["dedupe"]))


def _refuse_packed_twice(packed: list[PackedSource], added: list[Source], dedupes: bool) -> None:
    origins = [(e["name"], e["fingerprint"]) for own in packed for e in own.folders[0].origins]
    known = origins + [(source.name, mark) for source in added for mark in _marks(source)]
    uses = Counter(mark for source in packed for used in source.used for mark in used)
    uses.update({mark for _, mark in known[len(origins) :]})
    # Small files of other names may have the same size and time.
    files = Counter(mark for _, mark in {(os.path.basename(name), mark) for name, mark in known})
    for name in (name for name, mark in known if uses[mark] > files[mark] and not dedupes):
        advice = "name only one packing of it, or pass --dedupe exact"
        raise DefragError(f"the inputs hold {name} more than once: {advice}")
    earlier = {os.path.normpath(name) for name, _ in origins}
    for source in added:
        is_piped = source.files[0].is_copy and "://" not in source.name
        if os.path.normpath(source.name) in earlier and not is_piped:
            advice = "pack from the files alone or, if all in it is new, give it another name"
            raise DefragError(f"{source.name} was packed before, and has changed: {advice}")


def _marks(source: Source) -> list[str]:
    """A manifest has one or the other, by whether the file was bundled."""
    stamps = [source.stamp()] if isinstance(source, FileSource) else []
    return [source.fingerprint(), *stamps]
