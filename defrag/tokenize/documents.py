"""This module turns the records of one block into documents, which are runs of token ids.

`TokenizedRecords` is the result for every layout of record: all tokens in one flat array, with what
is wrong with single records beside them. The functions here build it from plain texts, from lists
of token ids and from packed folders; template.py and examples.py do so for the other layouts.
blocks.py then checks the result and stores it.

A text may spell a special token, such as "</s>". `ControlTokenPolicy` holds the user's choice of the
spellings that are meant as those tokens (control tokens). Any other stays ordinary text.
"""

import array
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import CONTENT_HASH, FRAME, mark_examples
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
from defrag.tokenize import signs
from defrag.tokenize.backends import DIGEST, NO_DIGEST, Texts
from defrag.tokenize.signs import Signs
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
# HTML strikes text through with these tags, which are also the BOS and the EOS of many tokenizers.
_HTML_TAGS = ("<s>", "</s>")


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
    #: Whether each token is trained on. It is None if all the records are plain text.
    targets: Array | None = None
    #: For each row, how many tokens truncation removed.
    truncated_tokens: Array | None = None
    #: How many records spell a special token that was encoded as that token.
    control_token_records: int = 0
    #: What the user should be told, each with the rows that it concerns.
    notices: dict[str, list[int]] = field(default_factory=dict)
    #: What only a whole input can judge, each with the rows that show it.
    signs: Signs = field(default_factory=dict)
    #: Under --where or --split, each row's status, which is 0 if the record passed.
    filter_statuses: Array | None = None
    #: The frames of --repo-format and --fim as JSON, by row.
    frames: dict[int, str] = field(default_factory=dict)

    @classmethod
    def empty(cls, row_count: int) -> "TokenizedRecords":
        """Return this many records without tokens."""
        return cls(np.zeros(0), np.zeros(row_count + 1, np.int64))

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    @property
    def is_example(self) -> Array:
        """Which records are fine-tuning examples, once their first tokens are no longer targets."""
        return mark_examples(self.targets, self.offsets[:-1], self.lengths)

    def find_rows(self, token_mask: Array) -> list[int]:
        """Return the rows that have a token for which `token_mask` is true."""
        rows = np.searchsorted(self.offsets, np.flatnonzero(token_mask), "right") - 1
        return list(np.unique(rows).tolist())

    def add_signs(self, row: int, row_signs: Iterable[str]) -> None:
        for sign in row_signs:
            self.signs.setdefault(sign, []).append(row)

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
        """Return the column of content hashes, with null for a record that has none."""
        row_count = len(self.offsets) - 1
        hashes = np.zeros(row_count, DIGEST) if self.hashes is None else self.hashes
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
        merged.targets = np.ones(len(merged.tokens), bool)  # Plain text is all trained on.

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
        merged.frames |= {rows[row]: frame for row, frame in part.frames.items()}
        merged.control_token_records += part.control_token_records
        for notice, noted_rows in part.notices.items():
            merged.notices.setdefault(notice, []).extend(rows[row] for row in noted_rows)
        for sign, noted_rows in part.signs.items():
            merged.signs.setdefault(sign, []).extend(rows[row] for row in noted_rows)
    return merged


def tokenize_by_layout(
    rows: RecordBlock,
    rows_by_layout: Mapping[RecordLayout, list[int]],
    tokenize: Callable[[RecordBlock, RecordLayout], TokenizedRecords],
    dtype: np.dtype[Any],
) -> TokenizedRecords:
    """Call `tokenize` on the records of each layout, and merge the results."""
    if len(rows_by_layout) == 1:
        (layout,) = rows_by_layout
        return tokenize(rows, layout)

    parts: list[Part] = [
        (layout_rows, tokenize(rows.take(layout_rows), layout))
        for layout, layout_rows in rows_by_layout.items()
    ]
    records = merge_parts(parts, len(rows.lines), dtype)
    if records.targets is not None:
        _check_no_labels_are_missing(rows, rows_by_layout, records.lengths)
    return records


def _check_no_labels_are_missing(
    rows: RecordBlock, rows_by_layout: Mapping[RecordLayout, list[int]], lengths: Array
) -> None:
    """Raise if one file has token ids both with labels and without, since some were likely lost."""

    def list_rows(kind: str) -> list[int]:
        of_kind = [members for layout, members in rows_by_layout.items() if layout.kind == kind]
        return [row for layout_rows in of_kind for row in layout_rows if lengths[row] > 0]

    labelled_row_by_file = {rows.file_of(row): row for row in reversed(list_rows("labelled"))}
    for row in list_rows("tokens"):
        labelled_row = labelled_row_by_file.get(rows.file_of(row))
        if labelled_row is not None:
            raise DefragError(
                f"{rows.describe_location(labelled_row)} is a fine-tuning example, but "
                f"{rows.describe_location(row)} has token ids without labels, so all of them would "
                "be trained on. Give it labels, or put plain documents in a file of their own."
            )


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
    """Says which of the special tokens that a text spells are encoded as those tokens."""

    tokenizer: Tokenizer
    #: The value of --allow-control-tokens.
    allowed: bool | None
    #: The values of --control-token.
    named: Sequence[str] = ()
    #: Whether to give the tokens of release 0.3, which decided for each text, to verify its folders.
    follows_earlier_rules: bool = False

    @property
    def is_undecided(self) -> bool:
        """Whether the user has made no choice. No text can spell a special token of `bytes`."""
        return self.allowed is None and not self.named and self.tokenizer.definition is not None

    @property
    def is_all_text(self) -> bool:
        """Whether no text has control tokens."""
        decides_per_text = self.follows_earlier_rules and self.is_undecided
        return not (self.allowed or self.named or decides_per_text)

    def has_control_tokens(self, text: str) -> bool:
        """Return whether a text is encoded by `choose_encoder`, and not with all tokens as text."""
        if self.follows_earlier_rules and self.is_undecided:
            return self._looks_templated(text)
        return not self.is_all_text

    def allows(self, token: str) -> bool:
        """Return whether the user has asked for this spelling to become a token."""
        return bool(self.allowed) or token in self.named

    def choose_encoder(self, *, with_control_tokens: bool) -> tuple[Tokenizer, bool]:
        """Return the tokenizer that encodes such texts, and its value of `special_as_text`."""
        if self.named:
            return self.tokenizer.with_control_tokens(self.named), True
        return self.tokenizer, not with_control_tokens

    def spells_control_token(self, text: str) -> bool:
        """Return whether a text that has control tokens spells any."""
        matches = self.tokenizer.vocabulary.special_pattern.finditer(text)
        return any(not self.named or match[0] in self.named for match in matches)

    def find_signs(self, text: str, *, is_prompt: bool = False) -> list[str]:
        """Return the signs that a template has made this text, if the user has made no choice.

        A template may put its tokens anywhere in a prompt, and not only at an end.
        """
        if not self.is_undecided or not (is_prompt or self._looks_templated(text)):
            return []
        text = text.strip()
        matches = self._find_spelled_tokens(text)
        spellings = {match[0] for match in matches}
        if not matches or (matches[0].start() > 0 and spellings == set(_HTML_TAGS)):
            return []

        special = self.tokenizer.vocabulary.special
        eos_id = self.tokenizer.eos_id
        if matches[-1].end() == len(text) and special[matches[-1][0]] == eos_id:
            matches.pop()  # A final EOS needs no --control-token of its own.
        tokens = dict.fromkeys(match[0] for match in matches if not _is_used_as_word(match))
        noted = [signs.TEMPLATED, *(signs.SPELLS + token for token in tokens)]
        end_ids = (self.tokenizer.bos_id, eos_id)
        if any(special[token] not in end_ids and token not in _HTML_TAGS for token in tokens):
            noted.append(signs.HAS_LAYOUT_TOKEN)
        return noted

    def note_templated_texts(self, texts: Texts, records: TokenizedRecords) -> None:
        """Note the `find_signs` of each of these texts on its record.

        Only a text that has the first byte of a special token near one of its ends becomes a string.
        """
        if not self.is_undecided:
            return
        first_bytes = {token.encode()[0] for token in self.tokenizer.vocabulary.special if token}
        first_row = 0
        for batch in texts.split_into_batches(_SEARCH_BATCH_BYTES):
            candidates = set()
            for first_byte in first_bytes:
                positions = np.flatnonzero(batch.data == first_byte)
                rows = batch.find_rows(positions)
                is_near_start = positions - batch.offsets[rows] <= _END_BYTES
                is_near_end = batch.offsets[rows + 1] - positions <= _END_BYTES
                candidates.update(rows[is_near_start | is_near_end].tolist())
            for row in sorted(candidates):
                records.add_signs(first_row + row, self.find_signs(batch.to_string(row)))
            first_row += len(batch)

    def _find_spelled_tokens(self, text: str) -> list[re.Match[str]]:
        matches = self.tokenizer.vocabulary.special_pattern.finditer(text)
        return [match for match in matches if not _WORD_PLACEHOLDER.search(match[0])]

    def _looks_templated(self, text: str) -> bool:
        """Return whether a text has a special token at an end, and not as a word of a sentence."""
        vocabulary = self.tokenizer.vocabulary
        if not vocabulary.special_pattern.search(text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]):
            return False

        text = text.strip()
        tokens = self._find_spelled_tokens(text)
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

    def trim_ending(self, text: str) -> str:
        """Shorten a text that has control tokens and ends in an EOS, so that it gets only one.

        White space after the EOS is removed. So is the EOS itself if it would stay text, because
        `add_bos_and_eos` then appends the token.
        """
        if self.follows_earlier_rules and self.allowed is not None:
            return text
        trimmed = text.rstrip()
        eos = self.tokenizer.decode([self.tokenizer.eos_id])
        if not trimmed.endswith(eos):
            return text
        if self.named and eos not in self.named and eos in self.tokenizer.vocabulary.special:
            return trimmed.removesuffix(eos)
        return trimmed

    def add_bos_and_eos(self, records: TokenizedRecords, *, from_ids: bool) -> TokenizedRecords:
        """Give each document its EOS and, if the tokenizer has one, its BOS, but neither twice.

        `from_ids` says that the records were token ids, and not texts.
        """
        tokenizer = self.tokenizer
        # An EOS that is an ordinary token, such as a line break, may be a text's own last token.
        eos_is_special = tokenizer.eos_id in tokenizer.vocabulary.special.values()
        is_never_spelled = self.allowed is False and not self.named
        may_have_eos = from_ids or (eos_is_special and not is_never_spelled)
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
        if all_fit and policy.is_all_text:
            return _tokenize_as_text(texts, policy)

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


def _tokenize_as_text(texts: Texts, policy: ControlTokenPolicy) -> TokenizedRecords:
    """Tokenize and hash texts in which every special token stays text."""
    ids, offsets = policy.tokenizer.encode(texts)
    records = TokenizedRecords(ids, offsets, hashes=texts.compute_hashes())
    policy.note_templated_texts(texts, records)
    return records


def _tokenize_strings(strings: list[str], policy: ControlTokenPolicy) -> TokenizedRecords:
    """Tokenize and hash texts, which may have control tokens."""

    def tokenize(rows: list[int], with_control_tokens: bool) -> TokenizedRecords:
        chosen = [strings[row] for row in rows]
        if not with_control_tokens:
            return _tokenize_as_text(Texts.from_strings(chosen), policy)
        hashes = Texts.from_strings(chosen).compute_hashes()
        chosen = [policy.trim_ending(text) for text in chosen]
        encoder, special_as_text = policy.choose_encoder(with_control_tokens=True)
        ids, offsets = encoder.encode(chosen, special_as_text=special_as_text)
        count = sum(map(policy.spells_control_token, chosen))
        return TokenizedRecords(ids, offsets, hashes=hashes, control_token_records=count)

    has_control_tokens = [policy.has_control_tokens(string) for string in strings]
    return tokenize_by_control_tokens(has_control_tokens, tokenize, policy.tokenizer.dtype)


def to_text(value: Any, field_name: str) -> str | BadRecord:
    """Return a field's value as text, or what is wrong with it. A null is an empty text."""
    if value is None:
        return ""
    if isinstance(value, bytes):  # It comes from a binary column.
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return BadRecord(f"The field {field_name!r} is not valid UTF-8.")
    if not isinstance(value, str):
        return describe_wrong_type(value, f"The field {field_name!r} must be text")
    if len(value) > MAX_RECORD_BYTES:
        return BadRecord(TOO_LARGE)
    return value


def describe_wrong_type(value: Any, requirement: str) -> BadRecord:
    """Return the fault of a value that breaks the `requirement`, or the fault that it already is."""
    if isinstance(value, BadRecord):
        return value
    return BadRecord(f"{requirement}, not {type(value).__name__}.")


def read_packed_documents(rows: RecordBlock) -> TokenizedRecords:
    """Return the documents that were read from a packed folder, with any stored content hashes."""
    records = read_integer_lists(rows, TOKENS)
    if TARGETS in rows.records.column_names:
        records.targets = read_integer_lists(rows, TARGETS).tokens != 0
    if CONTENT_HASH in rows.records.column_names:
        digests = (digest or NO_DIGEST for digest in rows.records[CONTENT_HASH].to_pylist())
        records.hashes = np.frombuffer(bytearray().join(digests), DIGEST)
    if FRAME.column in rows.records.column_names:
        frames = rows.records[FRAME.column].to_pylist()
        records.frames = {row: frame for row, frame in enumerate(frames) if frame}

    lengths = records.lengths
    cause = "The packed folder does not hold this whole document: only a part of it is there."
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
        records.bad[row] = BadRecord(
            f"The token id {first_unknown} is outside {vocabulary}. Check that --tokenizer is the "
            "one that made the ids."
        )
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
            requirement = f"The field {field_name!r} must be a list of token ids"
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
            bad[row] = BadRecord(
                f"The field {field_name!r} holds {odd!r:.40}, which is not a token id."
            )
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
    problem = BadRecord("The attention_mask has a different length from the token ids.")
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
            f"{rows.describe_location(0)}: These rows look like chunks that were already "
            "concatenated and cut, because they have one length and an EOS inside them. Pass "
            "--rows in-order to recover their documents, --rows shuffled to split each row at its "
            "EOS tokens, or --rows whole to keep each row as it is."
        )
