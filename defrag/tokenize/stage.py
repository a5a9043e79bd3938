"""The tokenize stage of `pack` saves the inputs as blocks of tokens, and returns the document table.

A block's file is named by its source and its number there, so a later run reuses every block whose
input has not changed.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import Field, merge_field_types
from defrag.documents.table import Block, BlockSummary, DocumentTable, TokenStore, build_index
from defrag.folder.manifest import TOKENIZER, InputEntry
from defrag.folder.output import WorkFolders
from defrag.options import Settings
from defrag.read.sources import NumberedBlocks, Source, describe_sources, distribute_blocks
from defrag.support.arrays import Array, lengths_to_offsets
from defrag.support.errors import DefragError
from defrag.support.files import (
    Checksum,
    compute_checksum,
    compute_digest,
    load_array,
    load_json,
    open_atomic,
    save_array,
    save_json,
)
from defrag.support.workers import Workers
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import BackendMismatch, Tokenizer, load_stored_tokenizer
from retrievers.kernels import start_numba
from retrievers.terms import get_character_table
from retrievers.values import FieldType

_INDEX_FILE = "index.npy"
_INPUTS_FILE = "inputs.json"


class Tokenized(NamedTuple):
    """The result of the tokenize stage."""

    table: DocumentTable
    #: The type of each stored field's column, over all blocks.
    field_types: dict[str, FieldType | None]
    #: The positions of the blocks in which a bad record was set aside.
    blocks_with_bad_records: list[int]
    #: The warnings from reading and tokenizing, for the report.
    notes: list[str]
    #: The checksum of the tokenizer's file in the staged folder, by its name.
    files: dict[str, Checksum]


def tokenize(
    sources: Sequence[Source],
    block_tokenizer: BlockTokenizer,
    will_retrieve: bool,
    work: WorkFolders,
    workers: Workers,
) -> Tokenized:
    """Tokenize all sources into `work.tokens`, on the workers.

    While it waits for them, this process loads what planning will need, which is more if the
    strategy `will_retrieve`.
    """
    tokenizer = block_tokenizer.tokenizer
    files = save_tokenizer(tokenizer, work.staged)
    block_files = _BlockFiles(block_tokenizer, work.tokens, work.staged)
    entries = [source.entries() for source in sources]
    source_keys = [int(compute_digest(of_source)[:15], 16) for of_source in entries]

    def load_what_planning_needs() -> None:
        start_numba()
        if will_retrieve and workers.one_process:
            get_character_table()
            block_files.load_pieces()

    def tokenize_everything() -> dict[tuple[int, int], BlockSummary]:
        is_fast = block_files.is_fast_trusted() and tokenizer.trusts_fast
        block_files.folder_of(is_fast).mkdir(exist_ok=True)
        total_bytes = sum(source.size for source in sources)
        progress = (total_bytes, _count_bytes_done(block_files.folder_of(is_fast)))
        with distribute_blocks(sources, workers, work.shards) as shares:
            tasks = [
                (block_files, is_fast, source, source_keys[source], share)
                for source, share in shares
            ]
            results = workers.run(
                "tokenizing", _tokenize_share, tasks, "B", progress, load_what_planning_needs
            )
        return dict(sorted(block for result in results for block in result.items()))

    blocks = block_tokenizer.with_fallback(tokenize_everything)
    summaries = list(blocks.values())
    block_tokenizer.check_blocks(summaries, describe_sources(sources))
    index = _index_blocks(blocks, source_keys, [len(of_source) for of_source in entries])
    save_array(work.tokens / _INDEX_FILE, index)
    save_json(work.tokens / _INPUTS_FILE, [entry for of_source in entries for entry in of_source])

    table = DocumentTable(
        open_store=block_files.open_store,
        load_inputs=_SavedInputs(work.tokens / _INPUTS_FILE).load,
        block_count=len(summaries),
        record_count=sum(summary["ledger"]["records"] for summary in summaries),
        token_dtype=tokenizer.dtype,
        eos_id=tokenizer.eos_id,
        has_targets=any(summary["fitted_to"] and summary["tokens"] for summary in summaries),
    )
    notes = [note for source in sources for note in source.notes]
    notes += block_tokenizer.log_notices(
        summaries, lambda position: int(index["first_line"][position])
    )
    return Tokenized(
        table=table,
        field_types=merge_field_types(summary["fields"] for summary in summaries),
        blocks_with_bad_records=[
            position
            for position, summary in enumerate(summaries)
            if summary["ledger"]["records_set_aside"]
        ],
        notes=notes,
        files=files,
    )


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> dict[str, Checksum]:
    """Write tokenizer.json into a folder and return its checksum. `bytes` needs no such file."""
    if tokenizer.definition is None:
        return {}
    with open_atomic(folder / TOKENIZER) as file:
        file.write(tokenizer.definition.encode())
    return {TOKENIZER: compute_checksum(folder / TOKENIZER)}


@dataclass(frozen=True)
class _BlockFiles:
    """The blocks on disk, together with the tokenizer that makes them. Tasks are sent this."""

    block_tokenizer: BlockTokenizer
    folder: Path
    #: The folder that holds the tokenizer's file.
    tokenizer_folder: Path

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes in size, so another process reads it from disk, once.
        block_tokenizer = self.block_tokenizer
        identity = json.dumps(block_tokenizer.tokenizer.identity())
        arguments = (
            block_tokenizer.settings,
            block_tokenizer.fields,
            block_tokenizer.strategy_cuts,
            block_tokenizer.optional_fields,
        )
        return _unpickle_block_files, (self.folder, self.tokenizer_folder, identity, arguments)

    def folder_of(self, is_fast: bool) -> Path:
        """Return the folder for the blocks of the fast tokenizer back end, or of `tokenizers`."""
        return self.folder / ("fast" if is_fast else "reference")

    def is_fast_trusted(self) -> bool:
        """Return False once any process or earlier run has fallen back to `tokenizers`."""
        return not self.folder_of(is_fast=False).exists()

    def path_of(self, is_fast: bool, source_key: int, number: int) -> Path:
        return self.folder_of(is_fast) / f"{source_key}-{number}.arrow"

    def load_pieces(self) -> Sequence[bytes]:
        """Return the bytes that each token id stands for. The vocabulary caches them."""
        return self.block_tokenizer.tokenizer.vocabulary.pieces

    def open_store(self, prefetch: bool) -> TokenStore:
        """Open the finished blocks for one task."""
        index = load_array(self.folder / _INDEX_FILE)
        is_fast = self.is_fast_trusted()

        @functools.lru_cache(maxsize=1)  # A task asks for one block several times in a row.
        def open_block(position: int) -> Block:
            path = self.path_of(is_fast, index["source"][position], index["number"][position])
            return Block.open(path, prefetch)

        return TokenStore(index, open_block, self.load_pieces())


@dataclass
class _SavedInputs:
    """The manifest's entries for the inputs. They can be many, so tasks read them from a file."""

    path: Path
    _entries: list[InputEntry] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavedInputs, (self.path,)

    def load(self) -> list[InputEntry]:
        if self._entries is None:
            self._entries = load_json(self.path)
        if self._entries is None:
            raise DefragError(f"{self.path} was damaged during the run; run the command again")
        return self._entries


def _unpickle_block_files(
    folder: Path,
    tokenizer_folder: Path,
    identity: str,
    arguments: tuple[Settings, Sequence[Field], bool, Sequence[Field]],
) -> _BlockFiles:
    tokenizer = _load_tokenizer_once(tokenizer_folder, identity)
    return _BlockFiles(BlockTokenizer(tokenizer, *arguments), folder, tokenizer_folder)


@functools.lru_cache(maxsize=2)
def _load_tokenizer_once(folder: Path, identity: str) -> Tokenizer:
    return load_stored_tokenizer(folder, json.loads(identity))


def _tokenize_share(
    block_files: _BlockFiles, is_fast: bool, source: int, source_key: int, share: NumberedBlocks
) -> dict[tuple[int, int], BlockSummary]:
    """Tokenize and save one task's share of a source's blocks, unless an earlier run has done so.

    Returns their summaries, by the number of the source and the number of the block in it.
    """
    block_tokenizer = block_files.block_tokenizer
    if not is_fast:
        block_tokenizer.tokenizer.trusts_fast = False
    summaries = {}
    for number, read_records in share:
        if is_fast != block_files.is_fast_trusted():
            raise BackendMismatch
        path = block_files.path_of(is_fast, source_key, number)
        saved_block = Block.open(path) if path.exists() else None
        block = block_tokenizer.tokenize_block(read_records, saved_block)
        if block is not saved_block:
            block.save(path)
        summaries[source, number] = block.summary
    return summaries


def _index_blocks(
    blocks: dict[tuple[int, int], BlockSummary], source_keys: list[int], input_counts: list[int]
) -> Array:
    """Return the token store's index, from the blocks' summaries by source and number, in order.

    Each source has a key that names its files, and a count of its entries in the manifest.
    """
    index = build_index(list(blocks.values()))
    sources, numbers = np.array(list(blocks)).T
    lines_before = lengths_to_offsets([summary["line_count"] for summary in blocks.values()])[:-1]
    first_block_of_source = np.searchsorted(sources, sources)
    index["first_line"] = lines_before - lines_before[first_block_of_source]
    index["input"] = lengths_to_offsets(input_counts)[sources]
    index["source"] = np.array(source_keys)[sources]
    index["number"] = numbers
    return index


def _count_bytes_done(folder: Path) -> Callable[[], int]:
    """Return a function that tells the progress bar how much input the saved blocks stand for."""
    input_bytes: dict[Path, int] = {}

    def count() -> int:
        for path in set(folder.glob("*.arrow")) - input_bytes.keys():
            input_bytes[path] = Block.open(path).summary["input_bytes"]
        return sum(input_bytes.values())

    return count
