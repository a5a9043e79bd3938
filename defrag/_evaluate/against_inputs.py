"""Hold a folder's documents against its inputs, tokenized by `tokenizers` itself, so that the fast
back end is audited too."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from .._documents.buffer import span_digests
from .._folder import manifest
from .._folder.reader import StoredFolder
from .._options.options import ReadOptions, TokenizeOptions
from .._options.settings import Settings
from .._read.bundles import bundled
from .._read.inputs import Inputs, find_sources
from .._read.rows import MAX_RECORD_BYTES, Rows, by_columns
from .._read.sharing import Share, shared_out
from .._support.arrays import Array, offsets_of
from .._support.errors import DefragError
from .._support.files import load_array, save_array
from .._support.workers import Workers
from .._tokenize.load import stored_tokenizer
from .._tokenize.tokenizing import Tokenizing

# `listed`: if the table of those left out has it, its tokens there plus one.
DOCUMENT = np.dtype([("length", np.int64), ("digest", np.uint64), ("listed", np.int64)])
_READING = {*ReadOptions.__annotations__, *TokenizeOptions.__annotations__, "where"}


@dataclass(frozen=True)
class Documents:
    """What a folder holds of each of `count` records, in files of `step` rows."""

    folder: Path
    count: int
    step: int

    @property
    def parts(self) -> int:
        return -(-self.count // self.step)

    def save(self, part: int, rows: Array) -> None:
        save_array(self.folder / f"documents-{part}.npy", rows)

    def among(self, first: int, stop: int) -> Array:
        found = [np.zeros(0, DOCUMENT)]
        for part in range(self.parts)[first // self.step : -(-stop // self.step)]:
            rows, start = load_array(self.folder / f"documents-{part}.npy"), part * self.step
            found.append(rows[max(first - start, 0) : stop - start])
        return np.concatenate(found)


def check_inputs(packed: StoredFolder, inputs: Inputs, held: Documents, workers: Workers) -> None:
    tokenizing = _auditor(packed).tokenizing
    reading = tokenizing.tokenizer.reading(tokenizing.settings, Path(str(packed.path)))
    # A folder from before `ties` numbered each of its inputs apart, also the two sides of one.
    repacks = "ties" in packed.manifest
    sources = bundled(find_sources(inputs, reading, held.folder, repacks, True, workers))
    # Counted first, which costs little beside tokenizing, so that each task knows its documents.
    with shared_out(sources, workers, held.folder) as shares:
        counts = dict(
            sorted(own for found in workers.run("counting", _counted, shares) for own in found)
        )
    firsts, absent = [dict[int, int]() for _ in sources], Counter[str]()
    edges = offsets_of(list(counts.values())).tolist()
    for (source, number), first in zip(counts, edges, strict=False):
        firsts[source][number] = first
    with shared_out(sources, workers, held.folder) as shares:
        tasks = [(packed, held, firsts[source], share) for source, share in shares]
        found = workers.run("checking inputs", _check_share, tasks)
    for _, fault in sorted(fault for _, fault in found if fault):  # the first, whoever found it
        raise DefragError(fault)
    if edges[-1] != held.count:
        problem = f"the folder was packed from {held.count:,}"
        raise DefragError(f"the inputs have {edges[-1]:,} records, but {problem}")
    for own, _ in found:
        absent.update(own)
    out: Mapping[str, object] = packed.manifest["report"].get("validation") or {}
    if not packed.is_validation and any(absent[name] != out.get(name, 0) for name in absent):
        problem = "lacks {documents:,} documents with {tokens:,} tokens".format_map(absent)
        doubt = "which is not what it held out; was it repacked from others?"
        raise DefragError(f"the folder {problem}, {doubt}")


def _counted(source: int, share: Share) -> list[tuple[tuple[int, int], int]]:
    return [((source, n), len(by_columns(read, MAX_RECORD_BYTES).lines)) for n, read in share]


def _check_share(
    packed: StoredFolder, held: Documents, firsts: dict[int, int], share: Share
) -> tuple[Counter[str], tuple[int, str] | None]:
    """What lies on the other side of a split, and the first fault with its block's place."""
    absent = Counter[str]()
    for number, read in share:
        if fault := _auditor(packed).fault(read(), firsts[number], held, absent):
            return absent, (firsts[number], fault)
    return absent, None


class _Auditor:
    def __init__(self, packed: StoredFolder) -> None:
        self._manifest, recorded = packed.manifest, packed.manifest["settings"]
        settings = Settings.of(
            packed.chunk_size, {n: recorded[n] for n in recorded.keys() & _READING}
        )
        tokenizer = stored_tokenizer(packed.location, packed.layout["tokenizer"])
        tokenizer.trusts_fast = False
        self.tokenizing = Tokenizing(tokenizer, settings, audits=True)
        spans = np.array(packed.manifest["ledger"]["spans_left_out"], np.int64).reshape(-1, 3)
        self._dropped, self._set_aside = spans[np.argsort(spans[:, 0])].T.copy(), _set_aside(packed)

    def fault(self, rows: Rows, first: int, held: Documents, absent: Counter[str]) -> str | None:
        found, _ = self.tokenizing.documents(rows, {})
        lengths, origins, stop = found.lengths, found.offsets[:-1].copy(), first + len(rows.lines)
        if len(own := held.among(first, stop)) < len(lengths):
            return f"{rows.place(len(own))}: the folder was packed from only {held.count:,} records"
        lengths[self._set_aside[slice(*self._set_aside.searchsorted([first, stop]))] - first] = 0
        is_listed = own["listed"] > 0
        if (wrong := is_listed & (own["listed"] != lengths + 1)).any():
            problem = f"it has other tokens than {manifest.LEFT_OUT} says"
            return f"{rows.place(int(wrong.argmax()))}: {problem}"
        lengths[is_listed] = 0
        if "split" in self._manifest:
            elsewhere = (own["length"] == 0) & (lengths > 0)
            absent.update(documents=int(elsewhere.sum()), tokens=int(lengths[elsewhere].sum()))
            lengths[elsewhere] = 0
        if not (wrong := lengths != own["length"]).any():
            targets = None if found.targets is None else found.targets.view(np.uint8)
            digests = span_digests(found.tokens, targets, origins, 0 * lengths, lengths)
            doc, start, length = self._dropped[
                :, slice(*self._dropped[0].searchsorted([first, stop]))
            ].copy()
            gone = span_digests(found.tokens, targets, origins[doc - first] + start, start, length)
            np.subtract.at(digests, doc - first, gone)
            wrong = digests != own["digest"]
        if not wrong.any():
            return None
        problem = f"document {first + wrong.argmax()} has other tokens in the folder"
        earlier = [entry["name"] for entry in self._manifest["inputs"] if "packed" in entry]
        if earlier and not rows.is_packed and not own["length"][wrong.argmax()]:
            problem = (
                f"it is not in the folder, which was repacked: verify that against {earlier[0]}"
            )
        return f"{rows.place(int(wrong.argmax()))}: {problem}"


_auditor = lru_cache(maxsize=1)(_Auditor)  # a process loads the tokenizer once


def _set_aside(packed: StoredFolder) -> Array:
    """Also for a fault in a field, which is not read here."""
    if manifest.SET_ASIDE not in packed.manifest["files"]:
        return np.zeros(0, np.int64)
    with packed.checked_file(manifest.SET_ASIDE).open("rb") as file:
        return np.sort(np.array([json.loads(line)["doc"] for line in file], np.int64))
