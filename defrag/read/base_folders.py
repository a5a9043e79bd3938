"""Chooses the folder from which the paths of an input's files are counted.

A text file's id, `path`, `folder` and `root` count from that base folder, and so do the rules for
side files and splits. It follows from where the named files and folders are, and never from how they
were spelled or from the working folder. A shell expands a glob before defrag sees it, so the base of
a glob follows from its matches too, and not from its pattern.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from defrag.read.files import InputFile

# The folders directly in these are named after people.
_HOME_FOLDERS = ("home", "Users")


def choose_base_folders(matches_by_input: Sequence[Sequence[str]]) -> list[str]:
    """Return the location of each input's base folder, which ends in a slash.

    A folder that is named by itself is its own base. Files, and folders that one wildcard could have
    named together, share the deepest folder that holds them all.

    Args:
        matches_by_input: For each input, the locations of what it names: one file or folder, or the
            matches of a glob. A folder's location ends in a slash.
    """
    all_matches = {match for matches in matches_by_input for match in matches}
    lone_folders = _find_lone_folders(all_matches, matches_by_input)
    keys = []
    matches_by_key: dict[object, list[str]] = defaultdict(list)
    for matches in matches_by_input:
        is_lone_folder = len(matches) == 1 and matches[0] in lone_folders
        key = (is_lone_folder, matches[0] if is_lone_folder else _find_top_folder(matches[0]))
        keys.append(key)
        matches_by_key[key] += matches
    base_by_key = {key: find_common_folder(matches) for key, matches in matches_by_key.items()}
    return [base_by_key[key] for key in keys]


def find_common_folder(locations: Sequence[str]) -> str:
    """Return the deepest folder that holds, or is, each of these locations."""
    prefix = os.path.commonprefix(list(locations))
    return prefix[: prefix.rfind("/") + 1]


def spell_base_folder(base: str, file: InputFile) -> str:
    """Return a base folder as the user would spell it, given a file below it that the user named.

    The result, followed by a path below the base, leads to that file. It is relative if the file's
    name is.
    """
    name = file.name.replace(os.sep, "/")
    path = file.location.removeprefix(base)
    prefix = name.removesuffix(path)
    if name.endswith(path) and (not prefix or prefix.endswith("/")):
        return prefix
    if file.is_remote or file.is_copy or os.path.isabs(name):
        return base
    return os.path.relpath(base).replace(os.sep, "/") + "/"


def _find_lone_folders(
    all_matches: set[str], matches_by_input: Sequence[Sequence[str]]
) -> set[str]:
    """Return the named folders that differ from every other match in more than one part."""
    named_alone = [matches[0] for matches in matches_by_input if len(matches) == 1]
    folders = {match for match in named_alone if match.endswith("/")}
    if not folders:
        return set()
    counts = Counter(pattern for match in all_matches for pattern in _list_patterns(match))
    return {
        folder
        for folder in folders
        if all(counts[pattern] == 1 for pattern in _list_patterns(folder))
    }


def _list_patterns(location: str) -> list[str]:
    """Return the globs with one wildcard that match a location: "a/b" gives "*/b" and "a/*"."""
    parts = location.rstrip("/").split("/")
    return ["/".join([*parts[:index], "*", *parts[index + 1 :]]) for index in range(len(parts))]


def _find_top_folder(location: str) -> tuple[str, ...]:
    """Return the parts of the highest folder that may be a base for this location.

    A base that was the root of a disk, or above a home folder, would put a whole absolute path or a
    person's name into the training data.
    """
    folders = location.split("/")[:-1]
    is_in_home = len(folders) > 1 and folders[1] in _HOME_FOLDERS
    return tuple(folders[: 3 if is_in_home else 2])
