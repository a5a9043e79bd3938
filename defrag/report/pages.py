"""This module renders self-contained web pages from Jinja templates, and builds a folder's page.

`defrag report --html` writes the folder's page, which is made from the report and from a sample of
the shards. Pages quote the corpus, so every value is escaped and users' text stays inert.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import KEPT_PREFIX
from defrag.folder.manifest import count_shards, list_source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Report
from defrag.folder.shards import Chunks
from defrag.report.explain import ExplainedSpan, explain_chunks, find_notable_chunks
from defrag.report.text import build_report_sections, build_report_tables, describe_epochs
from defrag.support.arrays import Array, mark_run_starts
from defrag.tokenize.tokenizer import Tokenizer
from retrievers import values

_PACKAGE = "defrag.report"
# Control characters, and the characters that reverse the direction of text.
_UNSAFE_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]"
)
# Shards are sampled until either limit is reached. More would be exacter, and slower.
_MAX_SAMPLED_SPANS = 250_000
_MAX_SAMPLED_SHARDS = 64
# So many values get a bar of their own in a chart. The rarer ones share one bar.
_MAX_NAMED_BARS = 12
# A histogram begins where the bars so far reach this share, since less would show as 0.0%.
_MIN_FIRST_BAR_SHARE = 0.0005


class _Bar(NamedTuple):
    """One bar of a chart, which shows a share of the tokens."""

    label: str
    share: float


def render_folder_page(folder: StoredFolder, tokenizer: Tokenizer, report: Report) -> str:
    """Return the HTML of a packed folder's page: its figures, charts, and chunks to read."""
    shards = _sample_shards(folder)
    plan = np.concatenate([shard.plan() for shard in shards])
    return render_template(
        "folder.html",
        folder_name=folder.location.name,
        manifest=folder.manifest,
        report=report,
        tables=build_report_tables(report),
        epochs_advice=describe_epochs(report),
        sections=build_report_sections(report),
        sampled_chunks=sum(len(shard) for shard in shards),
        value_charts=_build_value_charts(folder, shards, plan["length"]),
        size_charts=_build_size_charts(plan),
        chunk_lists=_choose_chunks_to_read(folder, tokenizer, plan),
        chunk_size=report["chunk_size"],
        open_all_lists=True,
    )


def render_template(name: str, *, package: str = _PACKAGE, **variables: object) -> str:
    """Fill in the template of this name, and escape every value that goes into it.

    The template is looked for in the `templates` folder of `package`, and then in this package's,
    so that any page can extend `base.html`.
    """
    import jinja2  # Most commands render no page, and are spared the time of this import.

    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader(_PACKAGE)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spell_out_unsafe_characters,
    )
    return environment.get_template(name).render(**variables)


def count_chunks_to_show(chunk_size: int) -> int:
    """Return how many chunks one list of a page shows, so that the page stays a few megabytes."""
    return max(2, min(8, 65_536 // chunk_size))


def _spell_out_unsafe_characters(value: object) -> object:
    """Replace each unsafe character in a plain string by its Python escape sequence."""
    # A template's own markup is a subclass of str, and must pass unchanged.
    if type(value) is not str:
        return value
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], value)


def _sample_shards(folder: StoredFolder) -> list[Chunks]:
    """Read some shards at random. Chunks are shuffled across shards, so any shards stand for all."""
    shards = []
    span_count = 0
    for number in np.random.default_rng(0).permutation(count_shards(folder.layout)):
        shard = folder.shard(int(number))
        shards.append(shard)
        span_count += len(shard.table)
        has_enough = span_count >= _MAX_SAMPLED_SPANS or len(shards) >= _MAX_SAMPLED_SHARDS
        # A removal can leave shards without spans, so reading goes on until there is one.
        if has_enough and span_count > 0:
            break
    return shards


def _choose_chunks_to_read(
    folder: StoredFolder, tokenizer: Tokenizer, plan: Array
) -> dict[str, list[list[ExplainedSpan]]]:
    """Return three lists of the plan's chunks by title. A chunk is given as its explained spans."""
    count = count_chunks_to_show(folder.chunk_size)
    shuffled_numbers = np.random.default_rng(0).permutation(np.unique(plan["chunk"]))
    numbers_by_title = {
        "Largest groups": find_notable_chunks([plan], "largest", count),
        "Weakest groups": find_notable_chunks([plan], "weakest", count),
        "Chosen at random": shuffled_numbers[:count].tolist(),
    }
    all_numbers = sorted(set().union(*numbers_by_title.values()))
    explained_chunks = explain_chunks(folder, tokenizer, all_numbers)
    chunk_by_number = dict(zip(all_numbers, explained_chunks, strict=True))
    return {
        title: [chunk_by_number[number] for number in numbers]
        for title, numbers in numbers_by_title.items()
    }


def _build_value_charts(
    folder: StoredFolder, shards: list[Chunks], span_lengths: Array
) -> dict[str, list[_Bar]]:
    """Return charts of the tokens by source, input, `--within` value and kept field, by title."""
    # These two columns hold positions in lists of names.
    names_by_column = {
        "source": list_source_names(folder.manifest),
        "input": [entry["name"] for entry in folder.manifest["inputs"]],
    }
    charts = {}
    for column in shards[0].column_names:
        if column in names_by_column:
            names = names_by_column[column]
            span_values = [names[number] for number in _read_column(shards, column)]
        elif column == "within":
            span_values = _read_column(shards, column)
        elif column.startswith(KEPT_PREFIX):
            span_values = values.decode_values(_read_column(shards, column))
        else:
            continue
        title = "value of --within" if column == "within" else column.replace(KEPT_PREFIX, "field ")
        charts[title] = _build_value_chart(span_values, span_lengths)
    return charts


def _read_column(shards: list[Chunks], column: str) -> list[Any]:
    """Return the value of every span of these shards in one column."""
    return [value for shard in shards for value in shard.table[column].to_pylist()]


def _build_value_chart(span_values: Sequence[object], span_lengths: Array) -> list[_Bar]:
    """Return a bar for each of the values with the most tokens, and one for all other values."""
    tokens_by_label = Counter[str]()
    for value, length in zip(span_values, span_lengths.tolist(), strict=True):
        label = "(none)" if value is None else f"{value!s:.200}"
        tokens_by_label[label] += length

    total_tokens = tokens_by_label.total()
    counts = tokens_by_label.most_common(_MAX_NAMED_BARS)
    other_tokens = total_tokens - sum(tokens for _, tokens in counts)
    if other_tokens:
        counts.append((f"({len(tokens_by_label) - _MAX_NAMED_BARS:,} others)", other_tokens))
    return [_Bar(label, tokens / total_tokens) for label, tokens in counts]


def _build_size_charts(plan: Array) -> dict[str, list[_Bar]]:
    """Return histograms of the tokens by the size of their document, span and group, by title."""
    span_lengths = plan["length"]
    group_of_span = np.cumsum(mark_run_starts(plan["chunk"], plan["group"])) - 1
    sizes_by_title = {
        "document length": plan["doc_length"],
        "fragment length": span_lengths,
        "group length": np.bincount(group_of_span, span_lengths)[group_of_span],
        "number of fragments in the group": np.bincount(group_of_span)[group_of_span],
    }
    return {title: _build_histogram(sizes, span_lengths) for title, sizes in sizes_by_title.items()}


def _build_histogram(sizes: Array, span_lengths: Array) -> list[_Bar]:
    """Return a bar for each power of two, with the share of tokens whose size rounds up to it.

    Both arrays have an entry for each span. Leading bars that are too small to see are added to the
    first bar that is shown.
    """
    powers = np.ceil(np.log2(sizes)).astype(int)
    shares = np.bincount(powers, span_lengths) / span_lengths.sum()
    first_power = int(np.argmax(np.cumsum(shares) >= _MIN_FIRST_BAR_SHARE))
    shares[first_power] += shares[:first_power].sum()
    return [_Bar(f"up to {2**power:,}", shares[power]) for power in range(first_power, len(shares))]
