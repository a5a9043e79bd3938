"""`Evaluation` reads and indexes the evaluation sets of a run, and `Screen` searches for them."""

import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from defrag.folder.manifest import EvaluationSet
from defrag.folder.report import Contamination, ContaminationMatch
from defrag.read.files import InputFile
from defrag.read.sources import Source
from defrag.select.decontamination.evidence import ENOUGH_LETTERS_IF_COMPLETE, ENOUGH_WEIGHT
from defrag.select.decontamination.files import (
    Hints,
    PlacedItem,
    explain_reading_errors,
    open_sources,
    read_items,
)
from defrag.select.decontamination.index import (
    FoldedItems,
    ItemIndex,
    SplitItem,
    WeighedItems,
    fold_items,
    weigh_pool,
)
from defrag.select.decontamination.letters import SYMBOLS
from defrag.select.decontamination.search import Match, search
from defrag.select.decontamination.sentences import Role, Sentence, split_item
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, log, parse_size, redact_url
from retrievers import Fragments

#: The report lists so many matches for each file.
_REPORTED_MATCHES = 100
_ITEMS_PER_BATCH = 2000
#: Indexing needs about so many bytes at its peak: in any case, for each letter, and for each sentence.
_BASE_BYTES = 300 << 20
_BYTES_PER_LETTER = 6
_BYTES_PER_SENTENCE = 150
#: A longer question has enough letters to do without its symbols.
_LONGEST_WITH_SYMBOLS = 400


@dataclass(frozen=True)
class Screen:
    """The saved indexes of the items. It is small, so that every task can be sent one."""

    #: The folder of each index, by whether symbols count as letters in it.
    folders: dict[bool, Path]

    def find_matches(self, documents: Fragments) -> list[Match]:
        """Return the items that the documents hold: at most one for each document and file."""
        matches: dict[tuple[int, int], Match] = {}
        for with_symbols, folder in self.folders.items():
            for match in search(ItemIndex.load(folder), documents, with_symbols):
                matches.setdefault((match.row, match.file), match)
        return sorted(matches.values())


@dataclass(frozen=True)
class Evaluation:
    """The evaluation sets of a run, ready to be searched for."""

    #: The indexes of the items, by whether symbols count as letters in them.
    indexes: dict[bool, ItemIndex]
    #: What the report says of each evaluation file, as yet without any matches.
    files: list[Contamination]
    #: What the manifest remembers of each evaluation file.
    sets: list[EvaluationSet]
    #: This changes whenever the items do.
    digest: str

    @classmethod
    def read(
        cls, paths: Sequence[Any], question_fields: Sequence[str], memory: str | int | None = None
    ) -> "Evaluation | None":
        """Read and index the evaluation sets at these paths. Return None if there are no paths.

        `question_fields` and `memory` are the values of --question-field and --memory.
        """
        if not paths:
            if question_fields:
                raise DefragError(
                    "--question-field needs --decontaminate, which names the evaluation sets that "
                    "have the field."
                )
            return None
        with tempfile.TemporaryDirectory() as scratch, explain_reading_errors():
            sources_by_path = {
                path: open_sources(path, Path(scratch, str(number)))
                for number, path in enumerate(dict.fromkeys(map(os.fspath, paths)))
            }
            all_sources = [source for sources in sources_by_path.values() for source in sources]
            hints = Hints(question_fields, all_sources)
            indexer = _Indexer(memory)
            for pool in _group_into_pools(all_sources, hints):
                indexer.add_pool(pool)
            sets = [_describe_set(file, hints) for source in all_sources for file in source.files]
        files = indexer.summarize_files()
        _check_items_are_usable(sources_by_path, files)
        indexes = indexer.build_indexes()
        digest = xxhash.xxh3_64()
        for array in itertools.chain(*indexes.values()):
            digest.update(array.view(np.uint8).data)
        return cls(indexes, files, sets, digest.hexdigest())

    def save(self, folder: Path) -> Screen:
        """Write the indexes below this folder, from which tasks map them."""
        folders = {}
        for with_symbols, index in self.indexes.items():
            folders[with_symbols] = folder / ("items-with-symbols" if with_symbols else "items")
            index.save(folders[with_symbols])
        return Screen(folders)

    def with_matches(
        self, matches: Iterable[tuple[int, ContaminationMatch]]
    ) -> list[Contamination]:
        """Return the report of each file, given all matches, each with the number of its file."""
        reports = [report | {"matches": []} for report in self.files]
        for file_number, match in matches:
            report = reports[file_number]
            report["documents"] += 1
            if report["documents"] <= _REPORTED_MATCHES:
                report["matches"].append(match)
        return reports


def _describe_set(file: InputFile, hints: Hints) -> EvaluationSet:
    """Describe an evaluation file by its bytes, which do not depend on how its items are parsed."""
    digest = xxhash.xxh3_128()
    with file.open_raw() as raw:
        while data := raw.read(1 << 20):
            digest.update(data)
    question_fields = hints.fields_for(file.name)
    return EvaluationSet(file=file.name, digest=digest.hexdigest(), question_fields=question_fields)


def _group_into_pools(sources: Sequence[Source], hints: Hints) -> Iterator[Iterator[PlacedItem]]:
    """Yield each file's items as a pool. Files of one item each form a pool with their neighbours."""

    def label_items() -> Iterator[tuple[str, PlacedItem]]:
        is_only_file = len(sources) == 1 and len(sources[0].files) <= 1
        all_items = itertools.chain.from_iterable(
            read_items(source, hints, is_only_file) for source in sources
        )
        for file, items in itertools.groupby(all_items, lambda placed: placed.file):
            first_two = list(itertools.islice(items, 2))
            pool_name = file if len(first_two) == 2 else os.path.dirname(file)
            for placed in itertools.chain(first_two, items):
                yield pool_name, placed

    for _, labelled in itertools.groupby(label_items(), lambda pair: pair[0]):
        yield (placed for _, placed in labelled)


class _Indexer:
    """Indexes one pool of items after another, and counts the items of each file."""

    def __init__(self, memory: str | int | None) -> None:
        self._memory = memory
        self._needed_bytes = _BASE_BYTES
        self._file_numbers: dict[str, int] = {}
        self._item_counts: Counter[int] = Counter()
        self._usable_counts: Counter[int] = Counter()
        self._pools: dict[bool, list[WeighedItems]] = {False: [], True: []}

    def add_pool(self, pool: Iterator[PlacedItem]) -> None:
        """Index a pool's items by their letters, or with their symbols if letters say too little."""
        with_symbols: dict[int, SplitItem] = {}
        weighed = weigh_pool(self._fold_batches(pool, with_symbols))
        self._item_counts.update(weighed.items["file"].tolist())
        is_distinctive = _add_by_item(weighed, "weight", Role.CHOICE) >= ENOUGH_WEIGHT
        needs_symbols = np.zeros(len(weighed.items), bool)
        needs_symbols[list(with_symbols)] = True
        needs_symbols &= ~is_distinctive
        self._keep_usable(weighed, ~needs_symbols, with_symbols=False)
        if needs_symbols.any():
            items = [with_symbols[number] for number in np.flatnonzero(needs_symbols).tolist()]
            weighed = weigh_pool([fold_items(items, with_symbols=True)])
            self._keep_usable(weighed, np.ones(len(items), bool), with_symbols=True)

    def _fold_batches(
        self, pool: Iterator[PlacedItem], with_symbols: dict[int, SplitItem]
    ) -> Iterator[FoldedItems]:
        """Fold a pool's items. Those that may need their symbols are also put in `with_symbols`."""
        numbered = enumerate(pool)
        while placed_items := list(itertools.islice(numbered, _ITEMS_PER_BATCH)):
            batch = []
            for number, (item, file, line) in placed_items:
                file_number = self._file_numbers.setdefault(file, len(self._file_numbers))
                batch.append(SplitItem(split_item(item), file_number, line))
                if len(item.question) <= _LONGEST_WITH_SYMBOLS and _has_symbols(
                    batch[-1].sentences
                ):
                    with_symbols[number] = batch[-1]
            folded = fold_items(batch, with_symbols=False)
            self._check_memory(folded, file)
            yield folded

    def _check_memory(self, folded: FoldedItems, file: str) -> None:
        self._needed_bytes += _BYTES_PER_LETTER * len(folded.letters)
        self._needed_bytes += _BYTES_PER_SENTENCE * len(folded.sentences)
        if self._memory and self._needed_bytes > parse_size("--memory", self._memory):
            raise DefragError(
                f"The evaluation items need more than --memory {self._memory}, which ran out while "
                f"{file} was read. Raise --memory: the items take about {_BYTES_PER_LETTER + 2} "
                f"bytes for each of their letters, beyond the first {_BASE_BYTES >> 20} MB."
            )

    def _keep_usable(self, pool: WeighedItems, is_wanted: Array, with_symbols: bool) -> None:
        """Keep a pool, with the seeds of those wanted items that are long enough to be found."""
        question_lengths = _add_by_item(pool, "length", Role.QUESTION)
        other_lengths = _add_by_item(pool, "length", Role.PASSAGE) - question_lengths
        is_long_enough = np.where(
            other_lengths > 0,
            question_lengths + other_lengths >= ENOUGH_LETTERS_IF_COMPLETE,
            question_lengths >= ENOUGH_WEIGHT,
        )
        is_wanted = is_wanted & is_long_enough & (question_lengths > 0)
        seeds = pool.seeds[is_wanted[pool.seeds["item"]]]
        self._usable_counts.update(pool.items["file"][np.unique(seeds["item"])].tolist())
        if len(seeds) > 0:
            self._pools[with_symbols].append(pool._replace(seeds=seeds))

    def summarize_files(self) -> list[Contamination]:
        """Return the report of each file that has items, as yet without any matches."""
        return [
            Contamination(
                file=name,
                items=self._item_counts[number],
                unusable=self._item_counts[number] - self._usable_counts[number],
                documents=0,
                matches=[],
            )
            for name, number in self._file_numbers.items()
        ]

    def build_indexes(self) -> dict[bool, ItemIndex]:
        return {key: ItemIndex.join(pools) for key, pools in self._pools.items() if pools}


def _has_symbols(sentences: Sequence[Sentence]) -> bool:
    question = "".join(sentence.text for sentence in sentences if sentence.role == Role.QUESTION)
    return sum(map(question.count, SYMBOLS)) >= 2


def _add_by_item(pool: WeighedItems, column: str, last_role: Role) -> Array:
    """Return each item's sum of a column, over its sentences of the roles up to `last_role`."""
    item_of_sentence = np.arange(len(pool.items)).repeat(pool.items["sentences"])
    values = pool.sentences[column] * (pool.sentences["role"] <= last_role)
    return np.bincount(item_of_sentence, values, len(pool.items))


def _check_items_are_usable(
    sources_by_path: dict[Any, list[Source]], files: list[Contamination]
) -> None:
    """Warn of items that cannot be looked for. It is an error if a path has no others.

    A file with a single item is exempt, unless no file has a usable one, since a shell may have
    named each file of a folder.
    """
    by_name = {file["file"]: file for file in files}
    unusable = sum(file["unusable"] for file in files)
    total = sum(file["items"] for file in files)
    for path, sources in sources_by_path.items():
        names = [
            name for source in sources for name in (source.name, *(f.name for f in source.files))
        ]
        of_path = [by_name[name] for name in dict.fromkeys(names) if name in by_name]
        item_count = sum(file["items"] for file in of_path)
        if item_count == 0:
            raise DefragError(
                f"--decontaminate {redact_url(path)}: This evaluation set has no items. Check the "
                "path."
            )
        has_usable = sum(file["unusable"] for file in of_path) < item_count
        if not has_usable and (item_count > 1 or unusable == total):
            raise DefragError(
                f"--decontaminate {redact_url(path)}: This evaluation set cannot be used, because "
                "all of its questions are empty, or too short to look for. If another field holds "
                "them, name it with --question-field."
            )
    if unusable:
        worst = max(files, key=lambda file: file["unusable"])
        log.warning(
            "%d of the %d evaluation items are empty or too short to look for, such as %d in %s. "
            "Documents that hold them are not dropped.",
            *(unusable, total, worst["unusable"], worst["file"]),
        )
