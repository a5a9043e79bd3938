"""Read a packed folder by the chunk or by the shard, and check all that is read.

Everything that comes after packing reads through this module: loaders, exports, reports, repacking,
`shuffle` and `remove`. It has three layers:

    FolderReader    serves chunks and shards, given some way to reach their files
    StoredFolder    is the FolderReader of a finished folder, and holds its manifest
    FolderFiles     reaches the files, and checks them against the manifest's checksums

No file stays open between reads. caching.py adds variants for a folder in an object store, and for
one that is still being written.
"""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import orjson
import pyarrow as pa

from defrag import earlier_releases
from defrag.documents.buffer import CONSTRAINT, KEPT, Field
from defrag.folder.manifest import (
    EXCLUDED,
    MANIFEST,
    RESTORE_ADVICE,
    EvaluationSet,
    FolderLayout,
    InputEntry,
    PackRun,
    count_records,
    count_shards,
    is_hashes_file_name,
    list_required_shard_files,
    read_manifest,
    shard_file_name,
)
from defrag.folder.shards import (
    INDEX_ENTRY,
    Chunk,
    Chunks,
    IndexedChunk,
    Shard,
    append_hashes,
    compute_chunk_checksum,
    get_row_formats,
    open_rows,
    open_spans,
    select_index_columns,
)
from defrag.support.arrays import Array, lengths_to_offsets
from defrag.support.errors import DefragError
from defrag.support.files import Checksum, compute_checksum, compute_digest, read_file_stamp
from defrag.support.stores import Location, Url

T = TypeVar("T")

# How often a read is tried again when another process evicts the cached copy that it needs.
_MAX_EVICTION_RETRIES = 50
# About how much larger a file's content is in memory. Spans are compressed, and targets are bits.
_MEMORY_PER_STORED_BYTE = {"chunks": 1, "spans": 8, "targets": 8}


class FolderReader(ABC):
    """A packed folder as a sequence of chunks in training order.

    Attributes:
        path: The folder as the user named it, for messages.
        location: The folder's absolute path or URL.
    """

    is_validation = False

    def __init__(self, path: Location, layout: FolderLayout) -> None:
        self.path = path
        self.location = path.absolute()
        self.layout = layout
        self.chunk_size = layout["chunk_size"]
        self._row_formats = get_row_formats(layout)

    @abstractmethod
    def read_shard_files(self, shard_number: int, read: Callable[["FolderFiles"], T]) -> T:
        """Call `read` with the files that hold this shard, and return its result.

        `read` may be called again if a file disappears while it runs.
        """

    def __len__(self) -> int:
        return self.layout["chunks"]

    def __getitem__(self, index: int) -> Chunk:
        chunks, row = self.locate(index)
        return chunks[row]

    def locate(self, index: int) -> tuple[Chunks, int]:
        """Read and check one chunk. Return a `Chunks` that holds it, and its row there."""
        if not 0 <= index < len(self):
            raise DefragError(f"{self.path} has chunks 0 to {len(self) - 1}, not {index}.")
        shard_number, row = divmod(int(index), self.layout["chunks_per_shard"])
        chunk = self.read_shard_files(shard_number, partial(self._read_chunk, shard_number, row))
        return chunk, 0

    def shard(self, shard_number: int, *, with_hashes: bool = False) -> Chunks:
        """Return a shard. Its spans are read now, and its tokens and targets when they are used.

        With `with_hashes`, its table gains the column CONTENT_HASH if the shard has a hashes file.
        """
        chunk_numbers = self._get_chunk_numbers(shard_number)
        spans_name = shard_file_name("spans", shard_number)
        hashes_name = shard_file_name("hashes", shard_number)

        def read_table(files: FolderFiles) -> tuple[pa.Table, Array]:
            table, starts = open_spans(files.get_checked_path(spans_name), chunk_numbers)
            if with_hashes and hashes_name in files.checksums:
                table = append_hashes(table, files.get_checked_path(hashes_name))
            return table, starts

        table, starts = self.read_shard_files(shard_number, read_table)
        return Shard(
            table,
            starts,
            numbers=np.arange(chunk_numbers.start, chunk_numbers.stop),
            open_tokens=partial(self.map_rows, shard_number, "chunks"),
            open_target_bits=partial(self.map_rows, shard_number, "targets"),
        )

    def shards(self) -> Iterator[Chunks]:
        """Yield every shard in order, without its content hashes."""
        for shard_number in range(count_shards(self.layout)):
            yield self.shard(shard_number)

    def map_rows(self, shard_number: int, kind: str) -> Any:
        """Check and memory-map a shard's "chunks" or "targets" file, which has a row per chunk.

        Return None for the targets of a folder that has none.
        """
        if kind not in self._row_formats:
            return None
        name = shard_file_name(kind, shard_number)
        row_count = len(self._get_chunk_numbers(shard_number))

        def map_file(files: FolderFiles) -> Array:
            return open_rows(files.get_checked_path(name), row_count, self._row_formats[kind])

        return self.read_shard_files(shard_number, map_file)

    def _get_chunk_numbers(self, shard_number: int) -> range:
        """Return the numbers of the chunks in a shard."""
        shard_size = self.layout["chunks_per_shard"]
        first = shard_number * shard_size
        return range(first, min(first + shard_size, len(self)))

    def _read_chunk(self, shard_number: int, row: int, files: "FolderFiles") -> IndexedChunk:
        """Read the chunk in one row of a shard, without reading the rest of the shard."""
        chunk_numbers = self._get_chunk_numbers(shard_number)
        chunk_rows = []  # the chunk's tokens and then perhaps its targets, each of shape [1, width]
        for kind, (width, dtype) in self._row_formats.items():
            name = shard_file_name(kind, shard_number)
            row_bytes = width * dtype.itemsize
            # The offset is counted from the file's end, so that its header need not be read.
            offset = files.checksums[name]["bytes"] - (len(chunk_numbers) - row) * row_bytes
            data = files.read_range(name, offset, row_bytes)
            chunk_rows.append(np.frombuffer(data, dtype).reshape(1, width))

        if shard_file_name("index", shard_number) in files.checksums:
            columns = _read_indexed_spans(files, shard_number, row, chunk_rows)
        else:
            kinds = list(self._row_formats)
            columns = _read_unindexed_spans(files, shard_number, row, chunk_numbers, kinds)
        target_bits = chunk_rows[1] if self.layout["has_targets"] else None
        return IndexedChunk(chunk_rows[0], target_bits, columns, chunk_numbers[row])


class StoredFolder(FolderReader):
    """A finished packed folder, on a local disk or in an object store.

    It opens even if files are missing or damaged, since it may be opened only to be replaced.

    Attributes:
        is_blend: Whether `shuffle` made it from several folders. A blend may repeat a document or
            hold only a part of one, and each of its sources numbers its own documents.
        runs: The runs of `pack` that made it: one for each source of a blend, and otherwise one.
        held_out: For each run, whether it made a validation split, or None if it made no split.
        constraints: For each run that lists its grouping constraints, their fields by option.
        traits: How the folder must be treated if an earlier release wrote it.
    """

    def __init__(self, path: Location) -> None:
        self._files = _open_files(path)
        # This is taken before the manifest is read, so that no change in between goes unnoticed.
        self._manifest_stamp = self._files.get_manifest_stamp()
        self.manifest = read_manifest(path)
        self._files.checksums = self.manifest["files"]
        super().__init__(path, self.manifest)

        self.is_blend = self.manifest["report"]["strategy"] == "blend"
        self.runs: Sequence[PackRun] = [self.manifest]
        if self.is_blend:
            self.runs = self.manifest["sources"]
        self.held_out = [
            run["split"]["is_validation"] if "split" in run else None for run in self.runs
        ]
        self.is_validation = all(self.held_out)
        self.constraints = [run["ties"] for run in self.runs if "ties" in run]
        self.traits = earlier_releases.FolderTraits()
        if len(self.constraints) < len(self.runs) or "skipped_files" not in self.manifest:
            self.traits = earlier_releases.detect_folder_traits(self.manifest, self.runs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the folder's place and identity, because a manifest grows with the folder.

        The other process reads the manifest for itself, once.
        """
        return _reopen_folder, (self.path, self.location, self._files_digest, self._manifest_digest)

    @cached_property
    def _files_digest(self) -> str:
        return compute_digest(self.manifest["files"])

    @cached_property
    def _manifest_digest(self) -> str:
        return compute_digest(self.manifest)

    @property
    def fields(self) -> list[Field]:
        """The record fields that the spans hold: kept fields, then those of grouping constraints."""
        kept_fields = [Field(KEPT, name) for name in self.manifest.get("fields", ())]
        constraint_names = {name for fields in self.constraints for name in fields.values()}
        return kept_fields + [Field(CONSTRAINT, name) for name in sorted(constraint_names)]

    @property
    def original_inputs(self) -> list[InputEntry]:
        """The inputs that the documents were first read from, without any packed folders."""
        return [entry for entry in self.manifest["inputs"] if "packed" not in entry]

    @property
    def has_hashes(self) -> bool:
        """Whether the folder stores content hashes. Folders of older releases do not."""
        return any(is_hashes_file_name(name) for name in self.manifest["files"])

    @property
    def excludes_texts(self) -> bool:
        """Whether the folder knows of texts that must not be trained on."""
        was_split = any(split is not None for split in self.held_out)
        return EXCLUDED in self.manifest["files"] or bool(self.manifest.get("removed")) or was_split

    @property
    def evaluation_sets(self) -> list[EvaluationSet]:
        """The evaluation files that the folder's documents were screened against."""
        if "evaluation_sets" in self.manifest:
            return self.manifest["evaluation_sets"]
        reported = self.manifest["report"].get("contamination") or ()
        fields = self.manifest["settings"].get("question_field") or []
        return [
            EvaluationSet(file=entry["file"], digest=None, question_fields=fields)
            for entry in reported
        ]

    @property
    def epochs(self) -> int:
        """The number of passes that --epochs wrote. A blend's sources have their own."""
        return int(self.manifest["settings"].get("epochs") or 1)

    @property
    def has_repeats(self) -> bool:
        """Whether a mix or a blend has used some of the folder's documents more than once an epoch."""
        ledger = self.manifest["ledger"]
        own_tokens = ledger["tokens_placed"] - ledger.get("tokens_added", 0)
        first_pass_tokens = own_tokens - ledger["tokens_repeated"]
        if ledger["tokens_repeated"] > (self.epochs - 1) * first_pass_tokens:
            return True
        return self.is_blend and any(run["ledger"]["tokens_repeated"] > 0 for run in self.runs)

    def number_documents(self, shard: Chunks) -> Array:
        """Return the number of each span's document. In a blend, they run on through the sources."""
        if not self.is_blend:
            return shard.column("doc")
        first_docs = lengths_to_offsets([count_records(run) for run in self.runs])
        return np.asarray(shard.column("doc") + first_docs[shard.column("source")])

    def read_shard_files(self, shard_number: int, read: Callable[["FolderFiles"], T]) -> T:
        # All shards of a finished folder are in the same place.
        return self._read_files(read)

    def read_checked_shard(self, shard_number: int, *, with_hashes: bool = True) -> Chunks:
        """Return a shard whose tokens and targets are checked now, and not when they are used.

        By default its table has the column CONTENT_HASH if the shard has a hashes file. A caller
        that passes `with_hashes=False` neither reads nor needs that file.
        """
        for kind in self._row_formats:
            self.get_checked_path(shard_file_name(kind, shard_number))
        return self.shard(shard_number, with_hashes=with_hashes)

    def get_checked_path(self, name: str) -> Path:
        """Return the local path of one of the folder's files, after checking its checksum."""
        return self._read_files(lambda files: files.get_checked_path(name))

    def compute_checksum(self, name: str) -> Checksum:
        """Read a file anew, and return the size and checksum that it has now."""
        return self._read_files(lambda files: files.compute_checksum(name))

    def estimate_shard_bytes(self) -> list[int]:
        """Estimate how many bytes each shard takes in memory."""
        estimates = []
        for shard_number in range(count_shards(self.layout)):
            estimate = 0
            for kind in (*self._row_formats, "spans"):
                stored_bytes = self.manifest["files"][shard_file_name(kind, shard_number)]["bytes"]
                estimate += stored_bytes * _MEMORY_PER_STORED_BYTE[kind]
            estimates.append(estimate)
        return estimates

    def link_file(self, name: str, destination: Path) -> None:
        """Hard-link one of the folder's files into the folder `destination`, or else copy it.

        No file of a packed folder is ever changed in place, so two folders can share one.
        """
        (destination / name).unlink(missing_ok=True)

        def link_or_copy(files: FolderFiles) -> None:
            if isinstance(self.location, Url):
                source = files.get_checked_path(name)  # which fetches it
            else:
                source = files.get_local_path(name)
            try:
                os.link(source.resolve(), destination / name)
            except OSError:  # it is on another file system, or on one without links
                shutil.copyfile(source, destination / name)

        self._read_files(link_or_copy)

    def check_complete(self) -> None:
        """Raise DefragError if a file is missing or has the wrong size, before any work starts."""
        self._read_files(lambda files: files.check_complete(self.layout))

    def check_not_replaced(self, *, allow_stale: bool = False) -> None:
        """Raise DefragError if the folder was replaced or deleted since it was opened.

        With `allow_stale`, a recent answer from an object store is trusted, which saves a request.
        """
        stamp = self._files.get_manifest_stamp(allow_stale=allow_stale)
        if stamp == self._manifest_stamp:
            return
        if stamp is None or read_manifest(self.location)["files"] != self.manifest["files"]:
            raise _make_replaced_error(self.path)
        self._manifest_stamp = stamp  # the manifest was written again, and lists the same files

    def _read_files(self, read: Callable[["FolderFiles"], T]) -> T:
        """Call `read` with the folder's files, and then check that the folder was not replaced.

        The check comes afterwards because replacing a folder deletes the old manifest first and
        writes the new one last. If the manifest is unchanged now, the read saw only the old files.
        """
        has_succeeded = False
        try:
            result = self._retry_if_evicted(read)
            has_succeeded = True
            return result
        finally:
            self.check_not_replaced(allow_stale=has_succeeded)

    def _retry_if_evicted(self, read: Callable[["FolderFiles"], T]) -> T:
        """Call `read`, and call it again if the cached copy of a remote file vanished meanwhile."""
        retries = 0
        while True:
            try:
                return read(self._files)
            except FileNotFoundError as error:
                was_cached_copy = isinstance(self.path, Url) and os.path.isabs(str(error.filename))
                if not was_cached_copy:
                    raise _make_missing_error(error.filename) from error
                if retries == _MAX_EVICTION_RETRIES:
                    raise DefragError(
                        f"{self.path}: Other processes push this folder's files out of the local "
                        "cache before they can be read. To make the cache larger, raise "
                        "DEFRAG_CACHE_SIZE."
                    ) from error
            time.sleep(retries / 100)
            retries += 1


class FolderFiles:
    """The files of a packed folder on a local disk, with the checksums that they should have.

    A file's "stamp" is its size, inode and modification time, which change when the file does.

    Attributes:
        path: The folder as the user named it, for messages.
        checksums: The expected size and checksum of each file, by name.
    """

    def __init__(
        self, path: Location, local_folder: Path, checksums: Mapping[str, Checksum]
    ) -> None:
        self.path = path
        self.checksums = checksums
        self._local_folder = local_folder
        # The stamp that each file had when its checksum was last found to be right.
        self._valid_stamps: dict[str, tuple[int, int, int]] = {}

    def get_local_path(self, name: str) -> Path:
        """Return where the file is on the local disk, without checking it."""
        return self._local_folder / name

    def get_checked_path(self, name: str) -> Path:
        """Return the local path of a file, or raise DefragError if its checksum is wrong.

        The file is read for its checksum only the first time, and again whenever it has changed.
        """
        path = self.get_local_path(name)
        stamp = read_file_stamp(path)
        is_known_valid = stamp is not None and stamp == self._valid_stamps.get(name)
        if not is_known_valid and not self._validate(name):
            raise self.make_damage_error(name, "its checksum differs from the one in the manifest")
        return path

    def compute_checksum(self, name: str) -> Checksum:
        """Read a whole file, and return its size and checksum. Remember it if it is valid."""
        path = self.get_local_path(name)
        stamp = read_file_stamp(path)
        checksum = compute_checksum(path)
        if checksum == self.checksums[name] and stamp is not None:
            self._valid_stamps[name] = stamp
        return checksum

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Return `size` bytes of a file from `offset` on. The caller must check their content."""
        if not 0 <= offset <= offset + size <= self.checksums[name]["bytes"]:
            raise self.make_damage_error(name, "a part that should be read lies beyond its end")
        data = self._read_bytes(name, offset, size)
        if len(data) < size:
            raise self.make_damage_error(name, "it ends early")
        return data

    def get_manifest_stamp(self, *, allow_stale: bool = False) -> object:
        """Return a value that changes when the manifest does, or None if there is no manifest.

        `allow_stale` permits a recent answer. It matters only where asking is slow, as in a store.
        """
        return read_file_stamp(self._local_folder / MANIFEST)

    def check_complete(self, layout: FolderLayout) -> None:
        """Raise DefragError unless the right shards are listed, and the files have their sizes.

        Files of content hashes are passed over, because a loader of one folder needs none.
        """
        shard_count = count_shards(layout)
        required_names = set()
        for shard_number in range(shard_count):
            required_names.update(list_required_shard_files(shard_number, layout["has_targets"]))
        lists_too_few = not required_names <= self.checksums.keys()
        lists_too_many = shard_file_name("chunks", shard_count) in self.checksums
        if lists_too_few or lists_too_many:
            problem = f"it does not list the files of {shard_count} shards"
            raise self.make_damage_error(MANIFEST, problem)

        sizes = self._list_sizes()
        for name, expected in self.checksums.items():
            if is_hashes_file_name(name):
                continue
            if name not in sizes:
                raise _make_missing_error(self.path / name)
            if sizes[name] != expected["bytes"]:
                problem = f"it has {sizes[name]:,} bytes, not {expected['bytes']:,}"
                raise self.make_damage_error(name, problem)

    def make_damage_error(self, name: str, problem: str) -> DefragError:
        return DefragError(f"{self.path / name} is damaged: {problem}. {RESTORE_ADVICE}")

    def _validate(self, name: str) -> bool:
        """Return whether a file that is not known to be valid has the expected checksum."""
        return self.compute_checksum(name) == self.checksums[name]

    def _list_sizes(self) -> dict[str, int]:
        """Return the size of each expected file that exists."""
        sizes = {}
        for name in self.checksums:
            stamp = read_file_stamp(self.get_local_path(name))
            if stamp is not None:
                sizes[name] = stamp[0]
        return sizes

    def _read_bytes(self, name: str, offset: int, size: int) -> bytes:
        # This runs for every sample, and pathlib would take as long as the read itself.
        with open(f"{self._local_folder}/{name}", "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)


def _open_files(path: Location) -> FolderFiles:
    """Return access to a folder's files. The caller sets their checksums from the manifest."""
    if isinstance(path, Url):
        from defrag.folder.caching import CachedFiles  # which builds on this module

        return CachedFiles(path, checksums={})
    return FolderFiles(path, path.absolute(), checksums={})


def _read_indexed_spans(
    files: FolderFiles, shard_number: int, row: int, chunk_rows: list[Array]
) -> dict[str, list[Any]]:
    """Return the columns of one chunk's spans from its shard's index, and check the whole chunk.

    `chunk_rows` holds the chunk's tokens and, for fine-tuning data, its target bits.
    """
    index_name = shard_file_name("index", shard_number)
    entry = files.read_range(index_name, row * INDEX_ENTRY.size, INDEX_ENTRY.size)
    record_offset, record_size, expected_checksum = INDEX_ENTRY.unpack(entry)
    record = files.read_range(index_name, record_offset, record_size)

    names = list_required_shard_files(shard_number, has_targets=len(chunk_rows) > 1)
    file_checksums = [files.checksums[name] for name in names]
    if compute_chunk_checksum(file_checksums, chunk_rows, record) != expected_checksum:
        for name in (*names, index_name):
            files.get_checked_path(name)  # raises an error that names the damaged file
        raise files.make_damage_error(names[0], f"the checksum of row {row} differs")
    return dict(orjson.loads(record))


def _read_unindexed_spans(
    files: FolderFiles, shard_number: int, row: int, chunk_numbers: range, row_kinds: list[str]
) -> dict[str, list[Any]]:
    """Return the columns of one chunk's spans, and check its shard's files of `row_kinds` in full.

    Without an index, a shard has checksums only for whole files.
    """
    for kind in row_kinds:
        files.get_checked_path(shard_file_name(kind, shard_number))
    spans_name = shard_file_name("spans", shard_number)

    def read_all_spans() -> tuple[pa.Table, Array]:
        table, starts = open_spans(files.get_checked_path(spans_name), chunk_numbers)
        return select_index_columns(table), starts

    checksum = files.checksums[spans_name]["xxh3_128"]
    return earlier_releases.read_unindexed_spans(checksum, chunk_numbers, row, read_all_spans)


# Sending a folder to another process


class _UnavailableFolder:
    """A stand-in for a folder that could not be reopened. It raises the error when it is used.

    An error that was raised while unpickling would look like the death of a worker.
    """

    def __init__(self, error: DefragError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error


def _reopen_folder(
    path: Location, location: Location, files_digest: str, manifest_digest: str
) -> StoredFolder | _UnavailableFolder:
    """Unpickle a StoredFolder."""
    try:
        return _open_once_per_process(path, location, files_digest, manifest_digest)
    except DefragError as error:
        return _UnavailableFolder(error)


@lru_cache(maxsize=64)
def _open_once_per_process(
    path: Location, location: Location, files_digest: str, manifest_digest: str
) -> StoredFolder:
    """Open the folder at `location`, and check that it still has the files that the sender saw.

    `manifest_digest` only serves as a part of the cache's key, so a changed manifest is read anew.
    """
    folder = StoredFolder(location)
    if folder._files_digest != files_digest:
        raise _make_replaced_error(path)
    # Messages should name the folder as the user did.
    folder.path = path
    folder._files.path = path
    return folder


def _make_missing_error(file: object) -> DefragError:
    return DefragError(f"{file} is missing, so the folder is incomplete. {RESTORE_ADVICE}")


def _make_replaced_error(path: Location) -> DefragError:
    return DefragError(
        f"{path} was replaced or removed while it was being read. Open it again. If `remove` "
        "replaced it, a loader can resume from its saved state."
    )


# Reading several folders together


def check_blendable(folders: Sequence[FolderReader], same_size: bool) -> None:
    """Raise DefragError unless these folders can be trained on together.

    They must agree in vocabulary and, if that is required, in chunk size. A
    validation folder only goes with other validation folders.
    """
    if not folders:
        raise DefragError("The list of folders is empty. Give at least one packed folder.")
    check_splits_not_mixed(folders)

    first = folders[0]
    for folder in folders[1:]:
        # Vocabularies are compared, and not files, since one may be saved in several ways.
        if folder.layout["tokenizer"]["vocabulary"] != first.layout["tokenizer"]["vocabulary"]:
            difference = "tokenizer"
        elif same_size and folder.chunk_size != first.chunk_size:
            difference = "chunk size"
        else:
            continue
        raise DefragError(
            f"{folder.path} has a different {difference} from {first.path}, so they cannot be used "
            f"together. Pack both with the same {difference}."
        )


def any_has_targets(folders: Sequence[FolderReader]) -> bool:
    """Return whether any of these folders marks the tokens that are trained on."""
    return any(folder.layout["has_targets"] for folder in folders)


def check_splits_not_mixed(folders: Sequence[FolderReader], has_other_inputs: bool = False) -> None:
    """Raise DefragError if a validation folder is combined with anything but validation folders.

    `has_other_inputs` says that there are further inputs, which are not packed folders.
    """
    validation_folders = [folder for folder in folders if folder.is_validation]
    has_training_data = has_other_inputs or len(validation_folders) < len(folders)
    if validation_folders and has_training_data:
        raise DefragError(
            f"{validation_folders[0].path} is held out for validation, but the other inputs are "
            "training data. Leave it out or, to train on it, repack it with --validation none."
        )
