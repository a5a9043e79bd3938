"""This module audits a finished packed folder for `defrag verify`.

The audit is deliberately independent of the packer. It trusts none of the packer's working state,
and derives everything again from the folder's files:

1. Every file has its recorded checksum, and the spans of each shard are laid out correctly. If
   the spans have frames, the chunks must agree with those, and the later steps see them undone.
2. An external shuffle brings together all spans of each document, which must tile the document.
3. The totals agree with the ledger.
4. If the inputs are given, `defrag.report.audit_inputs` checks each document against its record.

Each document gets a digest: the sum of the hashes of its (position, token) pairs, which does not
depend on how it was cut. If its spans tile it, and the digest from the folder equals that from the
input, then each of its tokens is in the folder once, unchanged.
"""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from defrag.documents.frames import hash_frames
from defrag.documents.table import document_count, is_balanced
from defrag.folder import manifest
from defrag.folder.framing import check_frames
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import ADDED, FRAME_COLUMN, Chunks
from defrag.folder.trace import read_left_out_batches
from defrag.options import StrPath
from defrag.plan.spans import make_spans, sum_earlier_in_chunk
from defrag.read.inputs import Inputs
from defrag.report.audit_inputs import SUMMARY_DTYPE, DocumentSummaries, check_inputs
from defrag.support.arrays import Array, arrow_to_numpy, mark_run_starts, numbers_to_arrow
from defrag.support.errors import DefragError
from defrag.support.external_shuffle import (
    ExternalShuffle,
    Partition,
    ScatterFile,
    open_external_shuffle,
    split_for_scatter,
)
from defrag.support.files import parse_local_output
from defrag.support.workers import Workers

# One task checks so many consecutive documents. More need more memory, and fewer need more files.
_DOCUMENTS_PER_TASK = 1 << 19
# So many batches of left-out.parquet are held in memory before they are scattered.
_BATCHES_PER_SCATTER = 16
# An error message names at most so many faulty files.
_MAX_FAULTS_NAMED = 8
# A shard has at most one file of each of these kinds. Of the last two, only checksums are checked.
_SHARD_FILE_KINDS = ("chunks", "spans", "targets", "index", "hashes")

_ADVICE = "Restore the folder from a copy, or pack it again."

# These are the kinds of claim that a folder makes about a document's tokens.
_PLACED = 0  # A span in a chunk holds them.
_REPEATED = 1  # A span in a chunk holds them again, because the mix repeats the document.
_DROPPED_SPAN = 2  # The ledger lists them as a dropped span.
_DROPPED_RECORD = 3  # left-out.parquet lists the whole record.


class Verified(TypedDict):
    """What an audit has checked, and found to be valid."""

    files: Annotated[int, "This many files had their checksums checked."]
    chunks: Annotated[int, "This many chunks were checked."]
    spans: Annotated[int, "The chunks hold this many spans."]
    tokens: Annotated[int, "The chunks hold this many tokens, not counting padding."]
    against_inputs: Annotated[bool, "This is true if each token was checked against its source."]


class _Claims(NamedTuple):
    """A table of int64 columns, with a row for each stretch of tokens that a folder accounts for."""

    #: One of _PLACED, _REPEATED, _DROPPED_SPAN and _DROPPED_RECORD.
    kind: Array
    doc: Array
    start: Array
    length: Array
    #: For a span in a chunk, the length of its whole document. Otherwise 0.
    doc_length: Array
    #: For a span in a chunk, the bits of its digest. Otherwise 0.
    digest: Array


class _FileSet(NamedTuple):
    """The names of one shard's files, or the name of a single file that is checked by itself."""

    names: list[str]
    shard_number: int | None = None


class _FileCheck(NamedTuple):
    """What was found in some of a folder's files."""

    #: A phrase for each file that is missing, damaged or unknown.
    faults: list[str]
    #: The scratch files to which the claims of the checked spans were scattered.
    scattered: list[ScatterFile]
    spans: int
    tokens: int
    #: How many of those tokens were added by frames.
    added: int


class _DocumentCounts(NamedTuple):
    """The totals of one partition of the documents, which are held against the ledger."""

    documents: int
    repeated_tokens: int


def audit_folder(
    folder: StoredFolder,
    inputs: Inputs | None,
    work: StrPath | None,
    workers: Workers,
    independent: bool = False,
) -> Verified:
    """Raise a DefragError that names the fault if the folder is invalid, or say what was checked.

    Args:
        folder: The packed folder.
        inputs: The inputs as `pack` was given them, or None to check the folder only by itself.
        work: The directory in which to make scratch files, or None for the default.
        workers: The workers that run the tasks. For a large folder, processes may replace threads.
        independent: Whether the inputs are tokenized without the fast back end.
    """
    if independent and inputs is None:
        raise DefragError(
            "--independent says how the inputs are tokenized, so name the inputs too."
        )
    if folder.is_blend and inputs is not None:
        raise DefragError(
            f"{folder.path} is a blend, which cannot be checked against inputs. Verify it without "
            "inputs, and verify each folder that was blended against its own inputs."
        )
    work_directory = _prepare_work_directory(folder, work, workers)
    record_count = max(manifest.count_records(folder.manifest), 1)
    token_bytes = 2 * folder.manifest["ledger"]["tokens_placed"]
    with (
        tempfile.TemporaryDirectory(prefix=".defrag-", dir=work_directory) as scratch,
        workers.sized_for(lambda: token_bytes) as pool,
    ):
        summaries = DocumentSummaries(Path(scratch).absolute(), record_count, _DOCUMENTS_PER_TASK)
        with open_external_shuffle(
            summaries.directory / "spans", summaries.partition_count, pool
        ) as partitions:
            files = _check_files(folder, partitions, summaries.partition_size, pool)
            # A blend may repeat a document or hold only a part of one, so its spans need not tile.
            if not folder.is_blend:
                _check_documents(
                    folder, partitions, files.scattered, summaries, pool, save=inputs is not None
                )
        _check_token_totals(folder, files.tokens, files.added)
        if inputs is not None:
            check_inputs(folder, inputs, summaries, pool, independent=independent)
    return {
        "files": len(folder.manifest["files"]),
        "chunks": len(folder),
        "spans": files.spans,
        "tokens": files.tokens,
        "against_inputs": inputs is not None,
    }


def _make_fault(problem: str) -> DefragError:
    """Return the error for an invalid folder. `problem` is a sentence without its full stop."""
    return DefragError(f"{problem}. {_ADVICE}")


def _prepare_work_directory(
    folder: StoredFolder, work: StrPath | None, workers: Workers
) -> Path | None:
    """Create and return the directory for scratch files, or None for the system's temporary one."""
    if work is None:
        if workers.local:
            return None
        # The workers of a cluster cannot see this machine's temporary directory.
        if not isinstance(folder.location, Path):
            raise DefragError("On a cluster, --work must name a folder that all workers can reach.")
        work = folder.location.parent
    directory = parse_local_output(work)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _check_files(
    folder: StoredFolder, partitions: ExternalShuffle, partition_size: int, workers: Workers
) -> _FileCheck:
    """Check every file and every shard's layout, and scatter the spans' claims by document.

    `partition_size` is the number of consecutive documents in each of the `partitions`. One error
    counts all faulty files, and names the first few.
    """
    present_names = set(manifest.list_names(folder.location))
    faults = _find_unlisted_and_missing_files(folder, present_names)
    batches = _batch_files(folder, present_names, workers.count, read_shards=not faults)
    tasks = [(folder, batch, partitions, partition_size) for batch in batches]

    scattered = []
    span_count = 0
    token_count = 0
    added = 0
    for check in workers.results("checking files", _check_file_batch, tasks):
        faults.extend(check.faults)
        scattered.extend(check.scattered)
        span_count += check.spans
        token_count += check.tokens
        added += check.added
    if faults:
        message = "; ".join(faults[:_MAX_FAULTS_NAMED])
        if len(faults) > _MAX_FAULTS_NAMED:
            message += f"; and {len(faults) - _MAX_FAULTS_NAMED} more"
        raise DefragError(f"{folder.path} is not valid: {message}. {_ADVICE}")
    return _FileCheck(faults, scattered, span_count, token_count, added)


def _find_unlisted_and_missing_files(folder: StoredFolder, present_names: set[str]) -> list[str]:
    """Return a fault for each file that the manifest should list and does not, or that is gone."""
    listed_files = folder.manifest["files"]
    expected_names = {name for name in present_names if manifest.is_data_file_name(name)}
    for number in range(manifest.count_shards(folder.layout)):
        expected_names.update(
            manifest.list_required_shard_files(number, folder.layout["has_targets"])
        )
    unlisted_names = sorted(expected_names - listed_files.keys())
    faults = [f"{name} is not in the manifest" for name in unlisted_names]
    faults += [f"{name} is missing" for name in listed_files if name not in present_names]
    return faults


def _batch_files(
    folder: StoredFolder, present_names: set[str], worker_count: int, *, read_shards: bool
) -> list[list[_FileSet]]:
    """Divide the listed files that exist into one batch for each task.

    With `read_shards`, a shard's files stay together, so that its spans are checked right after its
    checksums and the files are read only once. Every other file gets only its checksum checked.
    """
    listed_files = folder.manifest["files"]
    batches = []
    batched_names = set()
    if read_shards:
        for shard_numbers in split_for_scatter(folder.estimate_shard_bytes(), worker_count):
            batch = []
            for number in shard_numbers:
                possible_names = [
                    manifest.shard_file_name(kind, number) for kind in _SHARD_FILE_KINDS
                ]
                names = [name for name in possible_names if name in listed_files]
                batch.append(_FileSet(names, number))
                batched_names.update(names)
            batches.append(batch)
    for name in listed_files:
        if name in present_names and name not in batched_names:
            batches.append([_FileSet([name])])
    return batches


def _check_file_batch(
    folder: StoredFolder, batch: list[_FileSet], partitions: ExternalShuffle, partition_size: int
) -> _FileCheck:
    """Check some files' checksums. Until one is damaged, also check and scatter the shards' spans."""
    faults = []
    claims = []
    span_count = 0
    token_count = 0
    added = 0
    for file_set in batch:
        for name in file_set.names:
            damage = _describe_damage(folder, name)
            if damage is not None:
                faults.append(damage)
        if faults or file_set.shard_number is None:
            continue
        shard = folder.shard(file_set.shard_number)
        spans_path = f"{folder.path}/{manifest.shard_file_name('spans', file_set.shard_number)}"
        _check_span_layout(shard, folder.layout["chunk_size"], spans_path)
        _check_token_ids(shard, folder.layout, spans_path)
        span_count += len(shard.spans)
        token_count += int(shard.token_counts.sum())
        if folder.layout.get("has_frames"):
            bare = check_frames(shard, folder.layout["pad_id"], spans_path)
            added += int(shard.column(ADDED).sum())
            shard = bare
        if folder.layout.get("has_text_beside_examples"):
            _check_text_beside_examples(shard, spans_path)
        if not folder.is_blend:
            claims.append(
                _collect_claims(shard, manifest.count_records(folder.manifest), spans_path)
            )
    scattered = _scatter_claims(claims, partitions, partition_size, str(batch[0].shard_number))
    return _FileCheck(faults, scattered, span_count, token_count, added)


def _describe_damage(folder: StoredFolder, name: str) -> str | None:
    """Say how a file differs from its entry in the manifest, or return None if it does not."""
    listed_files = folder.manifest["files"]
    expected = listed_files[name]
    actual = folder.compute_checksum(name)
    if actual == expected:
        return None
    for other_name, checksum in listed_files.items():
        if checksum == actual:
            return f"{name} is swapped: it holds the content of {other_name}"
    if actual["bytes"] != expected["bytes"]:
        return f"{name} is damaged: it has {actual['bytes']:,} bytes, not {expected['bytes']:,}"
    return f"{name} is damaged: its checksum differs from that in the manifest"


def _check_span_layout(shard: Chunks, chunk_size: int, spans_path: str) -> None:
    """Check that spans lie end to end in their chunks and inside their documents, in groups from 0."""
    chunk = shard.column("chunk")
    offset = shard.spans["offset"]
    start = shard.spans["start"]
    length = shard.spans["length"]
    group = shard.spans["group"]

    expected_offset = sum_earlier_in_chunk(make_spans(doc=shard.spans["doc"], chunk=chunk), length)
    is_misplaced = (offset != expected_offset) | (np.diff(chunk, prepend=0) < 0)
    has_wrong_length = (length < 1) | (offset + length > chunk_size)
    is_outside_document = (start < 0) | (start + shard.own_lengths > shard.column("doc_length"))
    group_step = np.diff(group, prepend=0)
    has_wrong_group = np.where(
        mark_run_starts(chunk), group != 0, (group_step < 0) | (group_step > 1)
    )

    faulty_spans_by_message = {
        "Its spans overlap, leave a gap, or are out of order": is_misplaced,
        "A span is empty, or ends beyond its chunk": has_wrong_length,
        "A span lies outside its document": is_outside_document,
        "Its groups do not count up from 0": has_wrong_group,
    }
    for message, is_faulty in faulty_spans_by_message.items():
        if is_faulty.any():
            raise _make_fault(f"{spans_path}, chunk {chunk[is_faulty.argmax()]}: {message}")


def _check_token_ids(shard: Chunks, layout: manifest.FolderLayout, spans_path: str) -> None:
    """Check that the spans hold only ids of the vocabulary, and that everything else is padding."""
    for batch in shard.batches(np.arange(len(shard))):
        is_unknown_id = batch.is_text & (batch.tokens >= layout["tokenizer"]["vocab_size"])
        is_wrong_padding = ~batch.is_text & (batch.tokens != layout["pad_id"])
        is_faulty_chunk = (is_unknown_id | is_wrong_padding).any(axis=1)
        if is_faulty_chunk.any():
            number = batch.numbers[is_faulty_chunk.argmax()]
            raise _make_fault(
                f"{spans_path}, chunk {number}: Either its padding or its token ids are wrong"
            )


def _check_text_beside_examples(shard: Chunks, spans_path: str) -> None:
    """Check that a chunk is plain text that is all trained on, or whole examples in their own groups."""
    for batch in shard.batches(np.arange(len(shard))):
        targets = batch.targets()
        assert targets is not None
        spans = batch.spans
        rows = np.repeat(np.arange(len(batch)), np.diff(batch.starts))
        is_all_trained = (targets == batch.is_text).all(axis=1)
        is_lone_example = (
            ~targets[rows, spans["offset"]]
            & (spans["length"] == batch.column("doc_length"))
            & mark_run_starts(rows, spans["group"])
        )
        is_faulty = ~is_all_trained[rows] & ~is_lone_example
        if is_faulty.any():
            raise _make_fault(
                f"{spans_path}, chunk {batch.numbers[rows[is_faulty.argmax()]]}: It is neither plain "
                "text that is all trained on, nor whole examples that each have their own group"
            )


def _collect_claims(shard: Chunks, record_count: int, spans_path: str) -> _Claims:
    """Return a claim for each span of the shard, with the digest of the tokens that it covers."""
    docs = shard.spans["doc"]
    if docs.min(initial=0) < 0 or docs.max(initial=0) >= max(record_count, 1):
        raise _make_fault(f"{spans_path}: A span names a document that the input did not have")
    digests = shard.hash_spans(shard.targets())
    if FRAME_COLUMN in shard.column_names:  # A frame counts once for each token that it is around.
        frame_hashes = hash_frames(shard.table[FRAME_COLUMN].to_pylist())
        digests += frame_hashes * shard.spans["length"].astype(np.uint64)
    return _make_claims(
        kind=np.where(shard.plan()["repeat"] > 0, _REPEATED, _PLACED),
        doc=docs,
        start=shard.spans["start"],
        length=shard.spans["length"],
        doc_length=shard.column("doc_length"),
        digest=digests.view(np.int64),
    )


def _make_claims(
    *,
    doc: Array,
    kind: Array | int = _PLACED,
    start: Array | int = 0,
    length: Array | int = 0,
    doc_length: Array | int = 0,
    digest: Array | int = 0,
) -> _Claims:
    """Return a claim for each entry of `doc`. A plain number stands for a column of that number."""
    columns = np.broadcast_arrays(kind, doc, start, length, doc_length, digest)
    return _Claims(*(column.astype(np.int64) for column in columns))


def _scatter_claims(
    claims: list[_Claims], partitions: ExternalShuffle, partition_size: int, writer_name: str
) -> list[ScatterFile]:
    """Write each claim to the partition of its document. No two calls may share a `writer_name`."""
    if not claims:
        return []
    merged = _Claims(*(np.concatenate(parts) for parts in zip(*claims, strict=True)))
    table = pa.table({name: numbers_to_arrow(column) for name, column in merged._asdict().items()})
    return partitions.scatter(writer_name, table, merged.doc // partition_size)


def _check_documents(
    folder: StoredFolder,
    partitions: ExternalShuffle,
    scattered_spans: list[ScatterFile],
    summaries: DocumentSummaries,
    workers: Workers,
    *,
    save: bool,
) -> None:
    """Check that each document's tokens are accounted for once, and the totals against the ledger.

    `scattered_spans` holds the claims of the placed spans. Those of dropped tokens are added here.
    With `save`, each document's length and digest are written to `summaries`.
    """
    listing_task = (folder, partitions, summaries.partition_size)
    scattered_drops = workers.run(
        "listing dropped records", _scatter_dropped_claims, [listing_task]
    )
    scattered = [scattered_spans, *scattered_drops]
    tasks = [(folder, summaries, number, save) for number in range(summaries.partition_count)]
    counts = list(
        partitions.map_partitions(workers, "checking documents", _check_partition, scattered, tasks)
    )

    ledger = folder.manifest["ledger"]
    documents = sum(count.documents for count in counts)
    stated_documents = document_count(ledger)
    if documents != stated_documents:
        raise _make_fault(
            f"The chunks and the dropped spans hold {documents:,} documents, but "
            f"the ledger counts {stated_documents:,}"
        )
    repeated_tokens = sum(count.repeated_tokens for count in counts)
    if repeated_tokens != ledger["tokens_repeated"]:
        raise _make_fault(
            f"The chunks repeat {repeated_tokens:,} tokens, but the ledger says "
            f"{ledger['tokens_repeated']:,}"
        )


def _scatter_dropped_claims(
    folder: StoredFolder, partitions: ExternalShuffle, partition_size: int
) -> list[ScatterFile]:
    """Scatter the claims of the ledger's dropped spans, and of the records in left-out.parquet.

    On the way, check that left-out.parquet has the ledger's records and tokens for each reason.
    """
    ledger = folder.manifest["ledger"]
    record_count = manifest.count_records(folder.manifest)
    scattered: list[ScatterFile] = []

    def scatter(claims: list[_Claims]) -> None:
        for part in claims:
            if ((part.doc < 0) | (part.doc >= record_count)).any():
                raise _make_fault(
                    f"The ledger or {manifest.LEFT_OUT} lists a document that the input did not have"
                )
        writer_name = f"dropped-{len(scattered)}"
        scattered.extend(_scatter_claims(claims, partitions, partition_size, writer_name))

    docs, starts, lengths = np.array(ledger["spans_left_out"], np.int64).reshape(-1, 3).T
    pending = [_make_claims(kind=_DROPPED_SPAN, doc=docs, start=starts, length=lengths)]
    records_by_reason = Counter[str]()
    tokens_by_reason = Counter[str]()
    for batch in read_left_out_batches(folder, ["doc", "tokens", "reason"]):
        docs = batch["doc"].to_numpy(zero_copy_only=False)
        lengths = batch["tokens"].to_numpy(zero_copy_only=False)
        reasons = batch["reason"].to_numpy(zero_copy_only=False)
        pending.append(_make_claims(kind=_DROPPED_RECORD, doc=docs, length=lengths))
        records_by_reason.update(reasons)
        for reason in set(reasons):
            tokens_by_reason[reason] += int(lengths[reasons == reason].sum())
        if len(pending) > _BATCHES_PER_SCATTER:
            scatter(pending)
            pending = []
    scatter(pending)

    records_agree = records_by_reason == Counter(ledger.get("records_left_out", {}))
    tokens_agree = all(
        ledger["tokens_left_out"].get(reason, 0) == tokens
        for reason, tokens in tokens_by_reason.items()
    )
    if not (records_agree and tokens_agree):
        raise _make_fault(
            f"The list of dropped records, {manifest.LEFT_OUT}, does not agree with the ledger"
        )
    return scattered


def _check_partition(
    folder: StoredFolder,
    summaries: DocumentSummaries,
    number: int,
    save: bool,
    partition: Partition,
) -> _DocumentCounts:
    """Check the documents of one partition, and with `save` write their summaries to a file."""
    first_doc = number * summaries.partition_size
    count = min(summaries.partition_size, summaries.record_count - first_doc)
    documents = _DocumentRange(_read_claims(partition), first_doc, count)
    documents.check_lengths()
    documents.check_tiling()
    documents.check_repeats(drop_last=bool(folder.manifest["settings"].get("drop_last")))
    documents.check_dropped_records()
    if save:
        summaries.save(number, documents.summary)
    return documents.count_totals()


def _read_claims(partition: Partition) -> _Claims:
    table = partition.table()
    if table is None:
        return _make_claims(doc=np.zeros(0, np.int64))
    return _Claims(*(arrow_to_numpy(column) for column in table.columns))


class _DocumentRange:
    """All claims about `count` consecutive documents, with the checks that those must pass."""

    def __init__(self, claims: _Claims, first_doc: int, count: int) -> None:
        self._claims = claims
        self._first_doc = first_doc
        self._row_of_claim = claims.doc - first_doc
        #: A row of SUMMARY_DTYPE for each document.
        self.summary = np.zeros(count, SUMMARY_DTYPE)

        self._covered_tokens = self._sum_by_document(claims.length, _PLACED, _DROPPED_SPAN)
        self._repeated_tokens = self._sum_by_document(claims.length, _REPEATED)
        # Only spans in chunks state their document's length. A document whose spans were all
        # dropped is taken to be as long as those.
        self.summary["length"] = self._covered_tokens
        is_in_chunk = (claims.kind == _PLACED) | (claims.kind == _REPEATED)
        self.summary["length"][self._row_of_claim[is_in_chunk]] = claims.doc_length[is_in_chunk]
        self.summary["digest"] = self._sum_by_document(claims.digest.view(np.uint64), _PLACED)
        self.summary["listed"] = self._sum_by_document(claims.length + 1, _DROPPED_RECORD)

    def check_lengths(self) -> None:
        """Check that each document's placed and dropped spans add up to its length."""
        is_wrong = self._covered_tokens != self.summary["length"]
        if not is_wrong.any():
            return
        row = is_wrong.argmax()
        length = self.summary["length"][row]
        covered = self._covered_tokens[row]
        fault = "a span is repeated" if covered > length else "a span is missing"
        raise _make_fault(
            f"The spans of document {self._first_doc + row} hold {covered:,} tokens, but it has "
            f"{length:,}, so {fault}"
        )

    def check_tiling(self) -> None:
        """Check that each placed or dropped span begins where its document's previous span ends."""
        claims = self._claims
        rows = np.flatnonzero(np.isin(claims.kind, (_PLACED, _DROPPED_SPAN)))
        rows = rows[np.lexsort((claims.start[rows], claims.doc[rows]))]
        docs = claims.doc[rows]
        # With each document in the role of a chunk, this sums the lengths of its earlier spans.
        expected_starts = sum_earlier_in_chunk(
            make_spans(doc=docs, chunk=docs), claims.length[rows]
        )
        is_misplaced = claims.start[rows] != expected_starts
        if is_misplaced.any():
            doc = docs[is_misplaced.argmax()]
            raise _make_fault(
                f"In document {doc}, the spans overlap, so some tokens are repeated and others are lost"
            )

    def check_repeats(self, *, drop_last: bool) -> None:
        """Check that a document's repeats are a whole number of copies of its own tokens.

        `drop_last` may have cut a part out of any copy. With it, documents that show such a loss
        are not checked.
        """
        copies, leftover = np.divmod(self._repeated_tokens, self.summary["length"].clip(min=1))
        digests = self._sum_by_document(self._claims.digest.view(np.uint64), _REPEATED)
        expected_digests = self.summary["digest"] * copies.astype(np.uint64)
        is_wrong = (leftover > 0) | (digests != expected_digests)
        if drop_last:
            dropped_tokens = self._sum_by_document(self._claims.length, _DROPPED_SPAN)
            is_wrong &= (leftover == 0) & (dropped_tokens == 0)
        if is_wrong.any():
            doc = self._first_doc + is_wrong.argmax()
            raise _make_fault(
                f"The repeats of document {doc} have other tokens than its first copy"
            )

    def check_dropped_records(self) -> None:
        """Check that no record in left-out.parquet has spans, or is listed there twice."""
        is_listed = self.summary["listed"] > 0
        if self.summary["length"][is_listed].any():
            raise _make_fault(
                f"{manifest.LEFT_OUT} lists a document as dropped, but it is in the chunks"
            )
        listing_count = np.count_nonzero(self._claims.kind == _DROPPED_RECORD)
        if np.count_nonzero(self.summary["listed"]) != listing_count:
            raise _make_fault(
                f"The list of dropped records, {manifest.LEFT_OUT}, does not agree with the ledger"
            )

    def count_totals(self) -> _DocumentCounts:
        return _DocumentCounts(
            documents=int(np.count_nonzero(self.summary["length"])),
            repeated_tokens=int(self._repeated_tokens.sum()),
        )

    def _sum_by_document(self, values: Array, *kinds: int) -> Array:
        """Add up `values`, which has an entry a claim, over each document's claims of these kinds."""
        sums = np.zeros(len(self.summary), values.dtype)
        is_chosen = np.isin(self._claims.kind, kinds)
        np.add.at(sums, self._row_of_claim[is_chosen], values[is_chosen])
        return sums


def _check_token_totals(folder: StoredFolder, placed_tokens: int, added_tokens: int) -> None:
    """Check that the ledger states the number of tokens that the spans hold, and that it balances."""
    ledger = folder.manifest["ledger"]
    if placed_tokens != ledger["tokens_placed"]:
        raise _make_fault(
            f"The chunks hold {placed_tokens:,} tokens, but the ledger says "
            f"{ledger['tokens_placed']:,}"
        )
    # A blend states what its folders had added, also to the chunks that it has not drawn.
    if not folder.is_blend and added_tokens != ledger.get("tokens_added", 0):
        raise _make_fault(
            f"--repo-format and --fim added {added_tokens:,} tokens to the chunks, but the ledger says "
            f"{ledger.get('tokens_added', 0):,}"
        )
    if not is_balanced(ledger):
        raise _make_fault(
            "The ledger does not balance: the tokens that came in differ from those that it counts "
            "as placed or dropped"
        )
