"""This module turns the records of one block into documents, which are runs of token ids.

`TokenizedRecords` is the result for every layout of record: all tokens in one flat array, with what
is wrong with single records beside them. The functions here build it from plain texts, from lists
of token ids and from packed folders; template.py and examples.py do so for the other layouts.
blocks.py then checks the result and stores it.

A text may spell a special token, such as "</s>". `ControlTokenPolicy` decides whether the spelling
is meant as that token (a control token), or is only mentioned and stays ordinary text.
"""

import array
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import CONTENT_HASH
from defrag.documents.fetch import TARGETS, TOKENS
from defrag.read.record_layout import RecordLayout
from defrag.read.records import (
    MAX_RECORD_BYTES,
    PARTIAL_COLUMN,
    TOO_LARGE,
    BadRecord,
    RecordBlock,
    reject_for_memory,
)
from defrag.support.arrays import Array, arrow_to_numpy, concatenate_ranges, lengths_to_offsets
from defrag.support.errors import DefragError
from defrag.tokenize.backends import DIGEST, NO_DIGEST, Texts
from defrag.tokenize.tokenizer import Tokenizer

#: The ledger's reason for a document of which a packed folder holds only some fragments.
HELD_IN_PART = "held only in part"

_ATTENTION_MASK = "attention_mask"
# Documents that average more tokens than this get their BOS and EOS by concatenation. That takes a
# step of Python for each document, but np.insert would allocate a mask over all the tokens.
_LONG_DOCUMENT_TOKENS = 1 << 12
# Rows of fewer tokens may all have one length by chance, so they are not taken for cut chunks.
_MIN_CHUNK_TOKENS = 32

# Only this many characters at a text's ends are searched for special tokens at first, so that
# ordinary texts cost next to nothing.
_END_CHARACTERS = 64
_END_BYTES = 4 * _END_CHARACTERS
# Searching more bytes at once would need larger temporary arrays.
_SEARCH_BATCH_BYTES = 4 << 20
_BEFORE_A_WORD = " '\"`("
_AFTER_A_WORD = " '\"`).,:;?!"
# These special tokens stand for a word of the text, as "<unk>" does all over WikiText.
_WORD_PLACEHOLDER = re.compile("unk|mask", re.IGNORECASE)


@dataclass
class TokenizedRecords:
    """The tokens of a block's records. The record in row i has `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: Array
    offsets: Array
    #: The records that cannot be used, by row.
    bad: dict[int, BadRecord] = field(default_factory=dict)
    #: Why some records would teach the wrong thing, by row. An audit still needs their tokens.
    misleading: dict[int, str] = field(default_factory=dict)
    #: Each row's content hash, or NO_DIGEST. It is None if no row has one.
    hashes: Array | None = None
    #: For fine-tuning examples, whether each token is trained on. It is None for plain documents.
    targets: Array | None = None
    #: For each row, how many tokens truncation removed.
    truncated_tokens: Array | None = None
    #: How many records spell a special token that was encoded as that token.
    control_token_records: int = 0
    #: What the user should be told, each with the rows that it concerns.
    notices: dict[str, list[int]] = field(default_factory=dict)
    #: Under --where, each row's status, which is 0 if the record passed.
    filter_statuses: Array | None = None
    #: Under --where, those of its fields in which some record has a value.
    filter_fields: list[str] = field(default_factory=list)

    @classmethod
    def empty(cls, row_count: int) -> "TokenizedRecords":
        """Return this many records without tokens."""
        return cls(np.zeros(0), np.zeros(row_count + 1, np.int64))

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def find_rows(self, token_mask: Array) -> list[int]:
        """Return the rows that have a token for which `token_mask` is true."""
        rows = np.searchsorted(self.offsets, np.flatnonzero(token_mask), "right") - 1
        return list(np.unique(rows).tolist())

    def keep_tokens(self, token_mask: Array) -> "TokenizedRecords":
        """Return the same records with only the tokens for which `token_mask` is true."""
        targets = None if self.targets is None else self.targets[token_mask]
        offsets = lengths_to_offsets(token_mask)[self.offsets]
        return replace(self, tokens=self.tokens[token_mask], offsets=offsets, targets=targets)

    def drop_bad_tokens(self) -> "TokenizedRecords":
        """Return the same records, in which the bad ones keep their rows but have no tokens."""
        bad_rows = list(self.bad)
        if not self.lengths[bad_rows].any():
            return self
        is_good = np.ones(len(self.offsets) - 1, bool)
        is_good[bad_rows] = False
        records = self.keep_tokens(np.repeat(is_good, self.lengths))
        if self.truncated_tokens is not None:
            records.truncated_tokens = np.where(is_good, self.truncated_tokens, 0)
        return records

    def prepend_bos(self, bos_id: int) -> "TokenizedRecords":
        """Start each document that has tokens with the BOS, unless it already starts with one."""
        starts = self.offsets[:-1]
        needs_bos = self.lengths > 0
        needs_bos[needs_bos] = self.tokens[starts[needs_bos]] != bos_id
        return self._insert_token(bos_id, needs_bos, starts[needs_bos], inherits_target=False)

    def append_eos(self, eos_id: int, *, unless_present: bool) -> "TokenizedRecords":
        """End each document that has tokens with the EOS, which is a target if its last token is."""
        ends = self.offsets[1:]
        needs_eos = self.lengths > 0
        if unless_present:
            needs_eos[needs_eos] = self.tokens[ends[needs_eos] - 1] != eos_id
        return self._insert_token(eos_id, needs_eos, ends[needs_eos], inherits_target=True)

    def _insert_token(
        self, token_id: int, row_mask: Array, positions: Array, *, inherits_target: bool
    ) -> "TokenizedRecords":
        """Insert a token before each of the `positions`, of which each row in `row_mask` has one.

        With `inherits_target`, it is trained on if the token before it is, and otherwise never.
        """
        if len(positions) == 0:
            return self
        targets = self.targets
        if targets is not None:
            is_target = targets[positions - 1] if inherits_target else False
            targets = np.insert(targets, positions, is_target)
        if len(self.tokens) > _LONG_DOCUMENT_TOKENS * len(positions):
            inserted = np.array([token_id], self.tokens.dtype)
            first_part, *later_parts = np.split(self.tokens, positions)
            parts = [first_part]
            for part in later_parts:
                parts += [inserted, part]
            tokens = np.concatenate(parts)
        else:
            tokens = np.insert(self.tokens, positions, token_id)
        offsets = self.offsets + lengths_to_offsets(row_mask)
        return replace(self, tokens=tokens, offsets=offsets, targets=targets)

    def hashes_to_arrow(self) -> pa.FixedSizeBinaryArray:
        """Return the column of content hashes, with null for a record that is bad or has none."""
        row_count = len(self.offsets) - 1
        hashes = np.zeros(row_count, DIGEST) if self.hashes is None else self.hashes.copy()
        hashes[list(self.bad)] = NO_DIGEST
        validity = np.packbits(hashes != np.void(NO_DIGEST), bitorder="little")
        buffers = [pa.py_buffer(validity), pa.py_buffer(hashes.view(np.uint8))]
        return pa.Array.from_buffers(pa.binary(DIGEST.itemsize), row_count, buffers)


#: Some of a block's rows, and the records that were made from them, in the same order.
Part = tuple[Sequence[int], TokenizedRecords]


def merge_parts(parts: Sequence[Part], row_count: int, dtype: np.dtype[Any]) -> TokenizedRecords:
    """Copy parts that each cover some of a block's rows into records for all `row_count` rows.

    A row that is in several parts gets their tokens end to end, and a row in none is empty.
    """
    lengths = np.zeros(row_count, np.int64)
    for rows, part in parts:
        lengths[rows] += part.lengths
    merged = TokenizedRecords(np.empty(lengths.sum(), dtype), lengths_to_offsets(lengths))
    merged.hashes = np.zeros(row_count, DIGEST)
    if any(part.targets is not None and len(part.tokens) > 0 for _, part in parts):
        merged.targets = np.zeros(len(merged.tokens), bool)

    next_positions = merged.offsets[:-1].copy()
    for rows, part in parts:
        positions = concatenate_ranges(next_positions[rows], part.lengths)
        next_positions[rows] += part.lengths
        merged.tokens[positions] = part.tokens
        if merged.targets is not None and part.targets is not None:
            merged.targets[positions] = part.targets
        if part.hashes is not None:
            merged.hashes[rows] = part.hashes
        merged.bad |= {rows[row]: problem for row, problem in part.bad.items()}
        merged.misleading |= {rows[row]: cause for row, cause in part.misleading.items()}
        merged.control_token_records += part.control_token_records
        for notice, noted_rows in part.notices.items():
            merged.notices.setdefault(notice, []).extend(rows[row] for row in noted_rows)
    return merged


def tokenize_by_layout(
    rows: RecordBlock,
    rows_by_layout: Mapping[RecordLayout, list[int]],
    tokenize: Callable[[RecordBlock, RecordLayout], TokenizedRecords],
    dtype: np.dtype[Any],
) -> TokenizedRecords:
    """Call `tokenize` on the records of each layout, and merge the results.

    This raises if the block has both fine-tuning examples and plain documents.
    """
    if len(rows_by_layout) == 1:
        (layout,) = rows_by_layout
        return tokenize(rows, layout)

    parts: list[Part] = []
    example_row = None
    plain_row = None
    for layout, layout_rows in rows_by_layout.items():
        part = tokenize(rows.take(layout_rows), layout)
        parts.append((layout_rows, part))
        if len(part.tokens) > 0:
            first_row_with_tokens = layout_rows[np.argmax(part.lengths > 0)]
            if part.targets is None:
                plain_row = first_row_with_tokens
            else:
                example_row = first_row_with_tokens
    if example_row is not None and plain_row is not None:
        raise DefragError(
            f"{rows.describe_location(example_row)} is a fine-tuning example, "
            f"and {rows.describe_location(plain_row)} is not: pack them apart"
        )
    return merge_parts(parts, len(rows.lines), dtype)


def tokenize_by_control_tokens(
    has_control_tokens: list[bool],
    tokenize: Callable[[list[int], bool], TokenizedRecords],
    dtype: np.dtype[Any],
) -> TokenizedRecords:
    """Tokenize the rows that have control tokens apart from the others, and merge the results.

    `tokenize` is given some rows, and whether those are the ones with control tokens.
    """
    parts: list[Part] = []
    for flag in sorted(set(has_control_tokens)):
        rows = np.flatnonzero(np.equal(has_control_tokens, flag)).tolist()
        parts.append((rows, tokenize(rows, flag)))
    if len(parts) == 1:
        _, records = parts[0]
        return records
    return merge_parts(parts, len(has_control_tokens), dtype)


@dataclass(frozen=True)
class ControlTokenPolicy:
    """Decides whether the special tokens that a text spells are encoded as those tokens."""

    tokenizer: Tokenizer
    #: The value of --allow-control-tokens. None leaves the decision to each text.
    allowed: bool | None

    @property
    def decides_per_text(self) -> bool:
        """Whether a text's content matters. No text can spell a special token of `bytes`."""
        return self.allowed is None and self.tokenizer.definition is not None

    def has_control_tokens(self, text: str) -> bool:
        """Return whether the special tokens that the text spells are meant as such.

        They are if the text looks like the output of a template, which puts a control token at an
        end of its text, and does not use it as a word of a sentence.
        """
        if not self.decides_per_text:
            return bool(self.allowed)
        vocabulary = self.tokenizer.vocabulary
        if not vocabulary.special_pattern.search(text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]):
            return False

        text = text.strip()
        matches = vocabulary.special_pattern.finditer(text)
        tokens = [match for match in matches if not _WORD_PLACEHOLDER.search(match[0])]
        if not tokens:
            return False
        ends_with_token = tokens[-1].end() == len(text)
        if ends_with_token and not any(map(_is_used_as_word, tokens)):
            return True
        if tokens[0].start() > 0:
            return False

        first_id = vocabulary.special[tokens[0][0]]
        last_id = vocabulary.special[tokens[-1][0]]
        if first_id == self.tokenizer.bos_id:
            looks_like_html = last_id == self.tokenizer.eos_id and not ends_with_token
            return not looks_like_html  # An example of HTML is "<s>was</s> now".
        return first_id != self.tokenizer.eos_id and not _is_used_as_word(tokens[0])

    def any_has_control_tokens(self, texts: Texts) -> bool:
        """Return whether `has_control_tokens` holds for any of these texts.

        Only a text that has the first byte of a special token near one of its ends becomes a string.
        """
        if not self.decides_per_text:
            return bool(self.allowed)
        first_bytes = {token.encode()[0] for token in self.tokenizer.vocabulary.special if token}
        for batch in texts.split_into_batches(_SEARCH_BATCH_BYTES):
            for first_byte in first_bytes:
                positions = np.flatnonzero(batch.data == first_byte)
                rows = batch.find_rows(positions)
                is_near_start = positions - batch.offsets[rows] <= _END_BYTES
                is_near_end = batch.offsets[rows + 1] - positions <= _END_BYTES
                candidates = set(rows[is_near_start | is_near_end].tolist())
                if any(self.has_control_tokens(batch.to_string(row)) for row in candidates):
                    return True
        return False

    def trim_after_eos(self, text: str) -> str:
        """Remove the white space after a text's final EOS, which would earn it a second EOS."""
        if self.allowed is not None:
            return text
        trimmed = text.rstrip()
        eos = self.tokenizer.decode([self.tokenizer.eos_id])
        return trimmed if trimmed.endswith(eos) else text

    def add_bos_and_eos(self, records: TokenizedRecords, *, from_ids: bool) -> TokenizedRecords:
        """Give each document its EOS and, if the tokenizer has one, its BOS, but neither twice.

        `from_ids` says that the records were token ids, and not texts.
        """
        tokenizer = self.tokenizer
        # An EOS that is an ordinary token, such as a line break, may be a text's own last token.
        eos_is_special = tokenizer.eos_id in tokenizer.vocabulary.special.values()
        may_have_eos = from_ids or (eos_is_special and self.allowed is not False)
        records = records.append_eos(tokenizer.eos_id, unless_present=may_have_eos)
        if tokenizer.bos_id is not None:
            records = records.prepend_bos(tokenizer.bos_id)
        return records


def _is_used_as_word(token: re.Match[str]) -> bool:
    """Return whether a space, a quote, punctuation or the text's end is on both sides of a match."""
    before = token.string[token.start() - 1 : token.start()]
    after = token.string[token.end() : token.end() + 1]
    # At an end of the text the slice is empty, and the empty string is in every string.
    return before in _BEFORE_A_WORD and after in _AFTER_A_WORD


def tokenize_texts(
    rows: RecordBlock, field_name: str, policy: ControlTokenPolicy, max_record_bytes: int
) -> TokenizedRecords:
    """Tokenize and hash the text in one field of each record. No BOS or EOS is added yet."""
    # The fast path works on the reader's Arrow buffer, and makes no Python strings.
    texts = Texts.from_arrow(rows.arrow_column(field_name))
    if texts is not None:
        all_fit = np.diff(texts.offsets).max() <= max_record_bytes
        if all_fit and not policy.any_has_control_tokens(texts):
            ids, offsets = policy.tokenizer.encode(texts)
            return TokenizedRecords(ids, offsets, hashes=texts.compute_hashes())

    strings: list[str] = []
    bad = {}
    for row, value in enumerate(rows.column(field_name)):
        text = to_text(value, field_name)
        if isinstance(text, str) and len(text) > max_record_bytes:
            text = reject_for_memory(len(text), max_record_bytes)
        if isinstance(text, BadRecord):
            bad[row] = text
            text = ""
        strings.append(text)
    records = _tokenize_strings(strings, policy)
    records.bad = bad
    return records


def _tokenize_strings(strings: list[str], policy: ControlTokenPolicy) -> TokenizedRecords:
    """Tokenize and hash texts, of which some may have control tokens."""

    def tokenize(rows: list[int], with_control_tokens: bool) -> TokenizedRecords:
        texts = Texts.from_strings([strings[row] for row in rows])
        hashes = texts.compute_hashes()
        if with_control_tokens:
            del texts
            texts = Texts.from_strings([policy.trim_after_eos(strings[row]) for row in rows])
        ids, offsets = policy.tokenizer.encode(texts, special_as_text=not with_control_tokens)
        return TokenizedRecords(ids, offsets, hashes=hashes)

    has_control_tokens = [policy.has_control_tokens(string) for string in strings]
    records = tokenize_by_control_tokens(has_control_tokens, tokenize, policy.tokenizer.dtype)
    if not policy.allowed:  # With --allow-control-tokens, the texts were not searched.
        records.control_token_records = has_control_tokens.count(True)
    return records


def to_text(value: Any, field_name: str) -> str | BadRecord:
    """Return a field's value as text, or what is wrong with it. A null is an empty text."""
    if value is None:
        return ""
    if isinstance(value, bytes):  # It comes from a binary column.
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return BadRecord(f"field {field_name!r} is not valid UTF-8")
    if not isinstance(value, str):
        return describe_wrong_type(value, f"field {field_name!r} must be text")
    if len(value) > MAX_RECORD_BYTES:
        return BadRecord(TOO_LARGE)
    return value


def describe_wrong_type(value: Any, requirement: str) -> BadRecord:
    """Return the fault of a value that breaks the `requirement`, or the fault that it already is."""
    if isinstance(value, BadRecord):
        return value
    return BadRecord(f"{requirement}, not {type(value).__name__}")


def read_packed_documents(rows: RecordBlock) -> TokenizedRecords:
    """Return the documents that were read from a packed folder, with any stored content hashes."""
    records = read_integer_lists(rows, TOKENS)
    if TARGETS in rows.records.column_names:
        records.targets = read_integer_lists(rows, TARGETS).tokens != 0
    if CONTENT_HASH in rows.records.column_names:
        digests = (digest or NO_DIGEST for digest in rows.records[CONTENT_HASH].to_pylist())
        records.hashes = np.frombuffer(bytearray().join(digests), DIGEST)

    lengths = records.lengths
    cause = "only a part of it is there; --on-error skip sets it aside"
    for row in np.flatnonzero(arrow_to_numpy(rows.records[PARTIAL_COLUMN])).tolist():
        records.bad[row] = BadRecord(cause, reason=HELD_IN_PART, tokens=int(lengths[row]))
    return records


def read_token_ids(rows: RecordBlock, field_name: str, tokenizer: Tokenizer) -> TokenizedRecords:
    """Return the token ids in one field, without padding. An unknown id makes its record bad."""
    records = drop_padding(read_integer_lists(rows, field_name), rows)
    tokens = records.tokens
    vocab_size = tokenizer.vocab_size
    if len(tokens) == 0 or (int(tokens.min()) >= 0 and int(tokens.max()) < vocab_size):
        return records
    is_unknown = (tokens < 0) | (tokens >= vocab_size)
    vocabulary = f"the vocabulary of {tokenizer.name} (0 to {vocab_size - 1})"
    for row in records.find_rows(is_unknown):
        document = slice(records.offsets[row], records.offsets[row + 1])
        first_unknown = tokens[document][is_unknown[document]][0]
        records.bad[row] = BadRecord(f"token id {first_unknown} is outside {vocabulary}")
    return records


def read_integer_lists(
    rows: RecordBlock, field_name: str, *, allow_booleans: bool = False
) -> TokenizedRecords:
    """Return a field that holds a list of integers, such as token ids or a mask, as `tokens`."""
    lists = rows.arrow_column(field_name)
    if lists is not None and (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
        # A slice shares its parent's values, so its own offsets say where it begins.
        offsets = arrow_to_numpy(lists.offsets).astype(np.int64)
        values = lists.values.slice(offsets[0], offsets[-1] - offsets[0])
        if pa.types.is_integer(values.type) and values.null_count == lists.null_count == 0:
            return TokenizedRecords(arrow_to_numpy(values), offsets - offsets[0])
    allowed_types: set[type] = {int, bool} if allow_booleans else {int}
    return _flatten_lists(rows.column(field_name), field_name, allowed_types)


def _flatten_lists(lists: list[Any], field_name: str, allowed_types: set[type]) -> TokenizedRecords:
    """Put Python lists of integers end to end. A null is empty, and any other value is bad."""
    flat = array.array("q")
    lengths = np.zeros(len(lists), np.int64)
    bad = {}
    for row, values in enumerate(lists):
        if values is None:
            continue
        if not isinstance(values, list):
            requirement = f"field {field_name!r} must be a list of token ids"
            bad[row] = describe_wrong_type(values, requirement)
            continue
        try:
            if not allowed_types.issuperset(map(type, values)):
                values = [_whole_float_to_int(value) for value in values]
                if not allowed_types.issuperset(map(type, values)):
                    raise TypeError
            flat.fromlist(values)  # It adds nothing if a value does not fit in 64 bits.
            lengths[row] = len(values)
        except (TypeError, OverflowError):
            odd = next(v for v in values if type(v) not in allowed_types or abs(v) >= 1 << 63)
            bad[row] = BadRecord(f"field {field_name!r} holds {odd!r:.40}, which is not a token id")
    return TokenizedRecords(np.frombuffer(flat, np.int64), lengths_to_offsets(lengths), bad)


def _whole_float_to_int(value: Any) -> Any:
    """Turn 5.0, as pandas writes 5, back into an integer. Return any other value as it is."""
    if type(value) is float and value.is_integer():
        return int(value)
    return value


def drop_padding(records: TokenizedRecords, rows: RecordBlock) -> TokenizedRecords:
    """Drop the tokens that a record's attention mask, if it has one, marks as padding."""
    if not rows.find_present_fields([_ATTENTION_MASK]):
        return records
    masks = read_integer_lists(rows, _ATTENTION_MASK, allow_booleans=True)
    if masks.bad:
        # A record may lack the mask, but one that it has must be readable.
        values = rows.field_values(_ATTENTION_MASK)
        unreadable = {row: fault for row, fault in masks.bad.items() if values[row] is not None}
        records.bad = unreadable | records.bad
    if np.array_equal(masks.offsets, records.offsets):
        return records if masks.tokens.all() else records.keep_tokens(masks.tokens != 0)

    lengths_agree = masks.lengths == records.lengths
    problem = BadRecord("attention_mask has another length than the token ids")
    for row in np.flatnonzero(~lengths_agree & (masks.lengths > 0)).tolist():
        records.bad.setdefault(row, problem)
    usable_masks = masks.tokens[np.repeat(lengths_agree, masks.lengths)]
    is_kept = np.ones(len(records.tokens), bool)
    is_kept[np.repeat(lengths_agree, records.lengths)] = usable_masks
    del usable_masks
    return records.keep_tokens(is_kept)


def check_not_already_chunked(rows: RecordBlock, records: TokenizedRecords, eos_id: int) -> None:
    """Raise if rows of token ids look like chunks of concatenated text, and not like documents.

    Such rows have one length, except perhaps the last. Some have an EOS inside, and few end in one.
    """
    lengths = records.lengths
    if len(lengths) < 3 or lengths[0] < _MIN_CHUNK_TOKENS or np.ptp(lengths[:-1]) > 0:
        return
    targets = records.targets
    if targets is not None and targets.sum() <= 0.95 * len(targets):
        return  # These are fine-tuning examples, whose prompts are not trained on.
    full_rows = records.tokens[: records.offsets[-2]].reshape(-1, lengths[0])
    is_eos = full_rows == eos_id
    if is_eos[:, 1:-1].any() and is_eos[:, -1].mean() < 0.5:
        raise DefragError(
            f"{rows.describe_location(0)}: these rows were already concatenated and cut, with an EOS inside "
            "them. Pass --rows in-order to recover their documents, --rows shuffled to split each "
            "row, or --rows whole"
        )
