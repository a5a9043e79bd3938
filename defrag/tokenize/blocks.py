"""The one way from records to blocks of tokens, with its checks and its fallback."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import CONTENT_HASH, ID, KEPT, VECTOR, Buffer, Field
from defrag.documents.store import Block, BlockSummary, Store, index_of
from defrag.documents.table import Fate, ledger_of_records, sum_ledgers
from defrag.options import Need, Settings
from defrag.read.record_layout import RecordLayout, layouts_of, marked_records
from defrag.read.records import (
    IN_PART,
    MAX_RECORD_BYTES,
    NO_ROOM,
    TARGETS,
    TOKENS,
    TOO_LARGE,
    BadRecord,
    LazyRows,
    Rows,
    by_columns,
    refuse_absent,
    without_room,
)
from defrag.read.where import Where
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    lists_to_arrow,
    numbers_to_arrow,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, bytes_of, log
from defrag.tokenize import examples
from defrag.tokenize.backends import DIGEST, Texts
from defrag.tokenize.content_hash import hash_token_ids, hashes_from_arrow
from defrag.tokenize.documents import Documents, Spelling, checked_text, id_lists
from defrag.tokenize.template import TextTemplate
from defrag.tokenize.tokenizer import BackendMismatch, Tokenizer
from retrievers.values import MAX_ID

T = TypeVar("T")

HELD_IN_PART = "held only in part"
# What a worker holds beside a long text, and for each of its bytes: the line, a string, UTF-8, and twice
# the ids. Under `bytes` those are more.
_BASE_BYTES, _TEXT_COST, _TEXT_COST_OF_BYTES = 260 << 20, 5, 6.5
_SHORTEST_CHUNK = 32  # tokens; shorter rows may be of one length by chance


@dataclass
class Tokenizing:
    tokenizer: Tokenizer
    settings: Settings
    #: The record fields that are stored beside the tokens.
    fields: Sequence[Field] = ()
    #: Whether the strategy cuts documents, which a fine-tuning example forbids.
    cuts: bool = False
    #: Those of the fields that all records may lack.
    optional: Sequence[Field] = ()
    #: What a folder holds is checked, even if it would be refused today.
    audits: bool = False

    def __post_init__(self) -> None:
        self.chunk_size, self.options = self.settings.chunk_size, self.settings.options
        self.fields = list(dict.fromkeys(self.fields))
        names = [field.name for field in self.fields if field not in self.optional]
        self.where = Where(where) if (where := self.options["where"]) else None
        self.required = list(filter(None, [*names, self.options["id_field"]]))
        spare = max(bytes_of("--memory", self.options["memory"]) - _BASE_BYTES, _BASE_BYTES // 2)
        cost = _TEXT_COST if self.tokenizer.definition else _TEXT_COST_OF_BYTES
        #: The bytes of the longest record that --memory allows.
        self.room = MAX_RECORD_BYTES if self.audits else min(int(spare / cost), MAX_RECORD_BYTES)

    def block(self, read: LazyRows, stored: Block | None = None) -> Block:
        """The block of these records. One `stored` by an earlier run gives all that still holds."""
        block, size, options = stored, self.chunk_size, self.options
        rows = cache(partial(by_columns, read, self.room))
        stored_fields = sorted(field.column for field in self.fields)
        allowing = [options["on_error"], options["too_long"], *stored_fields]
        if block and CONTENT_HASH not in block.table.column_names:
            block = None
        if block and block.summary["fitted_to"] not in (None, size):
            block = None
        if block and block.summary["allowed_by"] not in ([], allowing):
            block = None
        columns, faults = {}, dict[int, str]()
        for field in self.fields:
            if not block or field.column not in block.summary["fields"]:
                columns[field], own = field.stored(rows().field_values(field.name))
                faults |= own
        if block and faults:
            return self.block(rows)
        if not block:
            block = new_block(rows(), *self.documents(rows(), faults), size, allowing)
        if block.summary["fitted_to"] and block.summary["tokens"] and self.cuts:
            advice = "use related without --exact, best-fit or pad"
            raise DefragError(f"fine-tuning examples are never split: {advice}")
        if block.summary["tokens"] and not block.summary["fitted_to"]:
            self.settings.refuse(Need.EXAMPLES, "on plain documents")
        for field in (field for field in columns if field.use == VECTOR):
            lacking = np.flatnonzero(
                np.array(columns[field].is_null()) & (np.diff(block.offsets) > 0)
            )
            if len(lacking):
                place = rows().file_of(lacking[0]), int(rows().lines[lacking[0]])
                notice = f"no embedding in {field.name!r}, so related to nothing"
                block.summary["notices"][notice] = len(lacking), *place
        return block.with_fields(columns) if columns else block

    def documents(
        self, rows: Rows, faults: Mapping[int, str]
    ) -> tuple[Documents, list[str | None]]:
        """With their ids. `faults` says what is wrong with some rows' fields.

        Records that the options allow to be set aside stay in `bad`, without tokens.
        """
        too_long, on_error = self.options["too_long"], self.options["on_error"]
        ids = rows.document_ids(self.options["id_field"])
        documents, filtered, filtered_by = self._passing(rows)
        faults = {
            row: cause for row, cause in faults.items() if filtered is None or not filtered[row]
        }
        faults = faults if self.audits else documents.unfit | faults
        documents.bad = {row: BadRecord(cause) for row, cause in faults.items()} | documents.bad
        for row, name in enumerate(ids):
            if name and len(name) > MAX_ID:
                cause = f"its id is longer than the limit of {MAX_ID:,} characters"
                documents.bad[row], ids[row] = BadRecord(cause), None
        if documents.targets is not None:
            documents = examples.fitted(documents, self.chunk_size, too_long == "truncate")
        choices = {examples.TOO_LONG: too_long, HELD_IN_PART: "skip" if self.audits else on_error}
        choices[NO_ROOM] = "stop"  # which documents a folder has must not depend on --memory
        for row, problem in sorted(documents.bad.items()):
            if choices.get(problem.reason, on_error) != "skip":
                raise DefragError(f"{rows.place(row)}: {problem.cause}{rows.hint}")
        return replace(documents.without_bad(), filtered=filtered, filtered_by=filtered_by), ids

    def _passing(self, rows: Rows) -> tuple[Documents, Array | None, list[str]]:
        """Records that fail --where are not tokenized. With their fates, and its fields that some have."""
        build = (
            partial(_from_packed, tokenizer=self.tokenizer)
            if rows.is_packed
            else self._from_records
        )
        if self.where is None or not len(rows.lines):
            return build(rows), None, []
        is_true, is_unknown, given = self.where.judged(rows)
        if rows.is_packed:  # it has an empty record for each document that it does not hold
            is_true |= id_lists(rows, TOKENS).lengths == 0
        elif isinstance(rows.records, list):  # a filter must not hide what cannot be read
            is_true |= [isinstance(record, BadRecord) for record in rows.records]
        fates = np.where(is_unknown, Fate.NO_VALUE_TO_FILTER_BY, Fate.FILTERED_OUT) * ~is_true
        kept, nothing = (
            np.flatnonzero(is_true).tolist(),
            Documents(np.zeros(0), np.zeros(1, np.int64)),
        )
        parts = [(kept, build(rows.take(kept)) if kept else nothing), ([], nothing)]
        return (
            Documents.merged(parts, len(fates), self.tokenizer.dtype),
            fates.astype(np.uint8),
            given,
        )

    def _from_records(self, rows: Rows) -> Documents:
        if self.options["text_template"]:
            layouts = {RecordLayout("text", ()): list(range(len(rows.lines)))}
        else:
            layouts = layouts_of(rows, self.options["text_field"])
        parts, first_rows = [], {}
        for layout, own in layouts.items():
            some = rows if len(layouts) == 1 else rows.take(own)
            parts.append((own, part := self._of_layout(some, layout)))
            if len(part.tokens):
                kind = "plain" if part.targets is None else "example"
                first_rows[kind] = own[np.argmax(part.lengths > 0)]
        if len(first_rows) > 1:
            example, plain = rows.place(first_rows["example"]), rows.place(first_rows["plain"])
            problem = f"{example} is a fine-tuning example, and {plain} is not"
            raise DefragError(f"{problem}: pack them apart")
        return Documents.merged(parts, len(rows.lines), self.tokenizer.dtype)

    def _of_layout(self, rows: Rows, layout: RecordLayout) -> Documents:
        tokenizer, allowed = self.tokenizer, self.options["allow_control_tokens"]
        kind, fields, spelling = layout.kind, layout.fields, Spelling(tokenizer, allowed)
        if template := self.options["text_template"]:
            documents = TextTemplate(template, spelling).documents(rows)
        elif kind == "text":
            documents = _from_texts(rows, fields[0], spelling, self.room)
        elif kind == "tokens":
            documents = id_lists(rows, fields[0]).without_padding(rows).with_ids_checked(tokenizer)
        elif kind == "labelled":
            documents = examples.from_labels(rows, fields, tokenizer)
        elif kind == "completion":
            documents = examples.from_completions(rows, fields, spelling)
        elif kind == "conversation":
            documents = examples.from_conversations(rows, fields, tokenizer, bool(allowed))
        else:
            documents = Documents(np.zeros(0), np.zeros(len(rows.lines) + 1, np.int64))
            if kind == "refused":
                documents.bad = dict.fromkeys(range(len(rows.lines)), BadRecord(layout.remark))
        documents = documents.without_bad()
        if kind in ("tokens", "labelled") and not (
            self.audits or self.options["rows"] or rows.verbatim
        ):
            _refuse_cut_rows(rows, documents, tokenizer.eos_id)
        documents.tokens = documents.tokens.astype(tokenizer.dtype, copy=False)
        if kind in ("tokens", "labelled"):
            _add_hashes_of_ids(documents, tokenizer)
        # Conversations end as their template does, and labelled ids and ready chunks as they came.
        if kind in ("text", "tokens", "completion") and not rows.verbatim:
            # An EOS that is an ordinary token, such as a line break, may be a text's own last one.
            is_special = tokenizer.eos_id in tokenizer.vocabulary.special.values()
            may_have = kind == "tokens" or (is_special and allowed is not False)
            documents = documents.with_marker(tokenizer.eos_id, True, may_have)
            if tokenizer.bos_id is not None:
                documents = documents.with_marker(tokenizer.bos_id, False, True)
        if layout.remark and kind != "refused":
            documents.unfit |= dict.fromkeys(range(len(rows.lines)), layout.remark)
        documents.unfit |= marked_records(rows, documents.targets is not None, fields)
        return documents

    def with_fallback(self, tokenize_all: Callable[[], T]) -> T:
        """tokenize_all(); after one mistake of the fast back end, all again without it."""
        try:
            return tokenize_all()
        except BackendMismatch:
            problem = "the fast tokenizer disagreed with 'tokenizers'"
            log.warning("%s; tokenizing everything again", problem)
            self.tokenizer.trusts_fast = False
            return tokenize_all()

    def check(self, blocks: Sequence[BlockSummary], whole_input: str | None) -> None:
        """Refuse what no one block can show. `whole_input` names the input, if these are all of it."""
        kinds = {bool(b["fitted_to"]): b["first_file"] for b in blocks if b["tokens"]}
        if len(kinds) > 1:
            found = f"{kinds[True]} has fine-tuning examples and {kinds[False]} plain documents"
            raise DefragError(f"{found}: pack them apart")
        if whole_input is None:
            return
        has_records = any(block["ledger"]["records"] for block in blocks)
        for name in self.where.fields if self.where and has_records else ():
            if not any(name in block.get("filtered_by", ()) for block in blocks):
                names = dict.fromkeys(
                    own for block in blocks for own in block.get("field_names", ())
                )
                problem = f"--where: no record has a value in the field {name!r}"
                raise DefragError(f"{problem}; there are {', '.join(list(names)[:30]) or 'none'}")
        if not kinds:
            ledger = sum_ledgers(block["ledger"] for block in blocks)
            problem = "every document is empty" if ledger["records"] else "no documents"
            problem = "no document passes --where" if self.where and ledger["records"] else problem
            if reasons := ledger["records_set_aside"]:
                problem = f"no document is left; set aside: {reasons}"
            raise DefragError(f"{whole_input}: {problem}")
        has_ids = any(block["has_ids"] and not block["is_repacked"] for block in blocks)
        is_added = not all(block["is_repacked"] for block in blocks)
        if (id_field := self.options["id_field"]) and is_added and not has_ids:
            refuse_absent([id_field])
        absent = [f for f in self.fields if not any(b["fields"][f.column] for b in blocks)]
        is_repacked = any(block["is_repacked"] for block in blocks)
        refuse_absent((field.name for field in absent if field not in self.optional), is_repacked)

    def notices(self, blocks: list[BlockSummary], lines_before: Callable[[int], int]) -> list[str]:
        """Each is logged once for the tokenizer's lifetime, with its count and its first place."""
        found = []
        for number, block in enumerate(blocks):
            for notice, (_, file, line) in block["notices"].items():
                if notice not in self.tokenizer.said:
                    self.tokenizer.said.add(notice)
                    count = sum(b["notices"][notice][0] for b in blocks if notice in b["notices"])
                    place = f"{file}, line {lines_before(number) + line}"
                    found.append(f"{notice}: {count:,} records, first at {place}")
                    log.warning("%s", found[-1])
        return found

    def in_memory(self, parts: Sequence[Rows], whole_input: str | None) -> tuple[Store, Buffer]:
        """With the documents that have tokens."""
        reads = [partial(replace, rows) for rows in parts]
        blocks = self.with_fallback(lambda: list(map(self.block, reads)))
        self.check(summaries := [block.summary for block in blocks], whole_input)
        self.notices(summaries, lambda number: parts[number].lines_before())
        aside = [b.table["set aside"] for b in blocks if b.summary["ledger"]["records_set_aside"]]
        if entries := [entry for column in aside for entry in column.to_pylist() if entry]:
            cause = json.loads(entries[0])["cause"]
            log.warning("%d records were skipped; the first: %s", len(entries), cause)
        store = Store(index_of(summaries), blocks.__getitem__, self.tokenizer.vocabulary.pieces)
        needed = [field for field in self.fields if field.use != KEPT]
        return store, store.buffer(store.filled(range(len(blocks))), [*needed, ID])


def _refuse_cut_rows(rows: Rows, documents: Documents, eos_id: int) -> None:
    """Rows of one length, with an EOS inside some and at the end of few, are no documents."""
    lengths, is_all_trained = (
        documents.lengths,
        documents.targets is None or documents.targets.sum() > 0.95 * len(documents.targets),
    )
    if (
        len(lengths) < 3
        or lengths[0] < _SHORTEST_CHUNK
        or np.ptp(lengths[:-1])
        or not is_all_trained
    ):
        return
    is_eos = documents.tokens[: documents.offsets[-2]].reshape(-1, lengths[0]) == eos_id
    if is_eos[:, 1:-1].any() and is_eos[:, -1].mean() < 0.5:
        raise DefragError(
            f"{rows.place(0)}: these rows were already concatenated and cut, with an EOS inside them. Pass "
            "--rows in-order to recover their documents, --rows shuffled to split each row, or --rows whole"
        )


def _add_hashes_of_ids(documents: Documents, tokenizer: Tokenizer) -> None:
    if documents.hashes is None:
        documents.hashes = np.zeros(len(documents.lengths), DIGEST)
    rows = np.flatnonzero((documents.lengths > 0) & (documents.hashes == np.zeros(1, DIGEST)))
    if len(rows):
        documents.hashes[rows] = hash_token_ids(
            documents.tokens, documents.offsets, rows, tokenizer
        )


def _hashes_to_arrow(documents: Documents) -> pa.Array:
    count = len(documents.lengths)
    hashes = np.zeros(count, DIGEST) if documents.hashes is None else documents.hashes.copy()
    hashes[list(documents.bad)] = bytes(16)
    valid = np.packbits(hashes != np.zeros(1, DIGEST), bitorder="little")
    buffers = [pa.py_buffer(valid), pa.py_buffer(hashes.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(16), count, buffers)


def _from_packed(rows: Rows, tokenizer: Tokenizer) -> Documents:
    documents = id_lists(rows, TOKENS)
    if CONTENT_HASH in rows.records.column_names:
        documents.hashes = hashes_from_arrow(rows.records[CONTENT_HASH])
    _add_hashes_of_ids(documents, tokenizer)
    if TARGETS in rows.records.column_names:
        documents.targets = id_lists(rows, TARGETS).tokens != 0
    lengths, cause = documents.lengths, "only a part of it is there; --on-error skip sets it aside"
    for row in np.flatnonzero(arrow_to_numpy(rows.records[IN_PART])).tolist():
        documents.bad[row] = BadRecord(cause, reason=HELD_IN_PART, tokens=int(lengths[row]))
    return documents


def _from_texts(rows: Rows, name: str, spelling: Spelling, room: int) -> Documents:
    column = Texts.of_column(rows.arrow_column(name))
    if column and np.diff(column.offsets).max() <= room and not spelling.some_mean_tokens(column):
        return Documents(*spelling.tokenizer.encode(column), hashes=column.digests())
    values = [checked_text(value, name) for value in rows.column(name)]
    values = [
        without_room(len(v), room) if isinstance(v, str) and len(v) > room else v for v in values
    ]
    texts = [value if isinstance(value, str) else "" for value in values]

    def encode(some: list[int], meant: bool) -> Documents:
        own = Texts.of([texts[row] for row in some])
        hashes = own.digests()
        if meant:
            del own
            own = Texts.of([spelling.trimmed(texts[row]) for row in some])
        return Documents(*spelling.tokenizer.encode(own, as_text=not meant), hashes=hashes)

    meant = list(map(spelling.means_tokens, texts))
    documents = Documents.by_flag(meant, encode, spelling.tokenizer.dtype)
    documents.control_tokens = 0 if spelling.allowed else sum(meant)
    documents.bad = {row: value for row, value in enumerate(values) if isinstance(value, BadRecord)}
    return documents


def new_block(
    rows: Rows, documents: Documents, ids: list[str | None], size: int, options: list[str]
) -> Block:
    """`options` are those by which records may have been set aside or truncated."""
    columns = {
        "tokens": lists_to_arrow(documents.tokens, documents.offsets),
        "id": strings_to_arrow(ids),
        "line": numbers_to_arrow(np.asarray(rows.lines, np.int64)),
        CONTENT_HASH: _hashes_to_arrow(documents),
    }
    if (targets := documents.targets) is not None:
        columns["targets"] = lists_to_arrow(targets.view(np.uint8), documents.offsets)
    if rows.origins is not None:
        columns["origin"] = numbers_to_arrow(np.asarray(rows.origins, np.int64))
    if bad := documents.bad:
        entries = {row: _set_aside(rows, row, ids[row], bad[row]) for row in sorted(bad)}
        columns["set aside"] = strings_to_arrow(list(map(entries.get, range(len(ids)))))
    lost = np.zeros(0) if documents.truncated is None else documents.truncated
    set_aside = [(problem.reason, problem.tokens) for problem in bad.values()]
    summary = BlockSummary(
        ledger=ledger_of_records(documents.lengths, set_aside, lost, documents.control_tokens),
        tokens=int(documents.lengths.sum()),
        fitted_to=None if targets is None else size,
        fields={},
        is_repacked=rows.is_packed,
        has_ids=any(ids),
        notices={
            notice: (len(own), rows.file_of(min(own)), int(rows.lines[min(own)]))
            for notice, found in (rows.notices | documents.notices).items()
            if (own := [row for row in found if row not in documents.bad])
        },
        allowed_by=options if bad or lost.any() else [],
        first_file=rows.files if isinstance(rows.files, str) else "".join(rows.files[:1]),
        input_bytes=rows.input_bytes,
        line_count=rows.line_count,
    )
    if documents.filtered is not None:
        columns["filtered"] = numbers_to_arrow(documents.filtered)
        summary |= {
            "filtered_by": documents.filtered_by,
            "field_names": rows.field_names()[:30],
        }
    return Block(pa.table(columns), summary)


def _set_aside(rows: Rows, row: int, name: str | None, problem: BadRecord) -> str:
    """The part of its entry in the set-aside file that is known here."""
    record = None if problem.cause.startswith(TOO_LARGE) or rows.is_packed else rows.record_at(row)
    entry = {"file": rows.file_of(row), "id": name, "reason": problem.reason}
    shown = record.raw if isinstance(record, BadRecord) else record
    return json.dumps(entry | {"cause": problem.cause, "record": shown}, default=str)
