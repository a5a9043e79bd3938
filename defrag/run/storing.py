"""Stage 1: read and tokenize the inputs into the token store, a block at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from defrag.documents.store import Block, BlockSummary, index_of
from defrag.read.sources import Share, Source, names_of, shared_out
from defrag.run.job import Job
from defrag.support.arrays import offsets_of
from defrag.support.files import digest_of, save_array
from defrag.support.workers import Workers
from defrag.tokenize.tokenizer import BackendMismatch
from retrievers.kernels import start_numba
from retrievers.terms import character_table

# By a block's source, and its number there.
Summaries = dict[tuple[int, int], BlockSummary]


def tokenize_inputs(job: Job, sources: Sequence[Source], workers: Workers) -> list[BlockSummary]:
    """The blocks in input order. Also saves the store's index."""
    entries = [source.entries() for source in sources]
    keys = [int(digest_of(own)[:15], 16) for own in entries]
    size = sum(source.size for source in sources)

    def meanwhile() -> None:
        """What planning would begin with, on one core."""
        start_numba()
        if workers.one_process and job.packer.retriever:
            character_table()
            _ = job.tokenizer.vocabulary.pieces

    def tokenize_all() -> Summaries:
        job.blocks(fast := job.fast and job.tokenizer.trusts_fast).mkdir(exist_ok=True)
        with shared_out(sources, workers, job.shards) as shares:
            tasks = [(job, fast, number, keys[number], share) for number, share in shares]
            in_bytes = size, _bytes_done(job.blocks(fast))
            found = workers.run("tokenizing", tokenize_share, tasks, "B", in_bytes, meanwhile)
        return dict(sorted(block for share in found for block in share.items()))

    blocks = job.tokenizing.with_fallback(tokenize_all)
    job.tokenizing.check(summaries := list(blocks.values()), names_of(sources))
    index = index_of(summaries)
    index["source"], index["number"] = np.array(list(blocks)).T
    lines = offsets_of([block["line_count"] for block in summaries])[:-1]
    index["first_line"] = lines - lines[np.searchsorted(index["source"], index["source"])]
    index["input"] = offsets_of(list(map(len, entries)))[index["source"]]
    index["source"] = np.array(keys)[index["source"]]  # which names its blocks, whatever its place
    save_array(job.tokens / "index.npy", index)
    return summaries


def tokenize_share(job: Job, fast: bool, source: int, key: int, share: Share) -> Summaries:
    found = {}
    if not fast:  # another process, or an earlier run, may have found the mistake
        job.tokenizer.trusts_fast = False
    for number, read in share:
        if fast != job.fast:
            raise BackendMismatch
        path = job.block_path(fast, key, number)
        stored = Block.open(path) if path.exists() else None
        if (block := job.tokenizing.block(read, stored)) is not stored:
            block.save(path)
        found[source, number] = block.summary
    return found


def _bytes_done(folder: Path) -> Callable[[], int]:
    seen: dict[Path, int] = {}

    def count() -> int:
        for path in set(folder.glob("*.arrow")) - seen.keys():
            seen[path] = Block.open(path).summary["input_bytes"]
        return sum(seen.values())

    return count
