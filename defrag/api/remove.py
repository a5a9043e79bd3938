"""`remove`: take documents out of a packed folder. Every chunk keeps its number, and its shard."""

import copy
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np
import pyarrow as pa

from defrag.batches.layout import default_attention
from defrag.documents.removals import Removals, has_id, purged, removal, united
from defrag.documents.table import ledger_after_removal
from defrag.folder.context import short_context_notes, with_context
from defrag.folder.lineage import (
    recipe_of_copy,
    refuse_forgetting,
    refuse_overlap,
    removals_of,
    replaced_at,
    with_validation,
)
from defrag.folder.manifest import LEFT_OUT, SET_ASIDE, Manifest, record_count, shard_count
from defrag.folder.output import output_folder
from defrag.folder.reader import StoredFolder
from defrag.folder.report import Contamination, Found, figures
from defrag.folder.shards import Chunks, span_table, write_shard
from defrag.folder.trace import purge, rows_among
from defrag.options import Settings, StrPath, described
from defrag.packed_folder import Folder, stored
from defrag.plan.spans import Tally, running_in_chunk, tally, total
from defrag.read.packed import PackedSource, packed_source
from defrag.read.records import TOKENS, Rows
from defrag.select.decontamination import Evaluation, Questions
from defrag.support.arrays import Array, changes, numbers_to_arrow, offsets_of, ranges
from defrag.support.errors import DefragError, checked, log
from defrag.support.files import Checksum, atomic, describe_file, digest_of
from defrag.support.workers import Running, Workers, start_workers
from defrag.tokenize.documents import id_lists
from defrag.tokenize.load import stored_tokenizer
from retrievers import Fragments

T = TypeVar("T")

# What one id is often written with and without: a URL's scheme, ".0", leading zeros, punctuation.
_SPELLING = re.compile(r"^https?://(www\.)?|\.0$|\b0+(?=\d)|[\W_]+")


class Removed(TypedDict):
    documents: Annotated[int, "Taken out of the chunks."]
    tokens: Annotated[int, "Theirs."]
    chunks_changed: Annotated[int, "Those that held one of them."]
    chunks_emptied: Annotated[int, "Those of them that are now all padding."]
    shards_rewritten: Annotated[int, "The others are the same files."]
    unmatched: Annotated[list[str], "The ids that no record has."]
    contamination: Annotated[list[Contamination], "What matched, for each evaluation file."]


class _Outcome(NamedTuple):
    #: None if no document is left.
    manifest: Manifest | None
    counts: Counter[str]
    #: The ids that were found, and what is to be remembered of their documents.
    matched: set[str]
    removals: Removals


@described
def remove(
    folder: Folder,
    output: StrPath,
    *,
    ids: str | Iterable[str | int] = (),
    id_files: Iterable[StrPath] = (),
    docs: Iterable[int] = (),
    decontaminate: StrPath | Iterable[StrPath] = (),
    question_field: str | Iterable[str] = (),
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[Running],
) -> Removed:
    """Write the packed `folder` to `output` without the documents that have these `ids`.

    Every chunk keeps its number, so a loader's saved state resumes on the result. A validation
    folder beside it is written in the same way, beside the output.

    Args:
        id_files: Files with further ids, one a line; "-" is standard input.
        docs: Further documents, by their positions in the input.
        decontaminate, question_field: Also those that hold an item of these files, as for `pack`.
        overwrite: Replace an existing output, which may be the folder itself.
        work: As for `pack`, if the output is a URL.
    """
    if isinstance(ids, os.PathLike):
        raise DefragError("ids must be the ids themselves; a file of them goes into id_files")
    wanted = list(map(str, [ids] if isinstance(ids, str | int) else ids))
    files = [id_files] if isinstance(id_files, str | os.PathLike) else id_files
    lines = [line for file in files for line in _lines(file)]
    numbers = {checked("doc", doc, kind=int, low=0) for doc in docs}
    own = Settings.of(2, {"decontaminate": decontaminate, "question_field": question_field}).options
    evaluation = Evaluation.read(own["decontaminate"], own["question_field"])
    if not (wanted or lines or numbers or evaluation):
        raise DefragError(
            "name the documents to remove, with --ids, --id, --doc or --decontaminate"
        )
    with (
        start_workers(**options) as threads,
        output_folder(output, overwrite, threads, work) as target,
        threads.sized(lambda: sum(stored(folder).shard_bytes())) as workers,
    ):
        if len(sides := with_validation(stored(folder))) == 2:
            target.claim_validation()
            sides[1].refuse_incomplete()
        wanted = list(dict.fromkeys(wanted + _meant(lines, sides, workers)))
        _refuse_unknown(numbers, sides[0])
        state = [side.manifest["files"] for side in sides]
        asked = [wanted, sorted(numbers), evaluation and evaluation.digest]
        target.begin(recipe_of_copy(sides, {"ids": digest_of(asked), "files": digest_of(state)}))
        matches = _contaminated(sides, evaluation, target.spool, workers) if evaluation else []
        numbers |= {found["doc"] for _, found in matches}
        places = zip(sides, target.staged, strict=True)
        found = [_without(side, set(wanted), numbers, staged, workers) for side, staged in places]
        if not (first := found[0].manifest):
            raise DefragError("that would remove every document")
        removed = united([removals_of(sides), *(own.removals for own in found)])
        refuse_forgetting(replaced := replaced_at(target.path), sides, removed)
        refuse_overlap(replaced[len(sides) :], sides)
        matched = {name for own in found for name in own.matched}
        unmatched = [name for name in wanted if name not in matched]
        if unknown := [name for name in unmatched if not has_id(removed, name)]:
            forms = ({form(name): name for name in unknown} for form in (_plain, os.path.abspath))
            _over_shards(sides, workers, _refuse_misspelled, *forms, matched)
        manifests = [own.manifest | {"removed": removed} for own in found if own.manifest]
        for entry in (entry for manifest in manifests for entry in manifest["inputs"]):
            if entry["name"] in matched:  # a file that was named by itself has its name for an id
                entry["name"] = "(removed)"
        target.publish(*manifests)
    if unmatched:
        is_lone = "split" in first and len(sides) == 1
        hint = "; they may be on its other side" if is_lone else ""
        log.warning("%d of the ids match nothing%s", len(unmatched), hint)
    counts = total(own.counts for own in found)
    lists = {
        "unmatched": unmatched,
        "contamination": evaluation.with_matches(matches) if evaluation else [],
    }
    return cast(Removed, {name: counts[name] for name in Removed.__annotations__} | lists)


def _refuse_unknown(docs: set[int], folder: StoredFolder) -> None:
    if docs and folder.is_blend:
        raise DefragError("each source of a blend numbers its own documents: use --id, not --doc")
    if max(docs, default=-1) >= (count := record_count(folder.manifest)):
        raise DefragError(f"--doc {max(docs)}: the documents are numbered from 0 to {count - 1}")


def _over_shards(
    folders: list[StoredFolder], workers: Workers, task: Callable[..., T], *given: Any
) -> list[T]:
    runs = ((own, run) for own in folders for run in workers.runs_of(shard_count(own.layout)))
    return workers.run("removing", task, [(*own, *given) for own in runs])


def _contaminated(
    sides: list[StoredFolder], evaluation: Evaluation, scratch: Path, workers: Workers
) -> list[tuple[int, Found]]:
    """Documents are put together again first, since an item may lie across a cut."""
    parts = packed_source("", sides, scratch / "pile", workers).in_runs(workers)
    found = workers.run("screening", _matches, [(own, evaluation.questions) for own in parts])
    return [match for own in found for match in own]


def _matches(source: PackedSource, questions: Questions) -> list[tuple[int, Found]]:
    folder, found = source.folders[0], []
    pieces = stored_tokenizer(folder.location, folder.layout["tokenizer"]).vocabulary.pieces
    for part, read in zip(source.slices, source.blocks(), strict=True):
        texts, ids = id_lists(rows := read(), TOKENS), rows.document_ids(None)
        for row, file, line, words in questions.matches(
            Fragments(texts.tokens, texts.offsets, pieces)
        ):
            found.append((file, Found(doc=part.docs[row], id=ids[row], line=line, words=words)))
    return found


def _lines(file: StrPath) -> list[str]:
    import click

    try:
        with click.open_file(os.fspath(file), encoding="utf-8-sig") as lines:
            return [line.removesuffix("\n") for line in lines if line.strip()]
    except UnicodeDecodeError as error:
        raise DefragError(f"{file}: not valid UTF-8; save it as UTF-8") from error


def _meant(lines: list[str], folders: list[StoredFolder], workers: Workers) -> list[str]:
    """Spaces around a line are taken for a slip, unless a document has or had an id with them."""
    spaced, removed = {line for line in lines if line != line.strip()}, removals_of(folders)
    exact = {line for line in spaced if has_id(removed, line)}
    exact.update(*_over_shards(folders if spaced else [], workers, _held, spaced))
    return [line if line in exact else line.strip() for line in lines]


def _held(folder: StoredFolder, shards: range, ids: set[str]) -> set[str]:
    return {
        own for n in shards for own in ids.intersection(folder.shard(n).table["id"].to_pylist())
    }


def _plain(name: str) -> str:
    return " ".join(_SPELLING.sub(" ", unicodedata.normalize("NFKC", name).casefold()).split())


def _refuse_misspelled(
    folder: StoredFolder,
    shards: range,
    sought: dict[str, str],
    paths: dict[str, str],
    gone: set[str],
) -> None:
    """One list may serve many folders, so an absent id is no fault. One that is nearly here is.

    The absent ids come by their plain spellings, and as absolute paths.
    """
    # A text file's id is a path, of which the user may give more or less.
    prefixes = {own["id_prefix"] for own in folder.origins if "id_prefix" in own}
    for shard in map(folder.shard, shards):
        for name in set(shard.table["id"].drop_null().to_pylist()) - gone:
            spellings = [sought.get(_plain(name))]
            if prefixes:
                spellings += [paths.get(os.path.abspath(prefix + name)) for prefix in prefixes]
                tails = (name[found.end() :] for found in re.finditer("/", name))
                spellings += [sought.get(_plain(tail)) for tail in tails]
            for given in filter(None, spellings):
                raise DefragError(f"{given!r} matches nothing: write {name!r}, or leave it out")


class _Rewritten(NamedTuple):
    gone: list[dict[str, Any]]
    files: dict[str, Checksum]
    counts: Counter[str]
    #: Of what is left.
    tally: Counter[str]


def _rewrite(
    folder: StoredFolder, shards: range, ids: set[str], docs: set[int], staged: Path
) -> _Rewritten:
    """The `docs` of a blend are numbered across its sources."""
    firsts, sought = (
        offsets_of(list(map(record_count, folder.runs))),
        np.array(list(docs), np.int64),
    )
    found = _Rewritten([], {}, Counter(), Counter())
    for number in shards:
        shard = folder.shard(number)
        own = shard.column("doc") + firsts[shard.column("source") if folder.is_blend else 0]
        rows = np.union1d(rows_among(shard.table["id"], ids), np.flatnonzero(np.isin(own, sought)))
        if len(rows):
            found.gone.extend(_described(before := shard, rows))
            shard = _closed_up(before, rows, folder.layout["pad_id"])
            changed = shard.loads[shard.loads < before.loads]
            found.counts.update(
                chunks_changed=len(changed), chunks_emptied=changed.tolist().count(0)
            )
            found.counts.update(shards_rewritten=1)
            found.files.update(write_shard(staged, number, shard))
        found.tally.update(tally(shard.plan(), folder.chunk_size, len(shard)))
    return found


def _without(
    folder: StoredFolder, ids: set[str], docs: set[int], staged: Path, workers: Workers
) -> _Outcome:
    manifest, parts = (
        copy.deepcopy(folder.manifest),
        _over_shards([folder], workers, _rewrite, ids, docs, staged),
    )
    gone, counts = [span for own in parts for span in own.gone], total(own.counts for own in parts)
    files = {name: entry for own in parts for name, entry in own.files.items()}
    passes = defaultdict[tuple[Any, ...], dict[int, int]](dict)
    for span in gone:  # a blend may repeat a span
        passes[span["id"], span["input"], span["doc"], span["repeat"]][span["start"]] = span[
            "digest"
        ]
    documents = {key[:3] for key in passes}
    counts.update(documents=len(documents), tokens=sum(span["length"] for span in gone))
    matched, inputs = {span["id"] for span in gone}, manifest["inputs"]
    marks = [
        removal(name, inputs[number]["fingerprint"], sum(digests.values()) % 2**64)
        for (name, number, *_), digests in passes.items()
    ]
    if SET_ASIDE in manifest["files"]:
        for name, file in _purge_set_aside(folder, ids, staged / SET_ASIDE):
            matched.add(name)
            holders = (entry["fingerprint"] for entry in inputs if file.startswith(entry["name"]))
            marks += [removal(name, fingerprint, None) for fingerprint in holders]
        files[SET_ASIDE] = describe_file(staged / SET_ASIDE)
    if LEFT_OUT in manifest["files"]:  # a larger budget must not bring them in
        for row in purge(folder, ids, docs, staged / LEFT_OUT):
            matched.add(row["id"])
            marks.append(removal(row["id"], inputs[row["input"]]["fingerprint"], None))
        files[LEFT_OUT] = describe_file(staged / LEFT_OUT)
    if matched:
        manifest["recipe"] = None  # it would bring them back
        for listed in manifest["report"].get("contamination") or ():
            listed["matches"] = [
                m for m in listed["matches"] if m["id"] not in ids and m["doc"] not in docs
            ]
    if not (left := total(own.tally for own in parts))["tokens"]:
        return _Outcome(None, counts, matched, united(marks))
    for name in manifest["files"].keys() - files.keys():
        folder.link(name, staged)
    manifest["files"] |= files
    if gone:
        repeats = [] if folder.is_blend else [span for span in gone if span["repeat"]]
        spans = [[s["doc"], s["start"], s["length"]] for s in gone if not (repeats and s["repeat"])]
        repeated = sum(span["length"] for span in repeats)
        manifest["ledger"] = ledger_after_removal(
            manifest["ledger"], spans, repeated, folder.is_blend
        )
        _report_again(manifest, len(documents), left, staged, workers)
    return _Outcome(manifest, counts, matched, united(marks))


def _described(shard: Chunks, rows: Array) -> list[dict[str, Any]]:
    table = shard.table.select(["id", "input", "doc", "start", "length"])
    table = table.append_column("repeat", numbers_to_arrow(shard.plan()["repeat"].copy()))
    table = table.append_column("digest", numbers_to_arrow(shard.digests(None)))
    return list(table.take(numbers_to_arrow(rows)).to_pylist())


def _closed_up(shard: Chunks, gone: Array, pad_id: int) -> Chunks:
    """Without these spans. The others move up, so that padding stays at the end of a chunk."""
    rows, size = np.delete(np.arange(len(shard.table)), gone), shard.tokens.shape[1]
    plan, table = shard.plan()[rows], shard.table.take(numbers_to_arrow(rows))
    corners = (plan["chunk"] - shard.numbers[0]) * size
    before, opens = corners + plan["offset"], changes(plan["chunk"], plan["group"])
    # A score may have been with a document that is gone, if one came earlier in the group.
    groups = np.cumsum(changes(shard.column("chunk"), shard.column("group")))
    plan["score"][groups[rows] == np.r_[0, groups[gone]][np.searchsorted(gone, rows)]] = 0
    plan["border"][np.isin(groups[rows], [groups[gone], groups[gone] + 1])] = 0
    plan["fit"][np.isin(groups[rows], groups[gone])] = 0
    plan["offset"] = running_in_chunk(plan, plan["length"])
    plan["group"] = running_in_chunk(plan, opens) + opens - 1
    old, new = ranges(before, plan["length"]), ranges(corners + plan["offset"], plan["length"])

    def moved(values: Array, padding: int) -> Array:
        found = np.full(values.shape, padding, values.dtype)
        found.ravel()[new] = values.ravel()[old]
        return found

    targets, ours = shard.targets(), span_table(plan)
    bits = None if targets is None else np.packbits(moved(targets, 0), axis=1)
    columns = {n: (ours if n in ours.column_names else table)[n] for n in table.column_names}
    starts = offsets_of(np.bincount(corners // size, minlength=len(shard)))
    return Chunks(moved(shard.tokens, pad_id), bits, pa.table(columns), starts, shard.numbers)


def _purge_set_aside(folder: StoredFolder, ids: set[str], path: Path) -> list[tuple[str, str]]:
    """Records that were set aside hold text too. Gives the ids that it found, with their files."""
    matched, id_field = [], folder.manifest["settings"].get("id_field")
    with folder.checked_file(SET_ASIDE).open("rb") as old, atomic(path) as new:
        for entry in map(json.loads, old):
            record = Rows([entry["record"]], "", [1], 0, 0)  # the first release stored no id
            if (name := entry.get("id") or record.document_ids(id_field)[0]) in ids:
                matched.append((str(name), entry["file"]))
                entry = purged(entry)
            new.write(json.dumps(entry).encode() + b"\n")
    return matched


def _report_again(
    manifest: Manifest, documents: int, counts: Tally, staged: Path, workers: Workers
) -> None:
    """What only the planner could count is no longer known, and boilerplate may quote them."""
    report = manifest["report"] | {"links": None, "sets": None, "boilerplate": None, "mix": None}
    report["max_spans"] = None
    size = manifest["chunk_size"]
    before = report["packed"]
    report["packed"] = figures(counts, size, before["related_context"] is not None)
    report["packed"] |= {"near_duplicates": None, "near_duplicates_kept_apart": None}
    if before["needless_cuts"] is None:
        report["packed"]["needless_cuts"] = None
    attention = default_attention(manifest["has_targets"])
    stale = short_context_notes(report.get("context", []), size, attention)
    report["notes"] = [note for note in report["notes"] if note not in stale]
    report["notes"].append(f"{documents:,} documents were removed after packing.")
    manifest["report"] = with_context(manifest | {"report": report}, staged.joinpath, workers)
