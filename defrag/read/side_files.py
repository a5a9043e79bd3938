"""Recognises the files that lie among data files but are not data, such as checksums and logs.

The table at the top describes what the writers of corpora leave behind. A file is skipped only if its
name leaves no doubt. One that may hold records which no other file has stops the run instead.
Supporting a new convention should take only a new row.
"""

import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from defrag.read.files import InputFile
from defrag.support.errors import DefragError

_README_OR_LICENSE = re.compile(r"(^|[/\\])(readme|licen[sc]e)(\.[^/\\]*)?$", re.IGNORECASE)


class SideFileRule(NamedTuple):
    """A kind of file that lies among data files but is not data, or may not be."""

    #: A regular expression that is searched for in a file's path below its base folder.
    pattern: str
    #: What such a file is. It is the reason that the manifest gives for skipping it.
    description: str
    #: If set, the rule applies only where a companion is listed too, whose path is this file's with
    #: the matched part replaced by this text. A companion that ends in a slash is a folder.
    companion: str | None = None
    #: If set, the file may be real data. The run then stops, and the error gives this advice.
    advice: str | None = None


_NAME_START = "(?:^|(?<=/))"
_UNFINISHED_SUFFIX = r"\.(incomplete|tmp|part|partial|crdownload|inprogress|_COPYING_|aria2)$"
# The first rule that applies to a file decides.
_RULES = (
    SideFileRule(
        rf"{_NAME_START}(dataset_(infos?|dict)|croissant)\.json$", "a description of the data set"
    ),
    SideFileRule(
        rf"{_NAME_START}state\.json$", "a description of the data set", "dataset_info.json"
    ),
    SideFileRule(
        rf"\.(sha1|sha256|sha512|md5|crc|lock)$|{_NAME_START}(SHA\d+|MD5)SUMS(\.txt)?$",
        "a checksum or a lock",
    ),
    SideFileRule(
        rf"{_NAME_START}_((started|committed)_\w+|SUCCESS|(common_)?metadata)$"
        rf"|{_NAME_START}_(delta_log|spark_metadata|change_data)/",
        "a writer's log",
    ),
    SideFileRule(r"\.ds\.(index|metadata|loss)$", "datatrove's side file"),
    SideFileRule(r"\.csv\.gz$", "Dolma's side file", ".npy"),
    SideFileRule(r"index\.json$", "the index of MDS shards", "shard.00000.mds"),
    SideFileRule(r"index\.json$", "the index of MDS shards", "shard.00000.mds.zstd"),
    SideFileRule(r"_stats\.json$", "WebDataset's side file", ".tar"),
    SideFileRule(rf"{_NAME_START}cache-[0-9a-f]{{16}}[^/]*\.arrow$", "a cache of `datasets`"),
    SideFileRule(r"^sample/\d+BT/.*", "one of FineWeb's samples of its folder data/", "data/"),
    SideFileRule(
        r"^sample/.*",
        "a sample of the folder data/",
        "data/",
        advice="If it is, pass --exclude sample. Otherwise, rename the folder.",
    ),
    SideFileRule(
        r"\.(gz|zst|zstd|bz2|xz)$",
        "a compressed copy of the file beside it",
        "",
        advice="If it is, leave out one of the two with --exclude. Otherwise, rename it.",
    ),
    SideFileRule(
        rf"{_NAME_START}(_temporary|[^/]*\.incomplete)/|{_NAME_START}tmp[a-z0-9_]{{8}}$"
        rf"|{_UNFINISHED_SUFFIX}",
        "half written",
        advice="Records may be missing. Finish writing it, or leave it out with --exclude.",
    ),
)
# One combined search settles most paths, of which there may be millions.
_ANY_RULE = re.compile("|".join(f"(?:{rule.pattern})" for rule in _RULES))


def match_side_files(
    files: Iterable[InputFile], base: str, listed_locations: Collection[str]
) -> dict[InputFile, SideFileRule]:
    """Return the rule for each side file among these, whose base folder is `base`.

    `listed_locations` has all files of the run, and the folders directly below their bases.
    """
    rules = {}
    for file in files:
        path = file.location.removeprefix(base)
        if not _ANY_RULE.search(path):
            continue
        for rule in _RULES:
            if not re.search(rule.pattern, path):
                continue
            companion = base + re.sub(rule.pattern, rule.companion or "", path)
            if rule.companion is None or companion in listed_locations:
                rules[file] = rule
                break
    return rules


def check_is_surely_not_data(file: InputFile, rule: SideFileRule) -> None:
    """Raise an error if skipping this file by this rule could lose data."""
    if rule.advice:
        raise DefragError(f"{file.name} looks as if it is {rule.description}. {rule.advice}")


def find_readmes(files: Collection[InputFile]) -> list[InputFile]:
    """Return the files that are named like a README or a licence.

    A lower-case "license.txt" among other .txt files is data, and is not returned.
    """
    named_so = [file for file in files if _README_OR_LICENSE.search(file.name)]
    if not named_so:
        return []
    other_suffixes = {os.path.splitext(file.name)[1] for file in set(files).difference(named_so)}
    readmes = []
    for file in named_so:
        name = os.path.basename(file.name)
        is_like_data = name.islower() and os.path.splitext(name)[1] in other_suffixes
        if not is_like_data:
            readmes.append(file)
    return readmes
