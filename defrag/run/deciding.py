"""Stage 2, last part: settle the fate of every record. The later stages and the ledgers follow from that."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from defrag.documents import removals
from defrag.documents.buffer import span_bytes
from defrag.documents.store import Block, Store
from defrag.documents.table import Fate, Ledger, ledger_by_fate, ledger_of_repeats, sum_ledgers
from defrag.folder.manifest import LEFT_OUT, SET_ASIDE
from defrag.folder.output import STAGED
from defrag.folder.trace import LEFT_OUT_SCHEMA
from defrag.run.deduping import copies_in
from defrag.run.job import Job
from defrag.run.mixing import NO_SHARE, passes_in
from defrag.run.screening import fingerprints, matches_in
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow
from defrag.support.files import (
    SEAL_BYTES,
    Checksum,
    atomic,
    describe_file,
    load_array,
    save_array,
    seal,
)
from defrag.support.workers import Workers

_SPAN_BYTES = 300  # its row in a table, and the arrays by which that is sorted


class Portion(NamedTuple):
    """What one block gives to one packed folder."""

    ledger: Ledger
    documents: int
    #: The bytes that planning them takes, and that their fields take in the spans files.
    cost: int
    field_bytes: int
    #: About what they take on their way out of the token store.
    weight: int


def decide(job: Job, workers: Workers) -> list[list[Portion]]:
    """Save each block's fates. Gives the blocks' portions of those PLACED, of those HELD_OUT, and of
    each further pass over the first."""
    blocks = workers.over_blocks("deciding", decide_blocks, job, len(job.store().index))
    nothing = Portion(sum_ledgers([]), 0, 0, 0, 0)
    return list(map(list, zip_longest(*blocks, fillvalue=nothing)))


def decide_blocks(job: Job, positions: list[int]) -> list[list[Portion]]:
    store, found = job.store(), []
    for position in positions:
        fates, first = (
            np.array(load_array(job.screened_path(position))),
            int(store.index["first_doc"][position]),
        )
        fates[copies_in(job, first, first + len(fates))[1] - first] = Fate.DUPLICATE
        passes = np.ones_like(fates)
        if job.shares:
            docs, times = passes_in(job, position)
            fates[docs[times == NO_SHARE] - first] = Fate.NOT_IN_THE_MIX
            fates[docs[times == 0] - first] = Fate.NOT_DRAWN
            passes[docs - first] = times.clip(min=1)
        save_array(job.fates_path(position), np.stack([fates, passes]))
        found.append(list(_portions(job, store.block(position), fates, passes, first)))
    return found


def _portions(
    job: Job, block: Block, fates: Array, passes: Array, first_doc: int
) -> Iterator[Portion]:
    costs = job.packer.router.costs(lengths := np.diff(block.offsets))
    sizes = span_bytes(block.table) * (1 + lengths // job.packer.chunk_size)
    row_bytes = (block.table.nbytes - block.table["tokens"].nbytes) // max(len(lengths), 1)
    weights = lengths * job.tokenizer.dtype.itemsize + sizes + row_bytes + _SPAN_BYTES

    def portion(own: Ledger, chosen: Array) -> Portion:
        return Portion(
            own, int(chosen.sum()), *(int(a[chosen].sum()) for a in (costs, sizes, weights))
        )

    ledgers = ledger_by_fate(block.summary["ledger"], fates, lengths, first_doc)
    if job.heritage.is_validation:  # then there is no training side to answer for anything
        ledgers = [sum_ledgers([]), sum_ledgers(ledgers)]
    yield from (portion(own, fates == fate) for fate, own in enumerate(ledgers))
    for repeat in range(1, passes[is_first := fates == job.heritage.is_validation].max(initial=0)):
        chosen = is_first & (passes > repeat)
        yield portion(ledger_of_repeats(int(lengths[chosen].sum())), chosen)


def collect_left_out(job: Job, evaluation_files: list[str], workers: Workers) -> Checksum:
    """Write the records that were not chosen, each with its reason."""
    given, blocks = (job, evaluation_files), len(job.store().index)
    parts = workers.over_blocks("listing", _list_blocks, given, blocks)
    return workers.run("listing", _join_lists, [(parts, job.shards / STAGED / LEFT_OUT)])[0]


def _list_blocks(given: tuple[Job, list[str]], positions: list[int]) -> list[Path]:
    (job, files), store = given, given[0].store()
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), LEFT_OUT_SCHEMA) as writer:
        for position in positions:
            fates = load_array(job.fates_path(position))[0]
            if len(rows := np.flatnonzero(fates > Fate.REMOVED)):
                writer.write_table(_listed(job, store, position, fates, rows, files))
    seal(path := job.shards / f"left-out-{positions[0]}.arrows", sink.getvalue())
    return [path]


def _join_lists(parts: list[Path], path: Path) -> Checksum:
    with (
        atomic(path) as file,
        pq.ParquetWriter(file, LEFT_OUT_SCHEMA, compression="zstd") as writer,
    ):
        for part in parts:
            for batch in pa.ipc.open_stream(part.read_bytes()[:-SEAL_BYTES]):
                writer.write_batch(batch)
    return describe_file(path)


def _listed(
    job: Job, store: Store, position: int, fates: Array, rows: Array, files: list[str]
) -> Any:
    block, entry = store.block(position), store.index[position]
    docs, ids = (
        entry["first_doc"] + rows,
        block.table["id"].take(numbers_to_arrow(rows)).to_pylist(),
    )
    if removed := job.recipe["removed"]:  # a filter may have met it before its removal did
        ids = [None if removals.has_id(removed, name) else name for name in ids]
    kept, copies = copies_in(job, docs[0], docs[-1] + 1)
    matches = {
        found["doc"]: (files[file], found["line"], found["words"])
        for file, found in matches_in(job, position)[::-1]
    }
    columns = [
        docs,
        ids,
        entry["input"] + block.origins()[rows],
        entry["first_line"] + arrow_to_numpy(block.table["line"])[rows],
        np.diff(block.offsets)[rows],
        np.array([fate.reason for fate in Fate], object)[fates[rows]],
        list(map(dict(zip(copies.tolist(), kept.tolist(), strict=True)).get, docs.tolist())),
        *zip(*(matches.get(doc, (None, None, None)) for doc in docs.tolist()), strict=True),
        [None] * len(docs),
    ]
    return pa.table(columns, schema=LEFT_OUT_SCHEMA)


def collect_set_aside(job: Job, positions: list[int]) -> Checksum:
    """Write the records that were set aside, with their places."""
    store, path = job.store(), job.shards / STAGED / SET_ASIDE
    with atomic(path) as file:
        for position in positions:
            table, inputs = store.block(position).table, fingerprints(job, store, position)
            first_doc, first_line = store.index[["first_doc", "first_line"]][position].tolist()
            for row, text in enumerate(table["set aside"].to_pylist()):
                if text is not None:
                    line = first_line + table["line"][row].as_py()
                    entry = {"doc": first_doc + row, "line": line} | json.loads(text)
                    if removals.has(job.recipe["removed"], entry["id"], inputs[row]):
                        entry = removals.purged(entry)
                    file.write(json.dumps(entry).encode() + b"\n")
    return describe_file(path)
