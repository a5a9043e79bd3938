"""How much context tokens really have, under each attention mode."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from .._folder.manifest import Manifest, shard_count, shard_file
from .._folder.report import Context, StoredReport, quantile
from .._folder.shards import read_spans
from .._options.options import ATTENTION
from .._support import arrow
from .._support.arrays import Array
from .layout import default_attention, span_openers

_DISTANCES = (2048, 8192, 32_768)
_SHORT = 4  # spans are short when the median one fits so many times in a chunk
_Spans = Array | Mapping[str, Array]  # a plan, or the columns of a spans file


def contexts_of(tables: Iterable[_Spans], chunk_size: int, sources: int = 0) -> list[Context]:
    """From the spans of whole chunks. A blend's `sources` get rows of their own."""
    keys = itertools.product([None, *range(sources)], ATTENTION)
    counts: dict[tuple[int | None, str], Counter[int]] = {key: Counter() for key in keys}
    for table in tables:
        for attention in ATTENTION:
            (firsts,) = np.nonzero(span_openers(table["chunk"], table["group"], attention))
            lengths = np.add.reduceat(table["length"], firsts)
            counts[None, attention].update(lengths.tolist())
            for own in range(sources):
                counts[own, attention].update(lengths[table["source"][firsts] == own].tolist())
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


def with_context(manifest: Manifest, folder: Path) -> StoredReport:
    """Its report, with what the spans in `folder` let tokens see."""
    report, size = manifest["report"], manifest["chunk_size"]
    sources = len(manifest.get("sources", ()))
    columns = ["chunk", "group", "length", "source"] if sources else ["chunk", "group", "length"]
    paths = (folder / shard_file("spans", number) for number in range(shard_count(manifest)))
    tables = (read_spans(path, columns) for path in paths)
    spans = ({name: arrow.to_numbers(table[name]) for name in columns} for table in tables)
    contexts = contexts_of(spans, size, sources)
    notes = short_context_notes(contexts, size, default_attention(manifest["has_targets"]))
    return report | {"context": contexts, "notes": [*report["notes"], *notes]}
