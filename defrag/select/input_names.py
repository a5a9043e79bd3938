"""Decide which inputs a value of --share names, under --mix input.

A value names an input, or a file or folder inside one. It never names a folder above an input, so
the result depends neither on how the input's path was spelled nor on where a project lies. A glob
is not an input itself: each of its matches is, just as if the shell had expanded it.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple

from defrag.folder.manifest import SkippedFile
from defrag.support.errors import DefragError, redact_url

#: The parts of an absolute path or of a URL.
PathParts = tuple[str, ...]
_INPUTS_SHOWN = 8
#: Matches all of a pattern that may not be literal text.
_WILDCARDS = re.compile(r"\[.*\]|[*?]", re.DOTALL)


class InputPath(NamedTuple):
    """The path of a file that is read, and where in that path its input's own name stands."""

    parts: PathParts
    input_index: int

    @property
    def input(self) -> PathParts:
        """The path of the input that holds the file, or that is the file."""
        return self.parts[: self.input_index + 1]

    def is_named_by(self, value: PathParts) -> bool:
        """Return whether a share's value names the input, the file, or a folder between the two.

        The value may be a name, the end of a path, a pattern, or the file's name without suffixes.
        """
        pattern = "/".join(value)
        if _matches(self.parts[-1].partition(".")[0], pattern):
            return True
        for stop in range(self.input_index + 1, len(self.parts) + 1):
            # A path may begin above the input, but there a wildcard stands for one part only.
            ending = self.parts[:stop][-len(value) :]
            if len(ending) == len(value) and all(map(_matches, ending, value)):
                return True
            for start in range(self.input_index, stop):
                if _matches("/".join(self.parts[start:stop]), pattern):
                    return True
        return False


@dataclass(frozen=True)
class NamedInputs:
    """The inputs as the user named them. Workers can use it from any working folder."""

    working_folder: str
    #: The files and folders that were named.
    paths: frozenset[PathParts]
    #: For each glob, the folder before its first wildcard.
    glob_folders: frozenset[PathParts]

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "NamedInputs":
        """Describe these paths, globs and URLs, which start from the current working folder."""
        working_folder = os.getcwd()
        paths = set()
        glob_folders = set()
        for name in names:
            if "://" in name:
                name = redact_url(name)  # The manifest's inputs are spelled in this way.
            parts = _split_path(name, working_folder)
            depth = _count_parts_before_wildcard(name, parts)
            if depth == len(parts):
                paths.add(parts)
            else:
                glob_folders.add(_unescape(parts[:depth]))
        return cls(working_folder, frozenset(paths), frozenset(glob_folders))

    def locate(self, file_name: str) -> InputPath:
        """Return the path of one of the manifest's inputs, or of a blend's source."""
        parts = _split_path(file_name, self.working_folder)
        for depth in range(len(parts), 0, -1):
            if depth < len(parts) and parts[:depth] in self.glob_folders:
                return InputPath(parts, depth)
            if parts[:depth] in self.paths:
                return InputPath(parts, depth - 1)
        return InputPath(parts, len(parts) - 1)


class InputMatcher:
    """Finds the values of --share that name a file, without trying each value on each file.

    A value can only name a path that contains all its literal text. So each value is indexed by one
    stretch of that text, and a path is compared only with the values whose stretch it has.
    """

    def __init__(self, inputs: NamedInputs, values: Iterable[str]) -> None:
        self._inputs = inputs
        self._values = list(values)
        self._value_parts = [split_value(value) for value in self._values]
        literals_by_value = [_WILDCARDS.split("/".join(parts)) for parts in self._value_parts]
        counts = Counter(chain.from_iterable(literals_by_value))
        self._values_by_literal: dict[str, list[int]] = {}
        for number, literals in enumerate(literals_by_value):
            rarest = min(
                literals, key=lambda literal: (not literal, counts[literal], -len(literal))
            )
            self._values_by_literal.setdefault(rarest, []).append(number)
        self._literal_lengths = set(map(len, self._values_by_literal))

    def match(self, file_name: str) -> tuple[str, ...]:
        """Return the values that name one of the manifest's inputs, in their given order."""
        path = self._inputs.locate(file_name)
        text = "/".join(path.parts)
        candidates: set[int] = set()
        for length in self._literal_lengths:
            stretches = {text[start : start + length] for start in range(len(text) - length + 1)}
            for literal in self._values_by_literal.keys() & stretches:
                candidates.update(self._values_by_literal[literal])
        numbers = [n for n in sorted(candidates) if path.is_named_by(self._value_parts[n])]
        return tuple(self._values[number] for number in numbers)

    def match_all(
        self, file_names: Iterable[str], skipped_files: Iterable[SkippedFile], limit: int | None
    ) -> list[tuple[str, ...]]:
        """Return the distinct results of `match` for the files that a run reads.

        It is an error if a value names none of them, or if one without a wildcard names several
        inputs. The error can blame the `skipped_files`, or the `limit` if that ended the reading.
        """
        matches = {}
        all_inputs = set()
        inputs_by_value: dict[str, set[PathParts]] = {value: set() for value in self._values}
        for name in file_names:
            input_path = self._inputs.locate(name).input
            all_inputs.add(input_path)
            matches[name] = self.match(name)
            for value in matches[name]:
                inputs_by_value[value].add(input_path)

        for value, inputs in inputs_by_value.items():
            if not inputs:
                raise DefragError(self._explain_no_match(value, all_inputs, skipped_files, limit))
            if len(inputs) > 1 and not has_magic(value):
                raise DefragError(
                    f"--share {value} could mean several inputs, such as {_list_inputs(inputs)}. "
                    "Write more of the path to choose one, or a pattern with * to take them all."
                )
        return list(dict.fromkeys(matches.values()))

    def _explain_no_match(
        self,
        value: str,
        inputs: set[PathParts],
        skipped_files: Iterable[SkippedFile],
        limit: int | None,
    ) -> str:
        for file in skipped_files:
            if value in self.match(file["name"]):
                return (
                    f"--share {value} names no input that is read, because {file['name']} is "
                    f"skipped ({file['reason']}). Change the options so that it is read, or give "
                    "its share to the other inputs."
                )
        if limit is not None:
            return (
                f"--share {value} names no input within the first {limit:,} records, at which "
                f"--limit ends the reading. Those are from {_list_inputs(inputs)}. Raise --limit if "
                "the share's input comes later."
            )
        return (
            f"--share {value} names no input, and no file or folder inside one. The inputs "
            f"include {_list_inputs(inputs)}. A folder above the inputs does not count; to name "
            "the inputs in a folder, write 'FOLDER/*'."
        )


def split_value(value: str) -> PathParts:
    """Return the parts of a share's value. Those that only lead upwards say nothing of its end."""
    parts = _split_path(value, working_folder="")
    return tuple(part for part in parts if part != os.pardir) or (value,)


def _split_path(name: str, working_folder: str) -> PathParts:
    name = name.removeprefix("file://")
    if "://" in name:
        return tuple(part for part in name.split("/") if part)
    return PurePath(os.path.normpath(os.path.join(working_folder, name))).parts


def _count_parts_before_wildcard(name: str, parts: PathParts) -> int:
    """Return how many of a name's parts are no pattern. A path that exists is never one."""
    if not has_magic(name) or os.path.exists(name):
        return len(parts)
    for depth, part in enumerate(parts):
        if has_magic(part) and not os.path.isdir(PurePath(*_unescape(parts[: depth + 1]))):
            return depth
    return len(parts)


def _unescape(parts: PathParts) -> PathParts:
    """Undo `glob.escape`, which a recipe applies to the folder that its patterns start from."""
    return tuple(re.sub(r"\[([*?[])\]", r"\1", part) for part in parts)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _list_inputs(inputs: set[PathParts]) -> str:
    """Name a few inputs for a message, each by the last two parts of its path."""
    return ", ".join("/".join(parts[-2:]) for parts in sorted(inputs)[:_INPUTS_SHOWN])
