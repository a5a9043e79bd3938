"""A packed folder's data card, in Markdown."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from defrag.folder.manifest import shard_count, shard_file, source_names
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Report
from defrag.folder.shards import read_spans
from defrag.options import ChoiceOptions
from defrag.support.arrays import arrow_to_numpy
from defrag.support.errors import printable

_SOURCES = 30
_LOADING = """```python
from huggingface_hub import snapshot_download

from defrag.training import PackedDataset

dataset = PackedDataset(snapshot_download("OWNER/NAME", repo_type="dataset"))
```

Without defrag, each `chunks-*.npy` is an array of token ids with a chunk a row, and `spans-*.parquet` says
which document lies where. Whatever no span covers is padding."""


def card(folder: StoredFolder, report: Report) -> str:
    """It names files without their folders, and quotes nothing from the corpus."""
    manifest, ledger, packed = folder.manifest, report["ledger"], report["packed"]
    tokenizer, placed = manifest["tokenizer"], ledger["tokens_placed"]
    records = {**ledger["records_set_aside"], **ledger.get("records_left_out", {})}
    reasons = {**records, **ledger["tokens_left_out"]}
    by_source = _tokens_by_source(folder)
    sources = by_source.most_common(_SOURCES)
    sources += [("others", rest)] if (rest := placed - sum(count for _, count in sources)) else []
    rules = (
        name for name in ChoiceOptions.__annotations__ if name not in ("decontaminate", "share")
    )
    name = (
        os.path.basename(tokenizer["name"])
        if os.path.exists(tokenizer["name"])
        else tokenizer["name"]
    )
    sections = {
        "Sources": _table(
            ["source", "tokens", "share"], ([k, n, f"{n / placed:.1%}"] for k, n in sources)
        ),
        "Mix": _table(
            ["value", "asked", "tokens", "available"],
            (
                [s["value"], f"{s['asked']:.1%}", s["tokens"], s["available"]]
                for s in report["mix"] or ()
            ),
        ),
        "Rules": _table(
            ["option", "value"], ([n, v] for n in rules if (v := manifest["settings"].get(n)))
        ),
        "Left out": _table(
            ["reason", "records", "tokens"],
            (
                [r, records.get(r, ""), ledger["tokens_left_out"].get(r, "not counted")]
                for r in reasons
            ),
        ),
        "Evaluation sets kept out": _table(
            ["file", "items", "not looked for", "documents"],
            (
                [_short(f["file"]), f["items"], f["unusable"], f["documents"]]
                for f in report["contamination"] or ()
            ),
        ),
        "Tokenizer": _table(
            ["name", "vocabulary", "EOS", "BOS", "padding", "type"],
            [
                [
                    name,
                    tokenizer["vocab_size"],
                    *map(str, (tokenizer["eos_id"], tokenizer["bos_id"], manifest["pad_id"])),
                    manifest["dtype"],
                ]
            ],
        ),
        "Loading": _LOADING,
    }
    repeated = (
        f", {ledger['tokens_repeated']:,} of them repeats," if ledger["tokens_repeated"] else ""
    )
    head = (
        "---\ntask_categories:\n- text-generation\ntags:\n- defrag\n- pretokenized\nviewer: false\n---\n\n"
        f"# {_escaped(folder.location.name)}\n\n"
        f"{placed:,} tokens{repeated} in {packed['chunks']:,} chunks "
        f"of {report['chunk_size']:,}, which are {packed['fill']:.1%} full. Packed by defrag "
        f"{manifest['defrag_version']} with the strategy {report['strategy']}."
    )
    return (
        "\n\n".join([head, *(f"## {title}\n\n{text}" for title, text in sections.items() if text)])
        + "\n"
    )


def _tokens_by_source(folder: StoredFolder) -> Counter[str]:
    blended, found = source_names(folder.manifest), Counter[str]()
    names = blended or [entry["name"] for entry in folder.manifest["inputs"]]
    columns = ["source" if blended else "input", "length"]
    for number in range(shard_count(folder.layout)):
        table = read_spans(folder.checked_file(shard_file("spans", number)), columns)
        tokens = np.bincount(*(arrow_to_numpy(table[name]) for name in columns))
        for own in np.flatnonzero(tokens):
            found[names[own]] += int(tokens[own])
    shared = os.path.dirname(os.path.commonprefix(list(found)))
    return Counter({name.removeprefix(shared).lstrip("/"): count for name, count in found.items()})


def _short(path: str) -> str:
    return "/".join(path.split("/")[-2:])


def _table(head: list[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty without rows."""
    cells = [[f"{c:,}" if isinstance(c, int) else _escaped(c) for c in row] for row in rows]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *cells] if cells
    )


def _escaped(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", printable(text))
