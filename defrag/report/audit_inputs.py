"""This module is the audit's last step: it checks a folder's documents against the inputs.

`defrag.report.audit` has summarized each document of the folder as a length and a digest. Here the
inputs are read and tokenized again, and must give the same. The fast back end does the tokenizing,
and the `tokenizers` library checks a sample of its work. That library does all of it for an
independent audit, for a small folder, and before any fault is reported.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import hash_spans
from defrag.documents.frames import hash_frames
from defrag.folder import manifest
from defrag.folder.reader import StoredFolder
from defrag.options import LayoutOptions, PathString, ReadOptions, TokenizeOptions
from defrag.read.inputs import Inputs, as_paths, find_sources
from defrag.read.records import MAX_RECORD_BYTES, RecordBlock, read_by_columns
from defrag.read.sources import NumberedBlocks, Source, bundle_small_files, distribute_blocks
from defrag.settings import LAYOUT_INPUTS, Settings
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, log
from defrag.support.files import load_array, save_array
from defrag.support.workers import Workers
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.documents import TokenizedRecords
from defrag.tokenize.tokenizer import BackendMismatch, Tokenizer, load_stored_tokenizer

#: What a packed folder says about one record.
SUMMARY_DTYPE = np.dtype(
    [
        # The length of its document, or 0 if the folder has no spans of it.
        ("length", np.int64),
        # The sum of the hashes of the (position, token) pairs that are placed in chunks.
        ("digest", np.uint64),
        # If left-out.parquet lists the record, one more than the tokens stated there. Otherwise 0.
        ("listed", np.int64),
    ]
)

#: `tokenizers` checks this share of the texts. That takes about a quarter as long as the fast back
#: end takes for all of them.
_AUDITED_SHARE = 1 / 256
#: `tokenizers` encodes so many tokens in about the time that the fast back end needs to load.
_MAX_TOKENS_WITHOUT_FAST = 200_000

_ADVICE = "Check that these are the inputs that were packed, unchanged and in the same order."

# These options decide which tokens a record has, so the audit uses the folder's values for them.
_READING_OPTIONS = {
    *ReadOptions.__annotations__,
    *TokenizeOptions.__annotations__,
    *LayoutOptions.__annotations__,
    *LAYOUT_INPUTS,
    "where",
}


@dataclass(frozen=True)
class DocumentSummaries:
    """Scratch files with a row of SUMMARY_DTYPE for each record that a folder was packed from."""

    directory: Path
    record_count: int
    #: Each file holds one partition of so many consecutive records.
    partition_size: int

    @property
    def partition_count(self) -> int:
        return (self.record_count + self.partition_size - 1) // self.partition_size

    def save(self, partition: int, rows: Array) -> None:
        save_array(self._get_path(partition), rows)

    def load(self, first_doc: int, stop_doc: int) -> Array:
        """Return the rows from `first_doc` up to `stop_doc`, or fewer if the records end before."""
        first_partition = first_doc // self.partition_size
        stop_partition = (stop_doc + self.partition_size - 1) // self.partition_size
        parts = [np.zeros(0, SUMMARY_DTYPE)]
        for partition in range(first_partition, min(stop_partition, self.partition_count)):
            rows = load_array(self._get_path(partition))
            partition_start = partition * self.partition_size
            parts.append(rows[max(first_doc - partition_start, 0) : stop_doc - partition_start])
        return np.concatenate(parts)

    def _get_path(self, partition: int) -> Path:
        return self.directory / f"documents-{partition}.npy"


class _BlockSize(NamedTuple):
    """The number of records in one block. These sort in the order of the input."""

    source_number: int
    block_number: int
    records: int


class _BlockFault(NamedTuple):
    """What is wrong in the block that begins with `first_doc`. These sort in the input's order."""

    first_doc: int
    message: str


class _ShareCheck(NamedTuple):
    """What one task found in its share of the blocks."""

    #: The "documents" and "tokens" that the folder lacks, presumably as the other split has them.
    other_split: Counter[str]
    #: The first fault, at which the task stopped.
    fault: _BlockFault | None


def check_inputs(
    folder: StoredFolder,
    inputs: Inputs,
    summaries: DocumentSummaries,
    workers: Workers,
    *,
    independent: bool,
) -> None:
    """Raise a DefragError unless the inputs give exactly the documents that `summaries` describes."""
    scratch = summaries.directory
    is_fast = not independent and folder.manifest["ledger"]["tokens_in"] > _MAX_TOKENS_WITHOUT_FAST
    is_repack = not folder.traits.numbers_splits_separately
    sources = []
    for number, (name, of_source) in enumerate(_divide_inputs(folder, inputs).items()):
        tokenizing = _load_block_checker(folder, name, is_fast).block_tokenizer
        reading = tokenizing.tokenizer.make_read_context(tokenizing.settings, folder.path)
        reading.follows_earlier_rules = folder.traits.follows_earlier_rules
        reading.may_lack_splits = bool(name)
        spool = scratch / f"source-{number}" if name else scratch
        for source in find_sources(
            of_source, reading, spool, is_repack=is_repack, allows_overlap=True, workers=workers
        ):
            source.source_name = name
            sources.append(source)
    sources = bundle_small_files(sources)

    # Records are counted first, so that each task knows its documents' numbers.
    first_docs, record_count = _number_blocks(sources, scratch, workers)

    def check_all(is_fast: bool) -> list[_ShareCheck]:
        with distribute_blocks(sources, workers, scratch) as shares:
            tasks = [
                (folder, sources[source].source_name, is_fast, summaries, first_docs[source], share)
                for source, share in shares
            ]
            return workers.run("checking inputs", _check_share, tasks)

    try:
        checks = check_all(is_fast)
    except BackendMismatch:
        log.warning(
            "The fast tokenizer disagreed with the 'tokenizers' library, so all inputs are checked "
            "again with that library."
        )
        checks = check_all(is_fast=False)

    faults = [check.fault for check in checks if check.fault is not None]
    if faults:
        # The earliest in the input is reported, whichever task found it.
        raise DefragError(min(faults).message)
    if record_count != summaries.record_count:
        raise DefragError(
            f"The inputs have {record_count:,} records, but the folder was packed from "
            f"{summaries.record_count:,}. {_ADVICE}"
        )
    if not folder.is_validation:
        _check_held_out_totals(folder, checks)


def _divide_inputs(folder: StoredFolder, inputs: Inputs) -> dict[str, Inputs]:
    """Return the inputs of each of the folder's named sources. If it has none, the name is empty."""
    counts = {
        source["name"]: source["input_count"]
        for source in folder.manifest["settings"].get("sources", ())
    }
    if not counts:
        return {"": inputs}
    paths = as_paths(inputs) or []
    if len(paths) != sum(counts.values()):
        expected = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise DefragError(
            f"{folder.path} was packed from named sources. Pass its recipe with --config, or name "
            f"their inputs in the same order ({expected}), with any glob in quotes."
        )
    remaining = map(PathString, paths)
    return {name: list(islice(remaining, count)) for name, count in counts.items()}


def _number_blocks(
    sources: Sequence[Source], scratch: Path, workers: Workers
) -> tuple[list[dict[int, int]], int]:
    """Return the number of each block's first record, as [source][block], and the total of records."""
    with distribute_blocks(sources, workers, scratch) as shares:
        sizes_by_task = workers.run("counting records", _count_records, shares)
    first_docs: list[dict[int, int]] = [{} for _ in sources]
    record_count = 0
    for size in sorted(size for sizes in sizes_by_task for size in sizes):
        first_docs[size.source_number][size.block_number] = record_count
        record_count += size.records
    return first_docs, record_count


def _count_records(source_number: int, share: NumberedBlocks) -> list[_BlockSize]:
    """Count the records in each block of one task's share of a source."""
    sizes = []
    for block_number, read_block in share:
        records = len(read_by_columns(read_block, MAX_RECORD_BYTES).lines)
        sizes.append(_BlockSize(source_number, block_number, records))
    return sizes


def _check_share(
    folder: StoredFolder,
    source_name: str,
    is_fast: bool,
    summaries: DocumentSummaries,
    first_docs: dict[int, int],
    share: NumberedBlocks,
) -> _ShareCheck:
    """Check one task's blocks, up to the first fault. `first_docs` has each block's first document."""
    other_split = Counter[str]()
    for block_number, read_block in share:
        first_doc = first_docs[block_number]
        block = read_by_columns(read_block, MAX_RECORD_BYTES)
        checker = _load_block_checker(folder, source_name, is_fast)
        message = checker.find_fault(block, first_doc, summaries, other_split)
        if message is None:
            continue
        if is_fast:  # A valid folder must never be blamed for a mistake of the fast back end.
            reference_checker = _load_block_checker(folder, source_name, False)
            if reference_checker.find_fault(block, first_doc, summaries, Counter()) != message:
                raise BackendMismatch
        return _ShareCheck(other_split, _BlockFault(first_doc, message))
    return _ShareCheck(other_split, None)


def _check_held_out_totals(folder: StoredFolder, checks: list[_ShareCheck]) -> None:
    """Check that a training folder lacks just as many documents and tokens as it says it held out."""
    lacking = Counter[str]()
    for check in checks:
        lacking.update(check.other_split)
    held_out: Mapping[str, object] = folder.manifest["report"].get("validation") or {}
    if any(count != held_out.get(name, 0) for name, count in lacking.items()):
        raise DefragError(
            "The folder does not match these inputs. If it was repacked from other folders, verify "
            f"it against those. It lacks {lacking['documents']:,} of the inputs' documents, with "
            f"{lacking['tokens']:,} tokens, but says that it held out "
            f"{held_out.get('documents', 0):,} for validation."
        )


@lru_cache(maxsize=1)
def _load_block_checker(folder: StoredFolder, source_name: str, is_fast: bool) -> "_BlockChecker":
    """Return a source's checker. It is cached, so that not every block builds one."""
    return _BlockChecker(folder, source_name, _load_tokenizer(folder, is_fast))


@lru_cache(maxsize=1)
def _load_tokenizer(folder: StoredFolder, is_fast: bool) -> Tokenizer:
    tokenizer = load_stored_tokenizer(folder.location, folder.layout["tokenizer"])
    tokenizer.trusts_fast = is_fast
    tokenizer.audited_share = _AUDITED_SHARE
    return tokenizer


class _BlockChecker:
    """Tokenizes blocks of records with a folder's settings, and compares them with its documents."""

    def __init__(self, folder: StoredFolder, source_name: str, tokenizer: Tokenizer) -> None:
        self._manifest = folder.manifest
        self._is_validation = folder.is_validation
        recorded = folder.manifest["settings"]
        for source in recorded.get("sources", ()):
            if source["name"] == source_name:
                recorded = recorded | source
        options = {name: recorded[name] for name in recorded.keys() & _READING_OPTIONS}
        settings = Settings.from_options(folder.chunk_size, options)
        self.block_tokenizer = BlockTokenizer(
            tokenizer,
            settings,
            is_auditing=True,
            follows_earlier_rules=folder.traits.follows_earlier_rules,
        )

        dropped = np.array(folder.manifest["ledger"]["spans_left_out"], np.int64).reshape(-1, 3)
        #: The spans that the ledger drops, sorted by document, in the rows doc, start and length.
        self._dropped_spans = dropped[np.argsort(dropped[:, 0])].T.copy()
        self._set_aside_docs = _read_set_aside_docs(folder)

    def find_fault(
        self,
        block: RecordBlock,
        first_doc: int,
        summaries: DocumentSummaries,
        other_split: Counter[str],
    ) -> str | None:
        """Return a message about the block's first record that the folder has wrong, or None.

        `first_doc` is the number of the block's first record. If the folder is one of two splits,
        the "documents" and "tokens" that it lacks are no fault, and are added to `other_split`.
        """
        stop_doc = first_doc + len(block.lines)
        summary = summaries.load(first_doc, stop_doc)
        if len(summary) < len(block.lines):
            place = block.describe_location(len(summary))
            return (
                f"{place}: The folder was packed from only {summaries.record_count:,} records, and "
                f"this is one more. {_ADVICE}"
            )

        # The folder states more tokens than a chunk has only for an example that it left out whole.
        stated_lengths = np.maximum(summary["length"], summary["listed"] - 1)
        is_left_out = stated_lengths > self.block_tokenizer.settings.chunk_size
        if self._is_validation:  # Only the training folder lists the records that were left out.
            is_left_out |= stated_lengths == 0
        documents, _ = self.block_tokenizer.tokenize_records(block, {}, is_left_out)
        # This becomes the number of tokens that the folder should account for in its spans.
        lengths = documents.lengths.copy()

        set_aside = self._set_aside_docs[_find_range(self._set_aside_docs, first_doc, stop_doc)]
        lengths[set_aside - first_doc] = 0

        is_listed = summary["listed"] > 0
        is_listed_wrongly = is_listed & (summary["listed"] != lengths + 1)
        if is_listed_wrongly.any():
            place = block.describe_location(int(is_listed_wrongly.argmax()))
            return (
                f"{place}: This record was dropped, but it has other tokens than {manifest.LEFT_OUT} "
                f"says. {_ADVICE}"
            )
        lengths[is_listed] = 0

        if "split" in self._manifest:
            is_elsewhere = (summary["length"] == 0) & (lengths > 0)
            other_split["documents"] += int(is_elsewhere.sum())
            other_split["tokens"] += int(lengths[is_elsewhere].sum())
            lengths[is_elsewhere] = 0

        is_wrong = lengths != summary["length"]
        if not is_wrong.any():
            digests = self._digest_placed_tokens(documents, lengths, first_doc, stop_doc)
            is_wrong = digests != summary["digest"]
        if not is_wrong.any():
            return None
        row = int(is_wrong.argmax())
        return self._describe_mismatch(block, row, first_doc, is_absent=summary["length"][row] == 0)

    def _digest_placed_tokens(
        self, documents: TokenizedRecords, lengths: Array, first_doc: int, stop_doc: int
    ) -> Array:
        """Return the digest of each document's first `lengths` tokens, less its dropped spans."""
        targets = None
        if documents.targets is not None and documents.is_example[lengths > 0].any():
            targets = documents.targets.view(np.uint8)
        elif self._manifest["has_targets"]:  # Beside examples, every token of a text is a target.
            targets = np.ones(len(documents.tokens), np.uint8)
        origins = documents.offsets[:-1].copy()
        digests = hash_spans(documents.tokens, targets, origins, np.zeros_like(lengths), lengths)

        in_block = _find_range(self._dropped_spans[0], first_doc, stop_doc)
        dropped_docs, dropped_starts, dropped_lengths = self._dropped_spans[:, in_block].copy()
        rows = dropped_docs - first_doc
        dropped_origins = origins[rows] + dropped_starts
        dropped_digests = hash_spans(
            documents.tokens, targets, dropped_origins, dropped_starts, dropped_lengths
        )
        np.subtract.at(digests, rows, dropped_digests)
        if documents.frames:
            placed_lengths = lengths.copy()
            np.subtract.at(placed_lengths, rows, dropped_lengths)
            frame_hashes = hash_frames([documents.frames.get(row) for row in range(len(lengths))])
            digests += frame_hashes * placed_lengths.astype(np.uint64)
        return digests

    def _describe_mismatch(
        self, block: RecordBlock, row: int, first_doc: int, *, is_absent: bool
    ) -> str:
        """Word the fault of a record whose tokens differ from the folder's, or are absent there."""
        packed_inputs = [entry["name"] for entry in self._manifest["inputs"] if "packed" in entry]
        if is_absent and packed_inputs and not block.is_packed:
            # The folder that this one was repacked from may have dropped the record.
            return (
                f"{block.describe_location(row)}: This record is not in the folder, which was "
                f"repacked from {packed_inputs[0]}. Verify it against that folder instead."
            )
        fault = (
            f"{block.describe_location(row)}: The record for document {first_doc + row} has other "
            "tokens in the folder"
        )
        if not self._manifest.get("has_frames"):
            return f"{fault}. {_ADVICE}"
        if packed_inputs and not block.is_packed:
            return (
                f"{fault}. It may have kept the layout of {packed_inputs[0]}, from which the folder "
                "was repacked, so verify it against that folder."
            )
        return f"{fault}, or another path or repository name. {_ADVICE}"


def _read_set_aside_docs(folder: StoredFolder) -> Array:
    """Return the sorted numbers of the bad records that `pack` set aside.

    The audit cannot find all of them itself, since some are bad in a field that it does not read.
    """
    if manifest.SET_ASIDE not in folder.manifest["files"]:
        return np.zeros(0, np.int64)
    with folder.get_checked_path(manifest.SET_ASIDE).open("rb") as file:
        docs = [json.loads(line)["doc"] for line in file]
    return np.sort(np.array(docs, np.int64))


def _find_range(sorted_docs: Array, first_doc: int, stop_doc: int) -> slice:
    """Return the slice of `sorted_docs` whose values are at least `first_doc` and below `stop_doc`."""
    first, stop = sorted_docs.searchsorted([first_doc, stop_doc])
    return slice(first, stop)
