"""Fill a template, so that users' text stays text.

A packed folder's page, from its report and from the spans of some of its shards.
"""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from defrag.documents.buffer import KEPT_PREFIX
from defrag.folder.manifest import shard_count, source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Report
from defrag.folder.shards import Chunks
from defrag.report.explain import explain, notable
from defrag.report.wording import (
    choice_lines,
    ledger_lines,
    report_tables,
    structure_lines,
    threshold_lines,
)
from defrag.support.arrays import Array, changes
from defrag.tokenize.tokenizer import Tokenizer
from retrievers import values

_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def rendered(template: str, **values: object) -> str:
    import jinja2

    loader, strict = jinja2.PackageLoader("defrag.report"), jinja2.StrictUndefined
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=strict, finalize=_inert)
    return pages.get_template(template).render(**values)


def _inert(value: object) -> object:
    """Control characters, and those that reverse the direction of text, are spelled out."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], value) if type(value) is str else value


def chunks_shown(chunk_size: int) -> int:
    """In one list of a page, which should stay a few megabytes."""
    return max(2, min(8, 65_536 // chunk_size))


_SPANS, _SHARDS = 250_000, 64  # shards are read until there are so many of either
_BARS = 12  # values that are named
_Bars = list[tuple[str, float]]


def folder_page(folder: StoredFolder, tokenizer: Tokenizer, report: Report) -> str:
    shards = list(_sample(folder))
    plan, count = (
        np.concatenate([shard.plan() for shard in shards]),
        chunks_shown(folder.chunk_size),
    )
    numbers, lengths = np.unique(plan["chunk"]), plan["length"]
    lists = {
        "Largest groups": notable([plan], "largest", count),
        "Weakest groups": notable([plan], "weakest", count),
        "At random": np.random.default_rng(0).permutation(numbers)[:count].tolist(),
    }
    wanted = sorted({number for own in lists.values() for number in own})
    explained = dict(zip(wanted, explain(folder, tokenizer, wanted), strict=True))
    group_of = np.cumsum(changes(plan["chunk"], plan["group"])) - 1
    sizes = {
        "document length": plan["doc_length"],
        "span length": lengths,
        "group length": np.bincount(group_of, lengths)[group_of],
        "fragments in the group": np.bincount(group_of)[group_of],
    }
    return rendered(
        "folder.html",
        name=folder.location.name,
        manifest=folder.manifest,
        report=report,
        tables=report_tables(report),
        lines=[
            *ledger_lines(report["ledger"]),
            *threshold_lines(report),
            *structure_lines(report),
            *choice_lines(report),
        ],
        sampled=sum(map(len, shards)),
        shares=dict(_by_value(folder, shards, lengths)),
        sizes={name: _by_power(own, lengths) for name, own in sizes.items()},
        chunks={name: [explained[number] for number in own] for name, own in lists.items()},
    )


def _sample(folder: StoredFolder) -> Iterator[Chunks]:
    """Chunks are shuffled across the shards, so any of them stand for all."""
    spans = 0
    for count, number in enumerate(
        np.random.default_rng(0).permutation(shard_count(folder.layout))
    ):
        if spans and (spans >= _SPANS or count >= _SHARDS):
            return
        yield (shard := folder.shard(int(number)))
        spans += len(shard.table)


def _by_value(
    folder: StoredFolder, shards: list[Chunks], lengths: Array
) -> Iterator[tuple[str, _Bars]]:
    """The shares of the tokens by source, by input, and by each kept field."""
    named = {
        "source": source_names(folder.manifest),
        "input": [entry["name"] for entry in folder.manifest["inputs"]],
    }
    for column in shards[0].column_names:
        if column in named or column == "within" or column.startswith(KEPT_PREFIX):
            found, tokens = (
                [v for shard in shards for v in shard.table[column].to_pylist()],
                Counter[str](),
            )
            if column in named:
                found = [named[column][number] for number in found]
            elif column != "within":
                found = values.restored(found)
            for value, length in zip(found, lengths.tolist(), strict=True):
                tokens["(none)" if value is None else f"{value!s:.200}"] += length
            bars = tokens.most_common(_BARS)
            if rest := tokens.total() - sum(count for _, count in bars):
                bars.append((f"({len(tokens) - _BARS:,} others)", rest))
            yield column.replace(KEPT_PREFIX, "field "), [(k, n / tokens.total()) for k, n in bars]


def _by_power(sizes: Array, lengths: Array) -> _Bars:
    """The shares of the tokens in each factor of two."""
    powers = np.ceil(np.log2(sizes)).astype(int)
    shares = np.bincount(powers, lengths) / lengths.sum()
    first = int(np.argmax(np.cumsum(shares) >= 0.0005))
    shares[first] += shares[:first].sum()
    return [(f"up to {2**power:,}", shares[power]) for power in range(first, len(shares))]
