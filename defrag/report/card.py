"""This module writes a packed folder's data card, in the Markdown that the Hugging Face Hub shows.

A card is meant to be published, so it names files without their folders and quotes nothing from
the corpus.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import numpy as np

from defrag.folder.manifest import Manifest, count_shards, list_source_names, shard_file_name
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Report
from defrag.folder.shards import read_spans
from defrag.options import ChoiceOptions
from defrag.read.named_sources import SOURCE_NAME_FIELD
from defrag.report.text import (
    MARKDOWN,
    Table,
    describe_epochs,
    escape_markdown,
    explain_drop_reason,
    render_table,
)
from defrag.settings import SOURCE_OPTIONS
from defrag.support.arrays import arrow_to_numpy

# So many sources are listed by name. The smaller ones share one row.
_MAX_SOURCES = 30
# These selection options have sections of their own, so the "Rules" section leaves them out.
_OPTIONS_WITH_SECTIONS = ("decontaminate", "share")
# A tokenizer's name is shown whole only if it has this form. Any other name is a local path.
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")

_FRONT_MATTER = """---
task_categories:
- text-generation
tags:
- defrag
- pretokenized
viewer: false
---"""

_LOADING_SECTION = """## Loading

```python
from huggingface_hub import snapshot_download

from defrag.training import PackedDataset

dataset = PackedDataset(snapshot_download("OWNER/NAME", repo_type="dataset"))
```

You can also read the files without defrag. Each `chunks-*.npy` is an array of token ids with one chunk in
each row, and `spans-*.parquet` says where each document lies in the chunks. Any position that no row of
`spans-*.parquet` covers is padding."""


def build_data_card(folder: StoredFolder, report: Report) -> str:
    """Return the folder's data card. A section whose table has no rows is left out."""
    in_one_epoch = " These figures are for one epoch." if report.get("epochs") else ""
    in_all_epochs = " These figures cover all epochs." if report.get("epochs") else ""
    sections = [
        (
            "Sources",
            f"The tokens in the chunks come from these sources.{in_all_epochs}",
            _build_sources_table(folder, report["ledger"]["tokens_placed"]),
        ),
        (
            "Mix",
            "Each part of the data was drawn to make up a requested share of the tokens. A part "
            f"with more tokens drawn than available is repeated.{in_one_epoch}",
            _build_mix_table(report),
        ),
        (
            "Rules",
            "The documents were selected with these options of `defrag pack`.",
            _build_rules_table(folder.manifest),
        ),
        ("Left out", "This data was read, but is not in the chunks.", _build_dropped_table(report)),
        (
            "Evaluation sets kept out",
            "Documents that contain an item of these evaluation files were dropped. An item that is "
            "empty or too short could not be searched for.",
            _build_contamination_table(report),
        ),
        (
            "Tokenizer",
            "The token ids belong to this tokenizer.",
            _build_tokenizer_table(folder.manifest),
        ),
    ]
    parts = [
        _FRONT_MATTER,
        f"# {escape_markdown(folder.location.name)}",
        _summarize_packing(folder.manifest, report),
    ]
    if report.get("epochs"):
        parts.append(describe_epochs(report))
    for title, introduction, table in sections:
        if table.rows:
            parts += [f"## {title}", introduction, render_table(table, MARKDOWN)]
    parts.append(_LOADING_SECTION)
    return "\n\n".join(parts) + "\n"


def _summarize_packing(manifest: Manifest, report: Report) -> str:
    """Return the card's opening paragraph."""
    ledger = report["ledger"]
    tokens = f"{ledger['tokens_placed']:,} tokens"
    if ledger["tokens_repeated"]:
        tokens += f", {ledger['tokens_repeated']:,} of them repeats,"
    return (
        f"This dataset has {tokens} in {report['packed']['chunks']:,} chunks of "
        f"{report['chunk_size']:,} tokens. A chunk is one training sequence. The chunks are "
        f"{report['packed']['fill']:.1%} full, and any other space is padding. They were packed by "
        f"defrag {manifest['defrag_version']} with the strategy `{report['strategy']}`."
    )


def _build_sources_table(folder: StoredFolder, placed_tokens: int) -> Table:
    sources = _count_tokens_by_source(folder).most_common(_MAX_SOURCES)
    other_tokens = placed_tokens - sum(tokens for _, tokens in sources)
    if other_tokens:
        sources.append(("others", other_tokens))
    rows = [[name, tokens, f"{tokens / placed_tokens:.1%}"] for name, tokens in sources]
    return _build_table(["source", "tokens", "share"], rows)


def _count_tokens_by_source(folder: StoredFolder) -> Counter[str]:
    """Count the tokens of each named source or input file, or for a blend those of each blended folder.

    The names lose the leading directories that all of them share.
    """
    names = list_source_names(folder.manifest)
    column = "source"
    if not names:
        names = [entry.get("source", entry["name"]) for entry in folder.manifest["inputs"]]
        column = "input"

    tokens_by_name = Counter[str]()
    for shard_number in range(count_shards(folder.layout)):
        path = folder.get_checked_path(shard_file_name("spans", shard_number))
        spans = read_spans(path, [column, "length"])
        tokens = np.bincount(arrow_to_numpy(spans[column]), arrow_to_numpy(spans["length"]))
        for source_number in np.flatnonzero(tokens):
            tokens_by_name[names[source_number]] += int(tokens[source_number])

    shared_directory = os.path.dirname(os.path.commonprefix(list(tokens_by_name)))
    tokens_by_short_name = Counter[str]()
    for name, count in tokens_by_name.items():
        short_name = name.removeprefix(shared_directory).lstrip("/")
        tokens_by_short_name[short_name or PurePath(name).name] += count
    return tokens_by_short_name


def _build_mix_table(report: Report) -> Table:
    rows = [
        [share["value"], f"{share['asked']:.1%}", share["tokens"], share["available"]]
        for share in report["mix"] or ()
    ]
    return _build_table(["part", "requested share", "tokens drawn", "tokens available"], rows)


def _build_rules_table(manifest: Manifest) -> Table:
    """List the options by which the folder's documents were selected."""
    rows = []
    sources = manifest["settings"].get("sources", ())
    for option in ChoiceOptions.__annotations__:
        value = manifest["settings"].get(option)
        if sources and option in SOURCE_OPTIONS:
            rows += [
                [f"{option} ({one['name']})", one[option]] for one in sources if one.get(option)
            ]
        elif value and option not in _OPTIONS_WITH_SECTIONS and value != SOURCE_NAME_FIELD:
            rows.append([option, value])
    return _build_table(["option", "value"], rows)


def _build_dropped_table(report: Report) -> Table:
    """List the records and the tokens that were dropped for each reason."""
    ledger = report["ledger"]
    records = {**ledger["records_set_aside"], **ledger.get("records_left_out", {})}
    tokens = ledger["tokens_left_out"]
    rows = [
        [explain_drop_reason(reason), records.get(reason, ""), tokens.get(reason, "not counted")]
        for reason in dict.fromkeys([*records, *tokens])
    ]
    return _build_table(["reason", "records", "tokens"], rows)


def _build_contamination_table(report: Report) -> Table:
    """List the evaluation files, each by the last two parts of its path."""
    rows = []
    for file in report["contamination"] or ():
        short_path = "/".join(file["file"].split("/")[-2:])
        rows.append([short_path, file["items"], file["unusable"], file["documents"]])
    return _build_table(["file", "items", "items not searched for", "documents dropped"], rows)


def _build_tokenizer_table(manifest: Manifest) -> Table:
    tokenizer = manifest["tokenizer"]
    name = tokenizer["name"]
    if not _HUB_NAME.fullmatch(name):
        name = PurePath(name).name
    # Token ids are passed as text, so that they get no thousands separators.
    token_ids = [str(tokenizer["eos_id"]), str(tokenizer["bos_id"]), str(manifest["pad_id"])]
    row = [name, tokenizer["vocab_size"], *token_ids, manifest["dtype"]]
    return _build_table(
        ["name", "vocabulary size", "EOS id", "BOS id", "padding id", "dtype"], [row]
    )


def _build_table(header: list[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table in which integers are written with thousands separators."""
    formatted_rows = []
    for row in rows:
        formatted_rows.append([f"{cell:,}" if isinstance(cell, int) else cell for cell in row])
    return Table(header, formatted_rows)
