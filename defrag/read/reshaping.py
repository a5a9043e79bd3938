"""Sources whose records are not the documents: rows with a list of them, and rows that were cut."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.read.record_layout import TARGET_FIELDS, TOKEN_FIELDS
from defrag.read.records import MAX_RECORD_BYTES, TOO_LARGE, UNFINISHED, BadRecord, LazyRows, Rows
from defrag.read.sources import Reading, Source, Wrapper
from defrag.support.arrays import Array, arrow_to_numpy, lists_to_arrow
from defrag.support.errors import DefragError
from defrag.support.files import digest_of


def reshaped(sources: list[Source], reading: Reading) -> list[Source]:
    """Those of one input."""
    field = reading.settings.options["text_field"]
    if how := reading.options["rows"]:
        return [Recut(source, how, field, reading.eos_id) for source in sources]
    outer, _, member = (field or "").partition(".")
    first = next((read for source in sources for read in source.blocks()), None) if member else None
    if first and _is_list(first(), outer):
        return [Exploded(source, outer, member) for source in sources]
    return sources


def _is_list(rows: Rows, field: str) -> bool:
    if (column := rows.arrow_column(field)) is not None and not rows.is_packed:
        return hasattr(column.type, "value_field")
    return not rows.is_packed and any(isinstance(own, list) for own in rows.field_values(field))


class Exploded(Wrapper):
    """Each member of a list is a record, with its row's other fields. Its field `row` names that row."""

    def __init__(self, source: Source, field: str, member: str) -> None:
        super().__init__(source)
        self._field, self._member = field, member

    def blocks(self) -> Iterator[LazyRows]:
        return (
            partial(self._read, read, number) for number, read in enumerate(self.source.blocks())
        )

    def _read(self, read: LazyRows, number: int) -> Rows:
        rows, block, records, origins = read(), digest_of([self.name, number]), [], []
        for row, members in enumerate(rows.field_values(self._field)):
            if isinstance(record := rows.record_at(row), Mapping) and members in (None, []):
                members = [{self._member: None}]  # an empty document, so that the row is counted
            if not isinstance(members, list):
                problem = BadRecord(f"the field {self._field!r} is no list")
                own: list[Any] = [record if isinstance(record, BadRecord) else problem]
            else:
                others = {k: v for k, v in record.items() if str(k).lower() != self._field.lower()}
                own = [{"row": f"{block}-{row}", **others, self._field: m} for m in members]
            records += own
            origins += [row] * len(own)
        return _in_place_of(rows, origins, records)


class Recut(Wrapper):
    """Rows of token ids that hold several documents, and begin and end within one."""

    def __init__(self, source: Source, how: str, field: str | None, eos_id: int) -> None:
        super().__init__(source)
        self._how, self._field, self._eos_id = how, field, eos_id
        del self.max_readers

    def max_readers(self) -> int:
        return 1 if self._how == "in-order" else self.source.max_readers()

    def blocks(self) -> Iterator[LazyRows]:
        if self._how != "in-order":
            yield from (partial(self._apart, read) for read in self.source.blocks())
            return
        rest, last = np.zeros(0, np.int64), None
        for rows in (read() for read in self.source.blocks()):
            tokens, edges = self._tokens(rows)
            joined = np.r_[rest, tokens]
            ends = np.r_[0, 1 + np.flatnonzero(joined == self._eos_id)]
            yield partial(self._rows, rows, joined, ends, edges + len(rest))
            if len(rest := joined[ends[-1] :]) > MAX_RECORD_BYTES // 4:
                raise DefragError(f"{rows.place(0)}: {TOO_LARGE}; is {self._eos_id} its --eos?")
            last = rows if len(rows.lines) else last
        if len(rest) and last:
            line = 0 if last.line_count else last.lines[-1]
            table = pa.table(
                {self._field or "input_ids": lists_to_arrow(rest, np.array([0, len(rest)]))}
            )
            yield partial(
                Rows, table, self.name, [line], 0, 0, verbatim=True, notices={UNFINISHED: [0]}
            )

    def _apart(self, read: LazyRows) -> Rows:
        if self._how == "whole":
            return replace(read(), verbatim=True)
        tokens, edges = self._tokens(rows := read())
        ends = np.union1d(edges, 1 + np.flatnonzero(tokens == self._eos_id))
        return replace(self._rows(rows, tokens, ends, edges), verbatim=True)

    def _rows(self, rows: Rows, tokens: Array, ends: Array, edges: Array) -> Rows:
        """A document has the line and the plain fields of the row in which it ends."""
        origins = (edges.searchsorted(ends[1:]) - 1).tolist()
        name, lists = self._name(rows), lists_to_arrow(tokens[: ends[-1]], ends)
        if isinstance(rows.records, list):
            plain = [
                {k: v for k, v in own.items() if not isinstance(v, list)} for own in rows.records
            ]
            records = [
                plain[row] | {name: ids}
                for row, ids in zip(origins, lists.to_pylist(), strict=True)
            ]
            return _in_place_of(rows, origins, records)
        names = [own.name for own in rows.records.schema if not hasattr(own.type, "value_field")]
        table = (
            replace(rows, records=rows.records.select(names)).take(origins).records
            if names
            else None
        )
        columns = {own: table[own] for own in names} if table is not None else {}
        return _in_place_of(rows, origins, pa.table(columns | {name: lists}))

    def _name(self, rows: Rows) -> str:
        return self._field or next(iter(rows.present(TOKEN_FIELDS)), "input_ids")

    def _tokens(self, rows: Rows) -> tuple[Array, Array]:
        """End to end, and where each row starts."""
        tokens, edges = _id_lists(rows, self._name(rows))
        for name in rows.present(("attention_mask", *TARGET_FIELDS)):
            own = _id_lists(rows, name)[0]
            if not (np.array_equal(own, tokens) if name == "labels" else own.all()):
                problem = f"--rows {self._how} would lose what {name!r} masks"
                raise DefragError(f"{rows.place(0)} or later: {problem}; pass --rows whole")
        return tokens, edges


def _id_lists(rows: Rows, name: str) -> tuple[Array, Array]:
    try:
        own = rows.arrow_column(name)
        lists = (pa.array(rows.column(name)) if own is None else own).cast(
            pa.large_list(pa.int64())
        )
        is_whole = not (lists.null_count or lists.flatten().null_count)
    except (pa.ArrowException, OverflowError):
        is_whole = False
    if not is_whole:
        raise DefragError(f"{rows.place(0)} or later: --rows needs token ids in the field {name!r}")
    edges = arrow_to_numpy(lists.offsets)
    return arrow_to_numpy(lists.flatten()), edges - edges[0]


def _in_place_of(rows: Rows, origins: list[int], records: Any) -> Rows:
    """Each record has the file and the line of the row that it comes from."""
    return replace(replace(rows, records=[None] * len(rows.lines)).take(origins), records=records)
