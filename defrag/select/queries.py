"""Run joins and group-bys over the whole document table in DuckDB, within --memory.

Most rules look at one block of the table at a time. Finding duplicates and drawing a mix must see
all of it. For those, the workers first export a few numeric columns, with hashes and sampling keys
computed in numpy so that no result depends on DuckDB's version. One task then queries them in a
temporary database that spills to disk. Tokens never enter DuckDB.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from defrag.documents.table import DocumentRows, DocumentTable
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow
from defrag.support.errors import DefragError
from defrag.support.files import has_valid_checksum, load_array, save_array
from defrag.support.workers import Workers

if TYPE_CHECKING:
    import duckdb

#: What the process needs beside DuckDB: the interpreter, the libraries and a tokenizer.
_BASE_BYTES = 250 << 20
#: The share of the remaining memory that DuckDB is told to use. It does not count all of its own
#: allocations, so it needs a margin.
_DATABASE_SHARE = 0.6
#: With less memory than this for each thread, DuckDB's large sorts and joins can run out of it.
_BYTES_PER_THREAD = 256 << 20


def as_records(**columns: Array) -> Array:
    """Return arrays of equal length as the fields of one structured array."""
    length = len(next(iter(columns.values())))
    records = np.empty(length, [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        records[name] = column
    return records


def export_columns(
    table: DocumentTable,
    stage: str,
    columns_of: Callable[[DocumentRows], Array],
    folder: Path,
    workers: Workers,
    prefetch: bool = False,
) -> list[Path]:
    """Save the structured array that `columns_of` computes for each block, as input to a query."""
    folder.mkdir(parents=True, exist_ok=True)
    return table.map_blocks(stage, partial(_save_columns, columns_of, folder), workers, prefetch)


def _save_columns(
    columns_of: Callable[[DocumentRows], Array], folder: Path, rows: DocumentRows
) -> Path:
    path = folder / f"{rows.position}.npy"
    save_array(path, columns_of(rows))
    return path


def load_checked(path: Path) -> Array:
    """Load an array that this run has saved, and stop if it has been damaged since."""
    if not has_valid_checksum(path):
        raise DefragError(
            f"{path}: This work file was damaged during the run. Run the command again."
        )
    return load_array(path)


@dataclass(frozen=True)
class ValuesByDocument:
    """A structured array in files, sorted by its field `doc`. Each block reads its own part."""

    paths: list[Path]
    #: The first value of `doc` in each file.
    first_docs: Array

    @classmethod
    def save(cls, parts: Iterable[Array], folder: Path) -> "ValuesByDocument":
        """Save the consecutive parts of such an array, one file for each."""
        folder.mkdir(parents=True, exist_ok=True)
        paths: list[Path] = []
        first_docs = []
        for part in parts:
            if len(part) > 0:
                paths.append(folder / f"{len(paths)}.npy")
                first_docs.append(part["doc"][0])
                save_array(paths[-1], part)
        return cls(paths, np.array(first_docs, np.int64))

    def look_up(self, rows: DocumentRows, field: str) -> tuple[Array, Array]:
        """Return the rows of a block that the array has an entry for, and their values of `field`."""
        if len(rows.doc) == 0:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        first_doc = rows.doc[0]
        last_doc = rows.doc[-1]
        files_begun = self.first_docs.searchsorted([first_doc, last_doc], "right")
        docs = [np.zeros(0, np.int64)]
        values = [np.zeros(0, np.int64)]
        for path in self.paths[max(files_begun[0] - 1, 0) : files_begun[1]]:
            entries = load_array(path)
            start, stop = entries["doc"].searchsorted([first_doc, last_doc + 1])
            docs.append(entries["doc"][start:stop])
            values.append(entries[field][start:stop])
        return np.concatenate(docs) - first_doc, np.concatenate(values)


class Database:
    """A temporary DuckDB database that takes and returns numpy's structured arrays.

    DuckDB spills a large join, group-by or sort to disk, but it can run out of memory if one
    statement has several. So each of those gets its own statement, which creates a table.
    """

    def __init__(self, connection: "duckdb.DuckDBPyConnection") -> None:
        self._connection = connection

    def load(self, name: str, paths: Sequence[Path]) -> None:
        """Create a table from the structured arrays in these files, of which there is at least one."""
        # The files are checked first, because DuckDB would hide an error from within the stream.
        for path in paths:
            load_checked(path)
        batches = (_to_arrow(load_array(path)) for path in paths)
        schema = _to_arrow(load_array(paths[0])[:0]).schema
        stream = _ArrowStream(pa.RecordBatchReader.from_batches(schema, batches))
        self._connection.from_arrow(stream).create(name)

    def execute(self, sql: str) -> None:
        """Run a statement that has no result."""
        self._connection.execute(sql)

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        """Return the rows of a query whose result is small."""
        return self._connection.execute(sql).fetchall()

    def stream(self, sql: str) -> Iterator[Array]:
        """Yield the result of a query, whose columns are numbers, as a series of structured arrays."""
        for batch in pa.RecordBatchReader.from_stream(self._connection.sql(sql)):
            columns = {name: arrow_to_numpy(batch[name]) for name in batch.schema.names}
            yield as_records(**columns)


@dataclass(frozen=True)
class QueryResources:
    """The disk, memory and threads that the queries of one run may use."""

    #: A folder for temporary files, which the caller deletes.
    scratch: Path
    #: The value of --memory, in bytes.
    memory: int
    threads: int

    def within(self, name: str) -> "QueryResources":
        """Return the same resources with a scratch folder of their own, below this one."""
        return replace(self, scratch=self.scratch / name)

    @contextmanager
    def open_database(self) -> Iterator[Database]:
        """Open an empty database in the scratch folder, and delete it afterwards."""
        import duckdb  # A plain `pack` runs no query, and should not wait for this import.

        limit = int((self.memory - _BASE_BYTES) * _DATABASE_SHARE)
        config: dict[str, Any] = {
            "memory_limit": f"{limit}B",
            "threads": max(1, min(self.threads, limit // _BYTES_PER_THREAD)),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        self.scratch.mkdir(parents=True, exist_ok=True)
        # The name is unique because a cluster may run the same task twice at once.
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            try:
                with duckdb.connect(str(Path(folder, "table.duckdb")), config=config) as connection:
                    connection.execute("SET enable_progress_bar = false")
                    yield Database(connection)
            except duckdb.OutOfMemoryException as error:
                raise DefragError(
                    "A query over the table of documents ran out of memory or disk space. Raise "
                    f"--memory, or free some space in {self.scratch}. DuckDB said: "
                    f"{str(error).splitlines()[0]}"
                ) from error
            except duckdb.Error as error:
                if isinstance(error, duckdb.ProgrammingError):
                    raise  # This is a fault in our own SQL, and the traceback helps to find it.
                message = str(error).splitlines()[0]
                raise OSError(
                    f"A query over the table of documents failed. DuckDB said: {message}"
                ) from error


class _ArrowStream:
    """Offers a reader by Arrow's C interface alone. Given the reader, DuckDB would import pandas."""

    def __init__(self, reader: pa.RecordBatchReader) -> None:
        self._reader = reader

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._reader.__arrow_c_stream__(requested_schema)


def _to_arrow(records: Array) -> pa.RecordBatch:
    names = list(records.dtype.names or ())
    return pa.record_batch([numbers_to_arrow(records[name]) for name in names], names=names)
