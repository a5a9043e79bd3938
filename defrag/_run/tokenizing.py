"""Stage 1: read and tokenize the inputs into the token store, a block at a time."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from retrievers._jit import start_numba

from .._arrays import offsets_of
from .._errors import DefragError
from .._evaluate.tally import total
from .._files import atomic, describe_file
from .._folder.manifest import SET_ASIDE
from .._plan.routing import memory_costs
from .._read.fields import field_values, refuse_absent
from .._read.rows import Source
from .._read.shares import Share, shares
from .._tokenize.documents import Documents
from .._tokenize.records import refuse_cutting_examples, tokenize_rows
from .._tokenize.store import INDEX_DTYPE, Block, block_path, write_block
from .._tokenize.tokenizer import MISMATCH_WARNING, BackendMismatch
from .job import Job
from .workers import Workers

log = logging.getLogger("defrag")

Summary = dict[str, Any]


def tokenize_inputs(job: Job, sources: Sequence[Source], workers: Workers) -> list[Summary]:
    """Each block's summary, in input order. Also saves the store's index."""
    try:
        blocks = _tokenize_all(job, sources, workers, job.fast)
    except BackendMismatch:
        log.warning(MISMATCH_WARNING)
        blocks = _tokenize_all(job, sources, workers, False)
    if not any(block["tokens"] for block in blocks):
        names = sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
        problem = "every document is empty" if any(b["records"] for b in blocks) else "no documents"
        if reasons := total(block["set_aside"] for block in blocks):
            problem = f"no document is left; set aside: {dict(reasons)}"
        raise DefragError(f"{names}: {problem}")
    kinds = {
        block["has_targets"]: sources[block["source"]].name for block in blocks if block["tokens"]
    }
    if len(kinds) > 1:
        raise DefragError(
            f"{kinds[True]} has fine-tuning examples and {kinds[False]} plain documents: pack them apart"
        )
    refuse_absent(job.fields, {name for block in blocks for name in block["fields"]})
    index = np.zeros(len(blocks), INDEX_DTYPE)
    index["source"], index["number"] = (
        [block[key] for block in blocks] for key in ("source", "number")
    )
    index["first_doc"] = offsets_of([block["records"] for block in blocks])[:-1]
    lines = offsets_of([block["line_count"] for block in blocks])[:-1]
    index["first_line"] = lines - lines[np.searchsorted(index["source"], index["source"])]
    job.save("index", index)
    return blocks


def _tokenize_all(
    job: Job, sources: Sequence[Source], workers: Workers, fast: bool
) -> list[Summary]:
    job.blocks(fast).mkdir(exist_ok=True)
    size = sum(source.size for source in sources)
    tasks = [
        (job, fast, number, share)
        for number, source in enumerate(sources)
        for share in shares(
            source, -(-workers.count * source.size // max(size, 1)), workers.one_process
        )
    ]
    done = _bytes_done(job.blocks(fast))
    found = workers.run(
        "tokenizing", tokenize_share, tasks, unit="B", total=size, done=done, meanwhile=start_numba
    )
    return sorted(
        (block for share in found for block in share), key=lambda b: (b["source"], b["number"])
    )


def tokenize_share(job: Job, fast: bool, source_number: int, share: Share) -> list[Summary]:
    """Tokenize the blocks that are not stored yet."""
    summaries = []
    for number, read in share:
        if job.stop.is_set() or fast != job.fast:
            raise BackendMismatch if fast != job.fast else InterruptedError
        path = block_path(job.blocks(fast), source_number, number)
        if not path.exists():
            rows = read()
            documents, layout = tokenize_rows(rows, job.tokenizer, job.settings, fast)
            refuse_cutting_examples(documents.targets is not None, job.settings)
            lengths = documents.lengths
            values = {name: field_values(rows, name) for name in job.fields}
            summary = {
                "source": source_number,
                "number": number,
                "input_bytes": rows.input_bytes,
                "line_count": rows.line_count,
                "records": len(lengths),
                "documents": int((lengths > 0).sum()),
                "tokens": int(lengths.sum()),
                **_losses(documents),
                "has_targets": documents.targets is not None,
                "cost": int(memory_costs(lengths, job.settings).sum()),
                "fields": [
                    name for name, found in values.items() if any(v is not None for v in found)
                ],
            }
            write_block(path, rows, documents, layout, values, summary)
        summaries.append(Block(path).summary)
    return summaries


def _losses(documents: Documents) -> Summary:
    """For the ledger: what was set aside or truncated, by reason."""
    problems = documents.bad.values()
    tokens = total({problem.reason: problem.tokens} for problem in problems)
    truncated = np.zeros(0) if documents.truncated is None else documents.truncated
    return {
        "set_aside": Counter(problem.reason for problem in problems),
        "left_out": +(tokens + Counter(truncated=int(truncated.sum()))),
        "truncated": int(np.count_nonzero(truncated)),
        "control_tokens": documents.control_tokens,
    }


def collect_set_aside(job: Job, positions: list[int]) -> dict[str, Any]:
    """Write the records that were set aside, with their places; gives the manifest's entry."""
    store = job.store()
    with atomic(job.staged / SET_ASIDE) as file:
        for position in positions:
            table = store.block(position).table
            (_, _, first_doc, first_line) = store.index[position].tolist()
            for row, entry in enumerate(table["set aside"].to_pylist()):
                if entry is not None:
                    place = {
                        "doc": first_doc + row,
                        "line": first_line + table["line"][row].as_py(),
                    }
                    file.write(json.dumps(place | json.loads(entry)).encode() + b"\n")
    return {SET_ASIDE: describe_file(job.staged / SET_ASIDE)}


def _bytes_done(folder: Path) -> Callable[[], int]:
    seen: dict[Path, int] = {}

    def count() -> int:
        for path in set(folder.glob("*.arrow")) - seen.keys():
            seen[path] = Block(path).summary["input_bytes"]
        return sum(seen.values())

    return count
