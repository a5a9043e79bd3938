"""This module gives content hashes to the records that --where or --split rejects, and to bad ones.

Such a record has no tokens, but the folder lists its hash, so that `remove` can keep its text out of
later runs. The hash is the one that tokenizing would have given it. A rejected record
never stops a run: if it cannot be read, it has no hash.
"""

from dataclasses import dataclass

import numpy as np

from defrag.read.record_layout import RecordLayout, group_rows_by_layout
from defrag.read.records import RecordBlock
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.tokenize import documents, examples
from defrag.tokenize.backends import DIGEST, Texts
from defrag.tokenize.content_hash import add_hashes_of_token_ids, hash_text
from defrag.tokenize.documents import TokenizedRecords
from defrag.tokenize.template import TextTemplate
from defrag.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class RecordHasher:
    """Computes the content hashes of records without encoding their texts."""

    tokenizer: Tokenizer
    text_field: str | None
    template: TextTemplate | None

    def hash_rows(self, rows: RecordBlock, wanted: Array) -> Array:
        """Return the hash of each of the `wanted` rows, or NO_DIGEST where it cannot be read."""
        try:
            return self._hash_readable_rows(rows, wanted)
        except DefragError:
            # One damaged value makes a table's whole column unreadable, so halving isolates it.
            if len(wanted) == 1:
                return np.zeros(1, DIGEST)
        halves = [rows.take(half.tolist()) for half in np.array_split(wanted, 2)]
        return np.concatenate([self.hash_rows(half, np.arange(len(half.lines))) for half in halves])

    def _hash_readable_rows(self, rows: RecordBlock, wanted: Array) -> Array:
        if rows.is_packed:
            return self._hash_token_ids(documents.read_packed_documents(rows.take(wanted.tolist())))
        if self.template is not None:
            return self.template.compute_hashes(rows.take(wanted.tolist()))

        hashes = np.zeros(len(rows.lines), DIGEST)
        for layout, layout_rows in group_rows_by_layout(rows, self.text_field).items():
            chosen = np.intersect1d(wanted, layout_rows).tolist()
            if not chosen:
                continue
            # Hashing a whole Arrow column is cheaper than taking some of its records.
            texts = None
            if layout.kind == "text":
                texts = Texts.from_arrow(rows.arrow_column(layout.fields[0]))
            if texts is None:
                hashes[chosen] = self._hash_layout(rows.take(chosen), layout)
            else:
                hashes[chosen] = texts.compute_hashes()[chosen]
        return np.asarray(hashes[wanted])

    def _hash_layout(self, rows: RecordBlock, layout: RecordLayout) -> Array:
        """Return the hashes of records that all have this layout."""
        if layout.kind == "text":
            return _hash_texts(rows, layout.fields[0])
        if layout.kind in ("tokens", "labelled"):
            records = documents.read_token_ids(rows, layout.fields[0], self.tokenizer)
            return self._hash_token_ids(records)
        if layout.kind == "completion":
            return examples.hash_completions(rows, layout.fields)
        if layout.kind == "conversation":
            return examples.hash_conversations(rows, layout.fields)
        return np.zeros(len(rows.lines), DIGEST)

    def _hash_token_ids(self, records: TokenizedRecords) -> Array:
        records = records.drop_bad_tokens()
        add_hashes_of_token_ids(records, self.tokenizer)
        assert records.hashes is not None
        return records.hashes


def _hash_texts(rows: RecordBlock, field_name: str) -> Array:
    hashes = np.zeros(len(rows.lines), DIGEST)
    for row, value in enumerate(rows.column(field_name)):
        text = documents.to_text(value, field_name)
        if isinstance(text, str) and text:
            hashes[row] = hash_text(text)
    return hashes
