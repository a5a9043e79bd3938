"""Turn a block of records into documents, whatever kind of data they hold."""

from collections.abc import Mapping

import numpy as np

from retrievers._shared.values import MAX_ID

from .._options.options import TokenizeOptions
from .._read.columns import column, document_ids
from .._read.record_layout import RecordLayout, layouts_of
from .._read.rows import IN_PART, TARGETS, TOKENS, BadRecord, Rows
from .._support import arrow
from .._support.errors import DefragError
from . import examples
from .documents import Documents, checked_text
from .template import TextTemplate
from .token_ids import id_lists, with_ids_checked, without_padding
from .tokenizer import Tokenizer

WITHOUT_BOS = "the tokenizer itself would start each text with a BOS token, but --bos is off"
HELD_IN_PART = "held only in part"


def tokenize_rows(
    rows: Rows, tokenizer: Tokenizer, options: TokenizeOptions, size: int, faults: Mapping[int, str]
) -> tuple[Documents, list[str | None]]:
    """With their ids, for chunks of `size`. `faults` says what is wrong with some rows' fields.

    Records that the options allow to be set aside stay in `bad`, without tokens.
    """
    ids = document_ids(rows, options["id_field"])
    documents = _documents_of(rows, tokenizer, options)
    documents.bad = {row: BadRecord(cause) for row, cause in faults.items()} | documents.bad
    for row, name in enumerate(ids):
        if name and len(name) > MAX_ID:
            cause = f"its id is longer than the limit of {MAX_ID:,} characters"
            documents.bad[row], ids[row] = BadRecord(cause), None
    if documents.targets is not None:
        documents = examples.fitted(documents, size, options["too_long"] == "truncate")
    choices = {examples.TOO_LONG: options["too_long"], HELD_IN_PART: "skip"}
    for row, problem in sorted(documents.bad.items()):
        if choices.get(problem.reason, options["on_error"]) != "skip":
            raise DefragError(f"{rows.place(row)}: {problem.cause}{rows.hint}")
    return documents.without_bad(), ids


def _from_packed(rows: Rows) -> Documents:
    documents = id_lists(rows, TOKENS)
    if TARGETS in rows.records.column_names:
        documents.targets = id_lists(rows, TARGETS).tokens != 0
    lengths, cause = documents.lengths, f"{rows.files} holds only a part of it"
    for row in np.flatnonzero(arrow.to_numbers(rows.records[IN_PART])).tolist():
        documents.bad[row] = BadRecord(cause, reason=HELD_IN_PART, tokens=int(lengths[row]))
    return documents


def _documents_of(rows: Rows, tokenizer: Tokenizer, options: TokenizeOptions) -> Documents:
    if rows.is_packed:
        return _from_packed(rows)
    if options["text_template"]:
        layouts = {RecordLayout("text", ()): list(range(len(rows.lines)))}
    else:
        layouts = layouts_of(rows, options["text_field"])
    parts, first_rows = [], {}
    for layout, own in layouts.items():
        some = rows if len(layouts) == 1 else rows.take(own)
        part = _of_layout(some, layout, tokenizer, options)
        parts.append((own, part))
        if len(part.tokens):
            kind = "plain" if part.targets is None else "example"
            first_rows[kind] = own[np.argmax(part.lengths > 0)]
    if len(first_rows) > 1:
        example, plain = rows.place(first_rows["example"]), rows.place(first_rows["plain"])
        problem = f"{example} is a fine-tuning example, and {plain} is not"
        raise DefragError(f"{problem}: pack them apart")
    return Documents.merged(parts, len(rows.lines), tokenizer.dtype)


def _of_layout(
    rows: Rows, layout: RecordLayout, tokenizer: Tokenizer, options: TokenizeOptions
) -> Documents:
    kind, fields, allowed = layout.kind, layout.fields, options["allow_control_tokens"]
    if template := options["text_template"]:
        documents = TextTemplate(template, tokenizer).documents(rows)
    elif kind == "text":
        documents = _from_texts(rows, fields[0], tokenizer)
    elif kind == "tokens":
        documents = with_ids_checked(without_padding(id_lists(rows, fields[0]), rows), tokenizer)
    elif kind == "labelled":
        documents = examples.from_labels(rows, fields, tokenizer)
    elif kind == "completion":
        documents = examples.from_completions(rows, fields, tokenizer, allowed)
    elif kind == "conversation":
        documents = examples.from_conversations(rows, fields, tokenizer, allowed)
    else:
        documents = Documents(np.zeros(0), np.zeros(len(rows.lines) + 1, np.int64))
        if kind == "refused":
            documents.bad = dict.fromkeys(range(len(rows.lines)), BadRecord(layout.remark))
    documents = documents.without_bad()
    documents.tokens = documents.tokens.astype(tokenizer.dtype, copy=False)
    # Conversations end as their template does, and labelled ids and ready chunks as they came.
    if kind in ("text", "tokens", "completion") and not rows.verbatim:
        may_have = kind == "tokens" or (kind == "completion" and allowed)
        documents = documents.with_marker(tokenizer.eos_id, True, may_have)
        if tokenizer.bos_id is not None:
            documents = documents.with_marker(tokenizer.bos_id, False, may_have)
        elif kind != "tokens" and (bos := tokenizer.vocabulary.opening) is not None:
            filled = np.flatnonzero(documents.lengths)
            firsts = documents.tokens[documents.offsets[filled]]
            documents.notices[WITHOUT_BOS] = filled[firsts != bos].tolist()
    if layout.remark and kind != "refused":
        documents.notices[layout.remark] = list(range(len(rows.lines)))
    return documents


def _from_texts(rows: Rows, name: str, tokenizer: Tokenizer) -> Documents:
    texts = [checked_text(value, name) for value in column(rows, name)]
    bad = {row: text for row, text in enumerate(texts) if isinstance(text, BadRecord)}
    encoded = tokenizer.encode([text if isinstance(text, str) else "" for text in texts])
    return Documents(*encoded, bad)
