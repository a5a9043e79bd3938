"""Stage 1: read and tokenize the inputs into the token store, a block at a time."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrievers._shared.kernels import start_numba

from .._folder.manifest import SET_ASIDE
from .._read.inputs import names_of
from .._read.rows import Source, entries_of
from .._read.shares import Share, shares
from .._support.arrays import offsets_of
from .._support.files import Checksum, atomic, describe_file, digest_of
from .._support.sealed import save_array
from .._tokenize.block import INDEX_DTYPE, Block, BlockSummary, block_path
from .._tokenize.tokenizer import BackendMismatch
from .job import Job
from .workers import Workers


class Load(NamedTuple):
    documents: int
    tokens: int
    #: The bytes that planning them takes.
    cost: int


class StoredBlock(NamedTuple):
    source: int
    number: int
    summary: BlockSummary
    #: Of its training side, and of its validation side.
    loads: list[Load]


def tokenize_inputs(job: Job, sources: Sequence[Source], workers: Workers) -> list[StoredBlock]:
    """The blocks in input order. Also saves the store's index."""
    entries = list(map(entries_of, sources))
    keys = [
        int(digest_of([e, getattr(s, "extent", None)])[:15], 16)
        for e, s in zip(entries, sources, strict=True)
    ]
    blocks = job.tokenizing.with_fallback(
        partial(_tokenize_all, job, sources, keys, workers), job.fast
    )
    summaries = [block.summary for block in blocks]
    job.tokenizing.check(summaries, names_of(sources))
    index = np.zeros(len(blocks), INDEX_DTYPE)
    index["source"], index["number"] = np.array([block[:2] for block in blocks]).T
    index["first_doc"] = offsets_of([block["ledger"]["records"] for block in summaries])[:-1]
    lines = offsets_of([block["line_count"] for block in summaries])[:-1]
    index["first_line"] = lines - lines[np.searchsorted(index["source"], index["source"])]
    index["input"] = offsets_of(list(map(len, entries)))[index["source"]]
    index["source"] = np.array(keys)[index["source"]]  # which names its blocks, whatever its place
    save_array(job.folders.tokens / "index.npy", index)
    return blocks


def _tokenize_all(
    job: Job, sources: Sequence[Source], keys: list[int], workers: Workers, fast: bool
) -> list[StoredBlock]:
    job.blocks(fast).mkdir(exist_ok=True)
    size, tasks = sum(source.size for source in sources), []
    for number, source in enumerate(sources):
        wanted = -(-workers.count * source.size // max(size, 1))
        tasks += [
            (job, fast, number, keys[number], one)
            for one in shares(source, wanted, workers.one_process)
        ]
    done = _bytes_done(job.blocks(fast))
    found = workers.run(
        "tokenizing", tokenize_share, tasks, unit="B", total=size, done=done, meanwhile=start_numba
    )
    return sorted((block for share in found for block in share), key=lambda block: block[:2])


def tokenize_share(job: Job, fast: bool, source: int, key: int, share: Share) -> list[StoredBlock]:
    found = []
    for number, read in share:
        if job.stop.is_set() or fast != job.fast:
            raise BackendMismatch if fast != job.fast else InterruptedError
        path = block_path(job.blocks(fast), key, number)
        stored = Block.open(path) if path.exists() else None
        if (block := job.tokenizing.block(read, fast, stored)) is not stored:
            block.save(path)
        found.append(StoredBlock(source, number, block.summary, _loads(job, block)))
    return found


def _loads(job: Job, block: Block) -> list[Load]:
    lengths, costs = np.diff(block.offsets), job.packer.router.costs
    held = np.zeros(len(lengths := lengths[lengths > 0]), bool)
    if sides := job.sides:
        held = sides.held_out(block.documents(job.tokenizer.vocabulary.pieces, sides.fields))
    return [
        Load(len(n), int(n.sum()), int(costs(n).sum())) for n in (lengths[~held], lengths[held])
    ]


def collect_set_aside(job: Job, positions: list[int]) -> Checksum:
    """Write the records that were set aside, with their places."""
    store = job.store()
    with atomic(job.staged / SET_ASIDE) as file:
        for position in positions:
            table = store.block(position).table
            (_, _, first_doc, first_line, _) = store.index[position].tolist()
            for row, entry in enumerate(table["set aside"].to_pylist()):
                if entry is not None:
                    line = first_line + table["line"][row].as_py()
                    place = {"doc": first_doc + row, "line": line}
                    file.write(json.dumps(place | json.loads(entry)).encode() + b"\n")
    return describe_file(job.staged / SET_ASIDE)


def _bytes_done(folder: Path) -> Callable[[], int]:
    seen: dict[Path, int] = {}

    def count() -> int:
        for path in set(folder.glob("*.arrow")) - seen.keys():
            seen[path] = Block.open(path).summary["input_bytes"]
        return sum(seen.values())

    return count
