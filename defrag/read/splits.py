"""Finds the training and held-out splits in the names of a run's files, and chooses among them.

A word such as "test" or "dev" names a split only in the light of the names beside it. So the rule
looks at the entries of each folder together, whether they are files, folders, partitions or members
of an archive, and whichever input named them. A layout is unmistakable if every entry of the folder
belongs to a split and each held-out entry has a training entry of the same name otherwise. Only then
are the held-out files left out without --split. Any other sign of a held-out split stops the run.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from defrag.read.files import COMPRESSED_SUFFIXES
from defrag.support.errors import DefragError

#: The value of --split that reads every split.
ALL_SPLITS = "all"
TRAIN = "train"
#: The field with which a record names its own split.
SPLIT_FIELD = "split"

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "testa", "testb", "eval", "evaluation"), "test"),
}
# These two searches settle most paths, of which there may be millions.
_WORD_END = r"(?=(set|data)?(?![a-z]))"  # "testset" has the word "test"
_ANY_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_WORD)}|h[eo]ld.out){_WORD_END}")
_TRAINING_WORD = re.compile(rf"(?<![a-z])train(ing)?{_WORD_END}")
# Topics often end in these words, as "game_dev" and "unit_testing" do.
_EVERYDAY_WORDS = {"dev", "testing", "evaluation"}
# These words suggest a split wherever they stand in a name, as in "heldout_books".
_TECHNICAL_WORDS = {"validation", "holdout", "heldout"}
# These words say nothing about what a file holds, so "test_data-0-of-2" is as plain as "test".
_FILLER_WORDS = {"of", "part", "shard", "chunk", "data", "dataset", "set", "split"}
# The name of a file that is one document can name a split only with one of these suffixes. So
# "test.txt" may be a split, and "test.py" never is.
_CORPUS_SUFFIXES = {
    *("", ".txt", ".text", ".raw", ".tokens", ".tok", ".bpe", ".conll", ".conllu"),
    *(".src", ".tgt", ".source", ".target", ".en", ".de", ".fr", ".es", ".zh"),  # translation
}
_README_OR_LICENSE = re.compile(r"(readme|licen[sc]e)(\..*)?", re.IGNORECASE)


class SplitCandidate(NamedTuple):
    """A file, or a member of an archive, that may belong to a split."""

    #: Its path, with forward slashes. Entries are beside each other if their paths say so.
    path: str
    #: What messages call it.
    name: str
    #: Whether it is a single document, and no file of records or tokens.
    is_document: bool


class _ParsedName(NamedTuple):
    """The name of a file or a folder, taken apart: "c4-dev.001.json" has "dev" and ("c",)."""

    #: The word that may name a split, or "" if there is none.
    word: str
    #: The other words, without numbers, checksums, filler words and suffixes.
    other_words: tuple[str, ...]
    #: Whether the word that may name a split is the last.
    ends_in_word: bool = False

    @property
    def split(self) -> str | None:
        return _SPLIT_BY_WORD.get(self.word)

    @property
    def is_plainly_training(self) -> bool:
        """Whether it is named for training whatever is beside it, as "dog_training" is not."""
        return self.word == "train" or (self.word == "training" and not self.other_words)


class _Membership(NamedTuple):
    """What the names show about one entry of a folder that has splits."""

    #: None for an entry that is in no split, but lies beside a training split.
    split: str | None
    is_unmistakable: bool = False


def infer_split(name: str) -> str | None:
    """Return "train", "validation" or "test" for the name of a split, such as "dev" or "wiki_test".

    This is for a name that is known to be a split's, like the value of a field called `split`. Any
    other name, such as "unsupervised" or "game_dev", gives None.
    """
    words = _list_words(name)
    if not words:
        return None
    if words[0] in _SPLIT_BY_WORD or words[-1] in _EVERYDAY_WORDS:
        return _SPLIT_BY_WORD.get(words[0])
    return _SPLIT_BY_WORD.get(words[-1])


def choose_declared_split(name: str, declared: Sequence[str], wanted: str | None) -> str:
    """Return the split to read from the data set called `name`, which has these `declared` splits."""
    if wanted and wanted in declared:
        return wanted
    if not wanted:
        not_held_out = [split for split in declared if infer_split(split) in (None, TRAIN)]
        if len(declared) == 1:
            return declared[0]
        if len(not_held_out) == 1 and infer_split(not_held_out[0]) == TRAIN:
            return not_held_out[0]
    raise DefragError(f"{name} has the splits {', '.join(declared)}. Choose one with --split.")


def find_held_out(candidates: Sequence[SplitCandidate], has_other_inputs: bool) -> dict[int, str]:
    """Return the split of each candidate, by index, that a run without --split leaves out.

    Raises a DefragError if the names suggest a held-out split but the layout is doubtful.
    `has_other_inputs` says that the run reads more than the candidates, such as a packed folder.
    """
    memberships = _find_memberships(candidates)
    held_out = {
        index: membership.split
        for index, membership in memberships.items()
        if membership.split not in (None, TRAIN)
    }
    others = [
        index
        for index, candidate in enumerate(candidates)
        if index not in held_out and not _is_readme(candidate.path)
    ]
    if not others and not has_other_inputs:  # only held-out files are named, so they are wanted
        return {}

    doubtful = [index for index in held_out if not memberships[index].is_unmistakable]
    # A source tree may have folders "train" and "test" anywhere, so a tree must be all splits.
    training = {index for index, membership in memberships.items() if membership.split == TRAIN}
    if any(candidates[index].is_document and index not in training for index in others):
        doubtful += [index for index in held_out if candidates[index].is_document]
    doubtful += [index for index in held_out if _may_be_source_code(candidates[index])]
    if doubtful:
        raise DefragError(
            f"{candidates[doubtful[0]].name} may belong to a held-out split (validation or test), "
            "but the names of the other files leave that unclear. Pass --split train to read "
            "only the training split, --split all to read everything, or --exclude to leave out "
            "some files."
        )
    return {index: str(split) for index, split in held_out.items()}


class NoSplits(DefragError):
    """--split names a split, but the inputs are not divided into any."""


def find_outside_split(
    candidates: Sequence[SplitCandidate], wanted: str, has_inner_splits: Callable[[int], bool]
) -> dict[int, str | None]:
    """Return the split of each candidate, by index, that is not in the split that --split names.

    A standard name also selects its synonyms, and any other must occur in the path. The training
    split includes the files that no name assigns to a split, unless they lie beside it.

    Args:
        candidates: All files of the run.
        wanted: The value of --split, which is not "all".
        has_inner_splits: Says whether the candidate with this index holds records or members that
            name their own splits. Such a file is read, and the choice is made inside it.
    """
    memberships = _find_memberships(candidates)
    splits = {index: entry.split for index, entry in memberships.items() if entry.split}
    standard_name = _SPLIT_BY_WORD.get(wanted)
    indices = range(len(candidates))

    chosen = {index for index, split in splits.items() if split == standard_name}
    is_chosen_by_pattern = False
    if not chosen:
        pattern = re.compile(rf"(^|[-._/=]){re.escape(wanted)}([-./]|_?\d|$)")
        chosen = {index for index in indices if pattern.search(candidates[index].path)}
        if standard_name:
            chosen -= splits.keys()
        is_chosen_by_pattern = bool(chosen)
    if standard_name == TRAIN and not is_chosen_by_pattern:
        unassigned = [index for index in indices if index not in memberships]
        if chosen or splits or any(map(has_inner_splits, unassigned)):
            chosen.update(unassigned)
    undecided = [index for index in indices if index not in chosen and index not in splits]
    chosen.update(filter(has_inner_splits, undecided))

    if not chosen:
        if not splits:
            problem = f"Neither the names of the inputs nor their records show a split {wanted!r}"
            raise NoSplits(f"{problem}. Leave out --split to read them all.")
        available = ", ".join(dict.fromkeys(splits.values()))
        raise DefragError(
            f"The input has the splits {available}, not {wanted!r}. Pass one of those to --split."
        )
    return {index: splits.get(index) for index in indices if index not in chosen}


def assign_splits(candidates: Sequence[SplitCandidate]) -> dict[int, str]:
    """Return the split of each candidate, by index, that the names put into one."""
    memberships = _find_memberships(candidates)
    return {index: entry.split for index, entry in memberships.items() if entry.split}


def describe_other_split(split: str | None) -> str:
    """Return the reason for which a file of this split, or of none, is skipped."""
    return f"in the {split} split" if split else "in no split"


def _find_memberships(candidates: Sequence[SplitCandidate]) -> dict[int, _Membership]:
    """Return what the names show about each candidate, by index, if they show anything.

    The folders that all candidates are in are ignored: they say only where the user keeps the data.
    """
    all_paths = [candidate.path for candidate in candidates]
    start = os.path.commonprefix(all_paths).rfind("/") + 1
    paths = [path[start:] for path in all_paths]
    are_all_documents = all(candidate.is_document for candidate in candidates)
    sign = _TRAINING_WORD if are_all_documents else _ANY_SPLIT_WORD
    if not any(sign.search(path.lower()) for path in paths):
        return {}

    # A folder's entry ends in a slash, and holds only documents if all files below it are such.
    entries_by_folder: dict[str, dict[str, bool]] = defaultdict(dict)
    for path, candidate in zip(paths, candidates, strict=True):
        for folder, entry in _walk_down(path):
            entries = entries_by_folder[folder]
            entries[entry] = entries.get(entry, True) and candidate.is_document
    by_folder = {folder: _classify(entries) for folder, entries in entries_by_folder.items()}
    if not any(by_folder.values()):
        return {}

    memberships = {}
    for index, path in enumerate(paths):
        on_path = [by_folder[folder].get(entry) for folder, entry in _walk_down(path)]
        shown = [membership for membership in on_path if membership]
        if shown:
            # The outermost held-out entry decides, and failing that, a training entry.
            memberships[index] = min(shown, key=lambda m: (m.split is None, m.split == TRAIN))
    return memberships


def _walk_down(path: str) -> Iterator[tuple[str, str]]:
    """Yield each folder on a path with its entry: "a/b" gives ("", "a/") and ("a/", "b")."""
    folder = ""
    for entry in re.findall(r"[^/]*/|[^/]+", path):
        yield folder, entry
        folder += entry


def _classify(entries: Mapping[str, bool]) -> dict[str, _Membership]:
    """Return what the names in one folder show about its entries, or nothing if it has no splits.

    `entries` says of each name whether it stands for single documents only.
    """
    if not any(_ANY_SPLIT_WORD.search(entry.lower()) for entry in entries):
        return {}
    names = {entry: _parse_name(entry, is_document) for entry, is_document in entries.items()}
    training_stems = {name.other_words for name in names.values() if name.split == TRAIN}
    unsplit_stems = {name.other_words for name in names.values() if name.split is None}
    plain_stems = {name.other_words for name in names.values() if name.is_plainly_training}

    held_out = {}
    for entry, name in names.items():
        if name.split in (None, TRAIN):
            continue
        has_counterpart = name.other_words in training_stems
        # A file of records needs no counterpart to be suspect. A document's name may be anything.
        is_suspect = (
            not name.other_words  # "dev"
            or (name.ends_in_word and name.word not in _EVERYDAY_WORDS)  # "web_test"
            or name.word in _TECHNICAL_WORDS
            or name.other_words in unsplit_stems  # "web_dev" beside "web"
            or bool(plain_stems)  # "web_dev" beside "train"
        )
        if has_counterpart or (is_suspect and not entries[entry]):
            held_out[entry] = name
    held_out_stems = {name.other_words for name in held_out.values()}
    training = [
        entry
        for entry, name in names.items()
        if name.is_plainly_training or (name.split == TRAIN and name.other_words in held_out_stems)
    ]

    others = entries.keys() - held_out.keys() - set(training)
    is_unmistakable = held_out_stems <= plain_stems and all(map(_is_readme, others))
    memberships = dict.fromkeys(training, _Membership(TRAIN))
    if training:
        memberships |= dict.fromkeys(others, _Membership(None))
    for entry, name in held_out.items():
        memberships[entry] = _Membership(name.split, is_unmistakable)
    return memberships


def _parse_name(entry: str, is_document: bool) -> _ParsedName:
    """Take apart the name of a file, or of a folder if it ends in a slash."""
    name = entry.lower()
    key, is_partition, value = name.partition("=")
    if is_partition and key.endswith("split"):
        name = value
    if not name.endswith("/"):
        stem, suffix = os.path.splitext(name)
        if suffix in COMPRESSED_SUFFIXES:
            name = stem
            stem, suffix = os.path.splitext(name)
        if suffix[1:] not in _SPLIT_BY_WORD:  # as it is in "wiki.valid"
            if is_document and suffix not in _CORPUS_SUFFIXES:
                return _ParsedName("", (name,))
            name = stem

    words = _list_words(name)
    split_word = next((word for word in reversed(words) if word in _SPLIT_BY_WORD), "")
    other_words = tuple(word for word in words if word != split_word)
    return _ParsedName(split_word, other_words, ends_in_word=words[-1:] == [split_word])


def _list_words(name: str) -> list[str]:
    """Return a name's words in lower case, without numbers, checksums and filler words."""
    name = re.sub(
        r"\b[0-9a-f]{8,}\b|\d[kmb]\b", "", name.lower()
    )  # a checksum, or the end of "10M"
    name = _ANY_SPLIT_WORD.sub(r"\1 ", name)
    name = re.sub(r"(held|hold)[-_ ]out", r"\1out", name)
    words = re.findall(r"[^\W\d_]+", name)
    return [word for word in words if word not in _FILLER_WORDS]


def _may_be_source_code(candidate: SplitCandidate) -> bool:
    """Return whether a file is a single document whose suffix is not one of a corpus."""
    name = candidate.path.lower()
    if name.endswith(COMPRESSED_SUFFIXES):
        name = os.path.splitext(name)[0]
    suffix = os.path.splitext(name)[1]
    is_plain_text = suffix in _CORPUS_SUFFIXES or suffix[1:] in _SPLIT_BY_WORD
    return candidate.is_document and not is_plain_text


def _is_readme(path: str) -> bool:
    return bool(_README_OR_LICENSE.fullmatch(path.rpartition("/")[2]))
