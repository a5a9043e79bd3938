"""How much context tokens really have, under each attention mode."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from defrag.batches.layout import default_attention, span_openers
from defrag.folder.manifest import Manifest, shard_count, shard_file
from defrag.folder.report import Context, StoredReport, quantile
from defrag.folder.shards import read_spans
from defrag.options import ATTENTION
from defrag.support.arrays import Array, arrow_to_numpy
from defrag.support.workers import Workers

_DISTANCES = (2048, 8192, 32_768)
_SHORT = 4  # spans are short when the median one fits so many times in a chunk
_Spans = Array | Mapping[str, Array]  # a plan, or the columns of a spans file
_Counts = dict[tuple[int | None, str], Counter[int]]  # of span lengths, by source and attention


def contexts_of(tables: Iterable[_Spans], chunk_size: int, sources: int = 0) -> list[Context]:
    """From the spans of whole chunks. A blend's `sources` get rows of their own."""
    return _contexts([_counted(tables, sources)], chunk_size)


def _counted(tables: Iterable[_Spans], sources: int) -> _Counts:
    keys = itertools.product([None, *range(sources)], ATTENTION)
    counts: _Counts = {key: Counter() for key in keys}
    for table in tables:
        for attention in ATTENTION:
            (firsts,) = np.nonzero(span_openers(table["chunk"], table["group"], attention))
            lengths = np.add.reduceat(table["length"], firsts)
            counts[None, attention].update(lengths.tolist())
            for own in range(sources):
                counts[own, attention].update(lengths[table["source"][firsts] == own].tolist())
    return counts


def _contexts(parts: Iterable[_Counts], chunk_size: int) -> list[Context]:
    counts: _Counts = {}
    for key, own in (entry for part in parts for entry in part.items()):
        counts.setdefault(key, Counter()).update(own)
    return [_context(*key, found, chunk_size) for key, found in counts.items() if found]


def _context(source: int | None, attention: str, counts: Counter[int], chunk_size: int) -> Context:
    lengths, times = np.array(sorted(counts.items())).T
    median, tokens = int(quantile(lengths, lengths * times, 0.5)), int(lengths @ times)
    reached = (distance for distance in _DISTANCES if distance < chunk_size)
    shares = {str(d): int((lengths - d).clip(min=0) @ times) / tokens for d in reached}
    return Context(attention=attention, source=source, median_span=median, seeing_more_than=shares)


def short_context_notes(contexts: list[Context], chunk_size: int, attention: str) -> list[str]:
    notes = []
    for found in contexts:
        median, shares = found["median_span"], found["seeing_more_than"]
        if found["attention"] == attention and median * _SHORT <= chunk_size and shares:
            where = "" if found["source"] is None else f" in source {found['source']}"
            distance = max(map(int, shares))
            notes.append(
                f"The chunks have {chunk_size:,} tokens, but contexts are short{where}: with {attention} "
                f"attention, half of the tokens lie in spans of at most {median:,}, and "
                f"{shares[str(distance)]:.1%} see more than {distance:,}."
            )
    return notes


def _in_shards(file: Callable[[str], Path], shards: range, sources: int) -> _Counts:
    columns = ["chunk", "group", "length", "source"] if sources else ["chunk", "group", "length"]
    tables = (read_spans(file(shard_file("spans", number)), columns) for number in shards)
    return _counted(({n: arrow_to_numpy(own[n]) for n in columns} for own in tables), sources)


def with_context(manifest: Manifest, file: Callable[[str], Path], workers: Workers) -> StoredReport:
    """Its report, with what its spans let tokens see. `file` finds a file by its name."""
    report, size = manifest["report"], manifest["chunk_size"]
    sources = len(manifest.get("sources", ()))
    tasks = [(file, run, sources) for run in workers.runs_of(shard_count(manifest))]
    contexts = _contexts(workers.results("measuring", _in_shards, tasks), size)
    notes = short_context_notes(contexts, size, default_attention(manifest["has_targets"]))
    return report | {"context": contexts, "notes": [*report["notes"], *notes]}
