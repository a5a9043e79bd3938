"""This module drives the tokenize step: it turns each block of records into a block of tokens.

Every caller, on disk or in memory, goes through `BlockTokenizer`. It applies --where and --split,
has the records of each layout converted (see documents.py), stops at bad records or sets them aside,
and builds the `Block` that later steps read. Afterwards it checks what no single block can show.

The second half of this file is the tokenize stage of `pack`, which saves the blocks and returns the
document table. A block's file is named by its source and its number there, so a later run reuses
every block whose input has not changed.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import (
    CONSTRAINT,
    CONTENT_HASH,
    ID,
    KEPT,
    READ,
    VECTOR,
    Buffer,
    Field,
    merge_field_types,
)
from defrag.documents.fetch import TOKENS
from defrag.documents.table import (
    Block,
    BlockSummary,
    DocumentTable,
    Status,
    TokenStore,
    build_index,
    ledger_of_records,
    sum_ledgers,
)
from defrag.folder.manifest import TOKENIZER, InputEntry
from defrag.folder.output import WorkFolders
from defrag.options import Need
from defrag.read.record_layout import RecordLayout, find_flagged_records, group_rows_by_layout
from defrag.read.records import (
    EXCEEDS_MEMORY,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    BadRecord,
    LazyBlock,
    RecordBlock,
    check_no_absent_fields,
    read_by_columns,
)
from defrag.read.sources import (
    PYTHON_INPUT_NAME,
    FileBundle,
    NumberedBlocks,
    Source,
    describe_sources,
    distribute_blocks,
    list_entries,
)
from defrag.read.splits import ALL_SPLITS, SPLIT_FIELD
from defrag.read.where import WhereFilter
from defrag.settings import Settings
from defrag.support.arrays import (
    Array,
    lengths_to_offsets,
    lists_to_arrow,
    numbers_to_arrow,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, format_flag, log, parse_size
from defrag.support.files import (
    Checksum,
    compute_checksum,
    compute_digest,
    load_array,
    load_json,
    open_atomic,
    save_array,
    save_json,
)
from defrag.support.workers import INLINE_WORKERS, Workers
from defrag.tokenize import documents, examples, input_checks, signs
from defrag.tokenize.backends import DIGEST
from defrag.tokenize.content_hash import add_hashes_of_token_ids
from defrag.tokenize.documents import ControlTokenPolicy, TokenizedRecords
from defrag.tokenize.input_checks import InputSigns, NameInput
from defrag.tokenize.rejected import RecordHasher
from defrag.tokenize.rival_fields import check_rival_fields
from defrag.tokenize.signs import Signs
from defrag.tokenize.split_field import find_other_splits, note_splits
from defrag.tokenize.template import TextTemplate
from defrag.tokenize.tokenizer import BackendMismatch, Tokenizer, load_stored_tokenizer
from defrag.tokenize.turns import TURNS, read_turns, recover_turns
from retrievers.kernels import start_numba
from retrievers.terms import get_character_table
from retrievers.values import MAX_ID_CHARACTERS, FieldType, canonicalize

if TYPE_CHECKING:
    from defrag.tokenize.by_source import SourceTokenizers

T = TypeVar("T")

# These limit the length of a record under --memory. A worker holds a fixed amount, and for each
# byte of a long text the line, a string, UTF-8 and twice the ids. `bytes` makes more ids.
_WORKER_BASE_BYTES = 260 << 20
_MEMORY_PER_TEXT_BYTE = 5
_MEMORY_PER_TEXT_BYTE_WITH_BYTES = 6.5
# An error message lists at most this many field names.
_MAX_FIELDS_SHOWN = 30
_KEPT_AS_TEXT = (
    "Special tokens that a text spells out are encoded as ordinary text, unless --control-token "
    "names them."
)
_FRAMES_ARE_NEVER_CUT = (
    "This strategy cuts documents anywhere, which would break the layout of --repo-format or "
    "--fim. Use --strategy related (without --exact), best-fit or pad."
)


_INDEX_FILE = "index.npy"
_INPUTS_FILE = "inputs.json"


# Tokenizing one block in memory


class BlockScope(NamedTuple):
    """The blocks that an option applies to, and the function that names their inputs."""

    blocks: Sequence[BlockSummary]
    name_input: NameInput


@dataclass
class BlockTokenizer:
    """Tokenizes blocks of records under one run's settings."""

    tokenizer: Tokenizer
    settings: Settings
    #: The record fields that are stored beside the tokens.
    fields: Sequence[Field] = ()
    #: Whether the packing strategy cuts documents, which is an error for fine-tuning examples.
    strategy_cuts: bool = False
    #: Those of the `fields` that all records may lack.
    optional_fields: Sequence[Field] = ()
    #: Whether the tokens are for verifying a folder, which may hold what a new run would refuse.
    is_auditing: bool = False
    #: Whether that folder is from release 0.3 or earlier, which did not read the field `split`, and
    #: which decided for each text whether it has control tokens.
    follows_earlier_rules: bool = False

    def __post_init__(self) -> None:
        self.options = self.settings.options
        self.fields = list(dict.fromkeys(self.fields))
        self.where = WhereFilter(self.options["where"]) if self.options["where"] else None
        names = [field.name for field in self.fields if field not in self.optional_fields]
        #: The names of the fields in which some record must have a value.
        self.required_fields = [name for name in (*names, self.options["id_field"]) if name]
        self._policy = ControlTokenPolicy(
            self.tokenizer,
            self.options["allow_control_tokens"],
            self.options["control_token"],
            self.follows_earlier_rules,
        )
        self._template = None
        if self.options["text_template"]:
            self._template = TextTemplate(self.options["text_template"], self._policy)
        self._code_layout = None
        if self.settings.has_layout and not self.settings.sources:  # Each source has its own.
            from defrag.tokenize.code_layout import CodeLayout  # Most runs need not load this.

            self._code_layout = CodeLayout(self.tokenizer, self.options)
            if self.strategy_cuts:
                raise DefragError(_FRAMES_ARE_NEVER_CUT)

        split = self.options["split"]
        self._wanted_split = None if split == ALL_SPLITS or self.follows_earlier_rules else split
        where_fields = [name.lower() for name in self.where.fields] if self.where else []
        self._is_split_undecided = not split and SPLIT_FIELD not in where_fields

        # An inherited field is optional, since the user has not asked for it in this run.
        asked_for = [field for field in self.fields if field not in self.optional_fields]
        mix_field = Field(READ, self.options["mix"] or "")
        validation_field = Field(CONSTRAINT, self.options["validation_by"] or "")
        self._mix_field = mix_field if mix_field in asked_for else None
        self._validation_field = validation_field if validation_field in asked_for else None

        self._max_record_bytes = MAX_RECORD_BYTES
        if not self.is_auditing:
            self._max_record_bytes = _find_max_record_bytes(self.tokenizer, self.settings)

    def tokenize_block(self, read: LazyBlock, stored: Block | None = None) -> Block:
        """Return the block of tokens for the records that `read` gives.

        `stored` is the block that an earlier run made of them. If it is still valid, it is returned
        as it is or with the fields that it lacks, and the records are not tokenized again.
        """
        read_once = cache(partial(read_by_columns, read, self._max_record_bytes))
        if stored is not None and not self._can_reuse(stored):
            stored = None

        new_columns = {}
        field_faults: dict[int, str] = {}
        for field in self.fields:
            if stored is None or field.column not in stored.summary["fields"]:
                new_columns[field], faults = field.encode(read_once().field_values(field.name))
                field_faults |= faults

        if stored is None:
            rows = read_once()
            records, ids = self.tokenize_records(rows, field_faults)
            block = new_block(rows, records, ids, self.settings.chunk_size, self._list_leniencies())
            if records.frames:
                from defrag.tokenize.code_layout import attach_frames

                block = attach_frames(block, records.frames, rows, self.settings.chunk_size)
        elif field_faults:  # A new field sets further records aside, so the block is made anew.
            return self.tokenize_block(read_once)
        else:
            block = stored

        if self.strategy_cuts and block.summary["example_tokens"]:
            raise DefragError(
                "This strategy cuts documents, but fine-tuning examples are never split. Use "
                "--strategy related (without --exact), best-fit or pad."
            )
        if self.strategy_cuts and "framed_for" in block.summary:
            raise DefragError(_FRAMES_ARE_NEVER_CUT)
        for field, column in new_columns.items():
            if field.use == VECTOR:
                _note_missing_embeddings(block, read_once(), field, column)
        if new_columns:
            block = block.with_fields(new_columns)
        if block.summary["example_tokens"]:
            block = self._add_turns_if_needed(block, read_once)
        for rule_field in filter(None, (self._mix_field, self._validation_field)):
            _tally_field_values(block, rule_field)
        return block

    def tokenize_records(
        self, rows: RecordBlock, field_faults: Mapping[int, str], is_left_out: Array | None = None
    ) -> tuple[TokenizedRecords, list[str | None]]:
        """Return the tokens of one block's records, and the records' ids.

        `field_faults` says, by row, what is wrong with the fields that are stored. A bad record
        raises, unless the options let it be set aside: it is then listed in `bad`, without tokens.

        --too-long does not act on an example that is left out anyway. An audit names those in
        `is_left_out`. By default they are the ones that --min-tokens or --max-tokens will drop.
        """
        ids = rows.document_ids(self.options["id_field"])
        records = self._filter_and_tokenize(rows)

        causes = {} if self.is_auditing else dict(records.misleading)
        for row, cause in field_faults.items():
            if records.filter_statuses is None or records.filter_statuses[row] == 0:
                causes[row] = cause
        records.bad = {row: BadRecord(cause) for row, cause in causes.items()} | records.bad
        for row, record_id in enumerate(ids):
            if record_id and len(record_id) > MAX_ID_CHARACTERS:
                cause = (
                    f"The record's id is longer than the limit of {MAX_ID_CHARACTERS:,} characters."
                )
                records.bad[row] = BadRecord(cause)
                ids[row] = None
        if records.targets is not None:
            if is_left_out is None:
                is_left_out = self._is_outside_token_limits(records.lengths)
            records = examples.fit_to_chunk(
                records,
                self.settings.chunk_size,
                truncate=self.options["too_long"] == "truncate",
                is_exempt=is_left_out & (records.lengths > self.settings.chunk_size),
            )

        for row, problem in sorted(records.bad.items()):
            if not self._may_set_aside(problem):
                raise DefragError(self._explain_bad_record(rows, row, problem))
        self._hash_untokenized_rows(rows, np.array(sorted(records.bad), np.int64), records)
        return records.drop_bad_tokens(), ids

    def with_fallback(self, tokenize_all: Callable[[], T]) -> T:
        """Call `tokenize_all`. If the fast back end makes a mistake, call it again without that."""
        try:
            return tokenize_all()
        except BackendMismatch:
            log.warning(
                "The fast tokenizer gave different ids from the library 'tokenizers', so defrag "
                "is tokenizing everything again with that library."
            )
            self.tokenizer.trusts_fast = False
            return tokenize_all()

    def check_blocks(
        self,
        blocks: Sequence[BlockSummary],
        whole_input: str | None,
        name_input: NameInput,
        scopes: Mapping[str, BlockScope] | None = None,
    ) -> None:
        """Raise for the faults that only several blocks together can show.

        `whole_input` names all the inputs if these blocks are all of them, and is otherwise None.
        It is empty if the caller puts their name before the message itself.
        An option that also applies to other blocks has all of them in `scopes`, and needs an effect
        on only some of those.
        """

        def scope_of(option: str) -> BlockScope:
            return (scopes or {}).get(option, BlockScope(blocks, name_input))

        filled = [block for block in blocks if block["tokens"]]
        shown = {sign for block in blocks for _, _, counts in block["tallies"] for sign in counts}
        inputs = []
        if shown - {signs.DOCUMENT, signs.EXAMPLE}:
            inputs = input_checks.sum_by_input(blocks, name_input)
            self._check_guesses(inputs, shown, are_complete=whole_input is not None)
        if whole_input is None:
            return
        if self.where is not None:
            scope = scope_of("where")
            input_checks.check_where(self.where, input_checks.sum_by_input(*scope), scope.blocks)
        if not filled:
            explanation = self._explain_no_tokens(blocks)
            raise DefragError(f"{whole_input}: {explanation}" if whole_input else explanation)
        for option in self.settings.options_that_need(Need.EXAMPLES):
            if not any(block["fitted_to"] for block in scope_of(option).blocks):
                raise DefragError(
                    f"{format_flag(option)} has no effect on plain documents. It applies only to "
                    "fine-tuning examples, so leave it out."
                )
        if self._code_layout:
            laid_out = scope_of(self._code_layout.option).blocks
            if all(block["example_tokens"] == block["tokens"] for block in laid_out):
                raise DefragError(
                    f"{self._code_layout.flag} has no effect on fine-tuning examples. It applies "
                    "only to plain text, so leave it out."
                )

        # Records from Python have no file names, so --split can only mean their field.
        is_from_python = filled[0]["first_file"] == PYTHON_INPUT_NAME
        if (
            self._wanted_split
            and is_from_python
            and not shown & {signs.HAS_SPLIT, signs.OTHER_SPLIT}
        ):
            raise DefragError(
                f"--split has no effect on records without a field {SPLIT_FIELD!r}. Add that field "
                "to the records, or leave --split out."
            )
        id_field = self.options["id_field"]
        new_blocks = [block for block in scope_of("id_field").blocks if not block["is_repacked"]]
        if id_field and new_blocks and not any(block["has_ids"] for block in new_blocks):
            check_no_absent_fields([id_field])
        has_packed_input = any(block["is_repacked"] for block in blocks)
        for field in self.fields:
            has_value = any(block["fields"][field.column] for block in blocks)
            if not has_value and field not in self.optional_fields:
                check_no_absent_fields([field.name], has_packed_input)
        if self._mix_field is not None:
            has_share_for_rest = any(
                re.match(r"\* *[=@]", share.strip()) for share in self.options["share"]
            )
            input_checks.check_mix(self._mix_field.name, has_share_for_rest, inputs)
        if self._validation_field is not None:
            input_checks.check_validation_field(self._validation_field.name, inputs)

    def _check_guesses(self, inputs: list[InputSigns], shown: set[str], are_complete: bool) -> None:
        """Raise if the inputs, which show these signs, need a choice that the user has not made."""
        if signs.CONVERSATION in shown:
            self.tokenizer.check_chat_files_are_known(has_tools=signs.LISTS_TOOLS in shown)
        input_checks.check_not_templated(inputs, self.tokenizer)
        if self._wanted_split:
            input_checks.check_split_can_be_chosen(self._wanted_split, inputs)
        elif self._is_split_undecided:
            input_checks.check_splits_are_not_mixed(inputs, are_complete)

    def log_notices(
        self, blocks: list[BlockSummary], lines_before: Callable[[int], int]
    ) -> list[str]:
        """Log and return the blocks' notices, each with its count of records and its first place.

        A notice is logged once in the tokenizer's lifetime. `lines_before` gives, for a block's
        position in `blocks`, the number of lines that come before the block in its file.
        """
        messages = []
        for position, block in enumerate(blocks):
            for notice, (_, file, line) in block["notices"].items():
                if notice in self.tokenizer.logged_notices:
                    continue
                self.tokenizer.logged_notices.add(notice)
                entries = [
                    other["notices"][notice] for other in blocks if notice in other["notices"]
                ]
                total = sum(count for count, _, _ in entries)
                place = f"{file}, line {lines_before(position) + line}"
                if total == 1:
                    messages.append(f"{notice} This applies to 1 record, at {place}.")
                else:
                    messages.append(
                        f"{notice} This applies to {total:,} records, first at {place}."
                    )
                log.warning("%s", messages[-1])
        if has_text_beside_examples(blocks):
            for file, message in input_checks.describe_files_of_both_kinds(blocks).items():
                notice = f"{file} holds both kinds of record"
                if notice not in self.tokenizer.logged_notices:
                    self.tokenizer.logged_notices.add(notice)
                    messages.append(message)
                    log.warning("%s", message)
        return messages

    def tokenize_in_memory(
        self,
        parts: Sequence[RecordBlock],
        whole_input: str | None,
        workers: Workers = INLINE_WORKERS,
    ) -> tuple[TokenStore, Buffer]:
        """Tokenize blocks of records without a work folder. `whole_input` is as for `check_blocks`.

        Return the store of the blocks, and a buffer of all their documents that have tokens.
        """
        tasks = [(partial(replace, rows),) for rows in parts]
        blocks = self.with_fallback(lambda: workers.run("tokenizing", self.tokenize_block, tasks))
        summaries = [block.summary for block in blocks]
        if has_frames(summaries):
            raise DefragError(
                "An input was packed with --repo-format or --fim, and only `defrag pack` can lay "
                "it out again. Repack it with that command, or read it as it is with "
                "`PackedDataset`."
            )
        self.check_blocks(
            summaries, whole_input, lambda position, origin: whole_input or "the input"
        )
        self.log_notices(summaries, lambda position: parts[position].lines_before())
        _warn_of_set_aside_records(blocks)
        store = TokenStore(
            build_index(summaries), blocks.__getitem__, self.tokenizer.vocabulary.pieces
        )
        planning_fields = [field for field in self.fields if field.use != KEPT]
        return store, store.buffer(
            store.list_nonempty_documents(range(len(blocks))), [*planning_fields, ID]
        )

    def _add_turns_if_needed(self, block: Block, read: LazyBlock) -> Block:
        """Return a block of examples with their turns, if this run will search for duplicates."""
        seeks_duplicates = self.options["dedupe"] or self.options["validation"] not in (
            None,
            "none",
        )
        if not seeks_duplicates or TURNS in block.table.column_names:
            return block
        if block.summary["is_repacked"]:
            turns = recover_turns(block, self.tokenizer)
        else:
            turns = read_turns(block, read(), self.options["text_field"])
        return Block(block.table.append_column(TURNS, turns), block.summary)

    def _filter_and_tokenize(self, rows: RecordBlock) -> TokenizedRecords:
        """Tokenize the records that pass --split and --where. The others get a status and a hash."""
        reads_split = bool(self._wanted_split or (self._is_split_undecided and not rows.is_packed))
        has_split = reads_split and bool(rows.find_present_fields([SPLIT_FIELD]))
        wanted_split = self._wanted_split if has_split else None
        if len(rows.lines) > 0 and (self.where is not None or wanted_split):
            statuses, filter_signs = self._apply_filters(rows, wanted_split)
            records = self._tokenize_passing_rows(rows, statuses)
            records.signs |= filter_signs
        else:
            records = self._tokenize_rows(rows)
        if has_split:
            records.signs |= note_splits(rows, records.lengths > 0)
        return records

    def _apply_filters(self, rows: RecordBlock, split: str | None) -> tuple[Array, Signs]:
        """Return each record's status, which is 0 if it passes, and the signs of the filters."""
        can_be_filtered = np.ones(len(rows.lines), bool)
        if rows.is_packed:  # A folder has an empty record for each document that it does not hold.
            can_be_filtered = documents.read_integer_lists(rows, TOKENS).lengths > 0
        elif isinstance(rows.records, list):  # A filter must not hide what cannot be read.
            can_be_filtered = np.array(
                [not isinstance(record, BadRecord) for record in rows.records]
            )

        statuses = np.zeros(len(rows.lines), np.uint8)
        masks = {}
        if split:
            masks[signs.OTHER_SPLIT] = can_be_filtered & find_other_splits(rows, split)
            statuses[masks[signs.OTHER_SPLIT]] = Status.FILTERED_OUT
            can_be_filtered = can_be_filtered & ~masks[signs.OTHER_SPLIT]
        if self.where is not None:
            result = self.where.evaluate(rows)
            statuses[can_be_filtered & ~result.is_true] = Status.FILTERED_OUT
            statuses[can_be_filtered & result.is_unknown] = Status.NO_VALUE_TO_FILTER_BY
            masks[signs.WHERE_APPLIED] = can_be_filtered
            masks[signs.WHERE_TRUE] = can_be_filtered & result.is_true
            masks[signs.WHERE_UNKNOWN] = can_be_filtered & result.is_unknown
            for name, has_value in result.has_value.items():
                masks[signs.WHERE_HAS_FIELD + name] = can_be_filtered & has_value
        return statuses, {sign: np.flatnonzero(mask).tolist() for sign, mask in masks.items()}

    def _tokenize_passing_rows(self, rows: RecordBlock, statuses: Array) -> TokenizedRecords:
        """Tokenize the records whose status is 0. The others keep their rows, and are only hashed."""
        kept_rows = np.flatnonzero(statuses == 0).tolist()
        parts = [(kept_rows, self._tokenize_rows(rows.take(kept_rows)))] if kept_rows else []
        records = documents.merge_parts(parts, len(statuses), self.tokenizer.dtype)
        records.filter_statuses = statuses

        self._hash_untokenized_rows(rows, np.flatnonzero(statuses), records)
        return records

    def _hash_untokenized_rows(
        self, rows: RecordBlock, wanted: Array, records: TokenizedRecords
    ) -> None:
        """Give the `wanted` records, which are rejected or bad, a hash by which they can be removed."""
        if len(wanted) == 0 or self.is_auditing:
            return
        # The copy can be written to, which an array that lies in a digest's bytes cannot.
        known = np.zeros(len(rows.lines), DIGEST) if records.hashes is None else records.hashes
        records.hashes = known.copy()
        hasher = RecordHasher(self.tokenizer, self.options["text_field"], self._template)
        records.hashes[wanted] = hasher.hash_rows(rows, wanted)

    def _tokenize_rows(self, rows: RecordBlock) -> TokenizedRecords:
        """Tokenize all of these records, whatever their layouts."""
        if rows.is_packed:
            records = documents.read_packed_documents(rows)
            add_hashes_of_token_ids(records, self.tokenizer)
            return records
        if self.options["text_template"]:
            return self._tokenize_layout(rows, RecordLayout("text", ()))
        layouts = group_rows_by_layout(rows, self.options["text_field"])
        dtype = self.tokenizer.dtype
        return documents.tokenize_by_layout(rows, layouts, self._tokenize_layout, dtype)

    def _tokenize_layout(self, rows: RecordBlock, layout: RecordLayout) -> TokenizedRecords:
        """Turn records of one layout into finished documents, with their BOS, EOS and hash."""
        records = self._convert(rows, layout).drop_bad_tokens()
        records.tokens = records.tokens.astype(self.tokenizer.dtype, copy=False)
        if layout.rivals and not self.is_auditing:
            check_rival_fields(rows, layout, records, self.tokenizer)
        if layout.kind in ("tokens", "labelled"):
            if not (self.is_auditing or self.options["rows"] or rows.verbatim):
                documents.check_not_already_chunked(rows, records, self.tokenizer.eos_id)
            add_hashes_of_token_ids(records, self.tokenizer)
        # Conversations end as their template does, and labelled ids and ready chunks as they came.
        # A code layout has added the BOS and the EOS itself.
        is_finished = rows.verbatim or (layout.kind == "text" and self._code_layout is not None)
        if layout.kind in ("text", "tokens", "completion") and not is_finished:
            records = self._policy.add_bos_and_eos(records, from_ids=layout.kind == "tokens")

        if signs.TEMPLATED in records.signs:
            records.notices[_KEPT_AS_TEXT] = list(records.signs[signs.TEMPLATED])
        if records.targets is not None:
            # No token comes before an example's first, so nothing can predict it.
            records.targets[records.offsets[:-1][records.lengths > 0]] = False
        are_examples = records.targets is not None
        records.misleading |= find_flagged_records(rows, are_examples, layout.fields)
        return records

    def _convert(self, rows: RecordBlock, layout: RecordLayout) -> TokenizedRecords:
        """Call the function that makes tokens of the records of this layout."""
        if self._template is not None:
            return self._template.tokenize(rows)
        if layout.kind == "unclear":
            first_field, second_field = layout.fields
            raise DefragError(
                f"{rows.describe_location(0)}: Both {first_field!r} and {second_field!r} could be "
                "the text. Choose one of these fields with --text-field."
            )
        if layout.kind == "tokens" and self._code_layout is not None:
            raise DefragError(
                f"{rows.describe_location(0)}: This record has token ids, but "
                f"{self._code_layout.flag} needs text. Pack it without that option."
            )
        if layout.kind == "text":
            max_bytes = self._max_record_bytes
            if self._code_layout is not None:
                return self._code_layout.tokenize(rows, layout.fields[0], max_bytes)
            return documents.tokenize_texts(rows, layout.fields[0], self._policy, max_bytes)
        if layout.kind == "tokens":
            return documents.read_token_ids(rows, layout.fields[0], self.tokenizer)
        if layout.kind == "labelled":
            return examples.read_labelled_ids(rows, layout.fields, self.tokenizer)
        if layout.kind == "completion":
            return examples.tokenize_completions(rows, layout.fields, self._policy)
        if layout.kind == "conversation":
            return examples.tokenize_conversations(rows, layout.fields, self._policy)
        records = TokenizedRecords.empty(len(rows.lines))
        if layout.kind == "refused":
            records.bad = dict.fromkeys(range(len(rows.lines)), BadRecord(layout.remark))
        return records

    def _is_outside_token_limits(self, lengths: Array) -> Array:
        """Return which of these lengths the select stage rejects for --min-tokens or --max-tokens."""
        fewest = float(self.options["min_tokens"] or 0)
        most = float(self.options["max_tokens"] or np.inf)
        return np.asarray((lengths < fewest) | (lengths > most))

    def _may_set_aside(self, problem: BadRecord) -> bool:
        """Return whether the options let the run go on without this bad record."""
        # Which documents a folder has must not depend on --memory.
        if problem.reason == EXCEEDS_MEMORY:
            return False
        if problem.reason == examples.TOO_LONG:
            return self.options["too_long"] == "skip"
        if problem.reason == documents.HELD_IN_PART and self.is_auditing:
            return True
        return self.options["on_error"] == "skip"

    def _explain_bad_record(self, rows: RecordBlock, row: int, problem: BadRecord) -> str:
        """Return the message for a bad record that stops the run."""
        message = f"{rows.describe_location(row)}: {problem.cause}{rows.hint}"
        can_be_skipped = problem.reason not in (EXCEEDS_MEMORY, examples.TOO_LONG)
        if self.is_auditing or not can_be_skipped or "--on-error" in problem.cause:
            return message
        return f"{message} To set such records aside and continue, pass --on-error skip."

    def _list_leniencies(self) -> list[str]:
        """Return the options and stored fields that decide which records are set aside or truncated."""
        columns = sorted(field.column for field in self.fields)
        token_limits = f"{self.options['min_tokens']} to {self.options['max_tokens']} tokens"
        return [self.options["on_error"], self.options["too_long"], token_limits, *columns]

    def _can_reuse(self, stored: Block) -> bool:
        """Return whether a block from an earlier run has the tokens that this run would give it."""
        chunk_sizes = {stored.summary["fitted_to"], stored.summary.get("framed_for")}
        fits_chunk_size = chunk_sizes <= {None, self.settings.chunk_size}
        drops_the_same = stored.summary["allowed_by"] in ([], self._list_leniencies())
        return fits_chunk_size and drops_the_same

    def _explain_no_tokens(self, blocks: Sequence[BlockSummary]) -> str:
        ledger = sum_ledgers(block["ledger"] for block in blocks)
        if ledger["records_set_aside"]:
            counts = ledger["records_set_aside"].items()
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts)
            return (
                f"After the bad records were set aside ({reasons}), no document is left. Run "
                "without --on-error skip or --too-long skip to see what is wrong with the first "
                "one."
            )
        if not ledger["records"]:
            return "There are no documents in this input."
        is_other_split = (
            signs.OTHER_SPLIT in counts for b in blocks for _, _, counts in b["tallies"]
        )
        if any(is_other_split) and not self.where:
            return (
                f"Nothing is left to pack, because no document has {self._wanted_split!r} in the "
                f"field {SPLIT_FIELD!r}. Check the value of --split."
            )
        if self.where:
            return (
                "Nothing is left to pack, because no document passes --where. Check the condition."
            )
        return "There is nothing to pack, because every document is empty."


def has_text_beside_examples(blocks: Sequence[BlockSummary]) -> bool:
    """Return whether these blocks hold both plain text and fine-tuning examples."""
    example_tokens = sum(block["example_tokens"] for block in blocks)
    return 0 < example_tokens < sum(block["tokens"] for block in blocks)


def has_frames(blocks: Sequence[BlockSummary]) -> bool:
    """Return whether some documents of these blocks have a frame."""
    return any("framed_for" in block for block in blocks)


def new_block(
    rows: RecordBlock,
    records: TokenizedRecords,
    ids: list[str | None],
    chunk_size: int,
    leniencies: list[str],
) -> Block:
    """Build the block of some tokenized records: a table with a row for each, and a summary.

    `leniencies` are the options under which records may have been set aside, truncated or left
    longer than a chunk. If any record was, the block is valid only for a run with the same ones.
    """
    columns = {
        "tokens": lists_to_arrow(records.tokens, records.offsets),
        "id": strings_to_arrow(ids),
        "line": numbers_to_arrow(np.asarray(rows.lines, np.int64)),
        CONTENT_HASH: records.hashes_to_arrow(),
    }
    if records.targets is not None:
        columns["targets"] = lists_to_arrow(records.targets.view(np.uint8), records.offsets)
    if rows.origins is not None:
        columns["origin"] = numbers_to_arrow(np.asarray(rows.origins, np.int64))
    if records.bad:
        entries: list[str | None] = [None] * len(ids)
        for row, problem in sorted(records.bad.items()):
            entries[row] = _describe_set_aside_record(rows, row, ids[row], problem)
        columns["set aside"] = strings_to_arrow(entries)

    notices = {}
    for notice, noted_rows in (rows.notices | records.notices).items():
        good_rows = [row for row in noted_rows if row not in records.bad]
        if good_rows:
            first_row = min(good_rows)
            notices[notice] = (len(good_rows), rows.file_of(first_row), int(rows.lines[first_row]))

    lengths = records.lengths
    truncated = np.zeros(0) if records.truncated_tokens is None else records.truncated_tokens
    if truncated.any():
        columns["truncated"] = numbers_to_arrow(truncated)
    is_example = records.is_example
    exceeds_chunk = (lengths[is_example] > chunk_size).any()
    set_aside = [(problem.reason, problem.tokens) for problem in records.bad.values()]
    summary = BlockSummary(
        ledger=ledger_of_records(lengths, set_aside, truncated, records.control_token_records),
        tokens=int(lengths.sum()),
        example_tokens=int(lengths[is_example].sum()),
        fitted_to=None if records.targets is None else chunk_size,
        fields={},
        is_repacked=rows.is_packed,
        has_ids=any(ids),
        notices=notices,
        allowed_by=leniencies if set_aside or truncated.any() or exceeds_chunk else [],
        first_file=rows.files if isinstance(rows.files, str) else next(iter(rows.files), ""),
        input_bytes=rows.input_bytes,
        line_count=rows.line_count,
        tallies=[(origin, file, {}) for origin, file in _name_files_by_origin(rows).items()],
    )
    if records.filter_statuses is not None:
        columns["filtered"] = numbers_to_arrow(records.filter_statuses)
        summary["field_names"] = rows.field_names()[:_MAX_FIELDS_SHOWN]
    block = Block(pa.table(columns), summary)
    _tally(block, signs.DOCUMENT, np.flatnonzero(lengths))
    _tally(block, signs.EXAMPLE, np.flatnonzero(is_example))
    for sign, noted_rows in records.signs.items():
        _tally(block, sign, np.array(noted_rows, np.int64))
    return block


def _name_files_by_origin(rows: RecordBlock) -> dict[int, str]:
    """Return the files that the block's tallies are kept for."""
    if rows.origins is not None and not rows.is_packed:
        origins, first_rows = np.unique(rows.origins, return_index=True)
        return dict(zip(origins.tolist(), map(rows.file_of, first_rows), strict=True))
    return {0: rows.files if isinstance(rows.files, str) else ""}


def _tally(block: Block, sign: str, rows: Array) -> None:
    """Enter in the block's summary how many records of each file show a sign, given their rows."""
    origins = np.zeros_like(rows) if block.summary["is_repacked"] else block.origins()[rows]
    count_by_origin = dict(enumerate(np.bincount(origins).tolist()))
    for origin, _, counts in block.summary["tallies"]:
        if count_by_origin.get(origin):
            counts[sign] = count_by_origin[origin]


def _tally_field_values(block: Block, field: Field) -> None:
    """Enter in the block's summary how many documents have a value in one of its stored fields."""
    rows = np.flatnonzero(np.diff(block.offsets))
    has_value = [canonicalize(value) is not None for value in block.values(field, rows)]
    _tally(block, signs.HAS_FIELD + field.name, rows[np.array(has_value, bool)])


def _describe_set_aside_record(
    rows: RecordBlock, row: int, record_id: str | None, problem: BadRecord
) -> str:
    """Return, as JSON, the part of a record's entry in the set-aside file that is known here."""
    record = None
    if not problem.cause.startswith(TOO_LARGE) and not rows.is_packed:
        record = rows.record_at(row)
    entry = {
        "file": rows.file_of(row),
        "id": record_id,
        "reason": problem.reason,
        "cause": problem.cause,
        "record": record.raw if isinstance(record, BadRecord) else record,
    }
    return json.dumps(entry, default=str)


def _find_max_record_bytes(tokenizer: Tokenizer, settings: Settings) -> int:
    """Return the size of the longest record that a worker can tokenize within --memory."""
    memory = parse_size("--memory", settings.options["memory"])
    spare_memory = max(memory - _WORKER_BASE_BYTES, _WORKER_BASE_BYTES // 2)
    cost = _MEMORY_PER_TEXT_BYTE if tokenizer.definition else _MEMORY_PER_TEXT_BYTE_WITH_BYTES
    return min(int(spare_memory / cost), MAX_RECORD_BYTES)


def _note_missing_embeddings(
    block: Block, rows: RecordBlock, field: Field, column: pa.Array
) -> None:
    """Add a notice to the block's summary if some of its documents have a null in `column`."""
    has_tokens = np.diff(block.offsets) > 0
    missing = np.flatnonzero(np.array(column.is_null()) & has_tokens)
    if len(missing) > 0:
        notice = (
            f"A document with no embedding in the field {field.name!r} is treated as unrelated to "
            "all others."
        )
        first_line = int(rows.lines[missing[0]])
        block.summary["notices"][notice] = (len(missing), rows.file_of(missing[0]), first_line)


def _warn_of_set_aside_records(blocks: Sequence[Block]) -> None:
    """Log how many records were set aside, for a caller who gets no file that lists them."""
    entries = []
    for block in blocks:
        if block.summary["ledger"]["records_set_aside"]:
            entries += [entry for entry in block.table["set aside"].to_pylist() if entry]
    if entries:
        first_cause = json.loads(entries[0])["cause"]
        log.warning(
            "%d records were skipped because they cannot be used. The first has this problem: %s",
            len(entries),
            first_cause,
        )


# The tokenize stage of `pack`


class Tokenized(NamedTuple):
    """The result of the tokenize stage."""

    table: DocumentTable
    #: The type of each stored field's column, over all blocks.
    field_types: dict[str, FieldType | None]
    #: The positions of the blocks in which a bad record was set aside.
    blocks_with_bad_records: list[int]
    #: The warnings from reading and tokenizing, for the report.
    notes: list[str]
    #: The checksum of the tokenizer's file in the staged folder, by its name.
    files: dict[str, Checksum]


def tokenize(
    sources: Sequence[Source],
    block_tokenizer: BlockTokenizer,
    will_retrieve: bool,
    work: WorkFolders,
    workers: Workers,
    by_source: "SourceTokenizers | None" = None,
) -> Tokenized:
    """Tokenize all sources into `work.tokens`, on the workers.

    While it waits for them, this process loads what planning will need, which is more if the
    strategy `will_retrieve`. A run that has named sources passes their tokenizers in `by_source`.
    """
    tokenizer = block_tokenizer.tokenizer
    files = save_tokenizer(tokenizer, work.staged)
    block_files = _BlockFiles(block_tokenizer, work.tokens, work.staged)
    entries = [list_entries(source) for source in sources]
    source_keys = []
    files_by_source = []
    for source, of_source in zip(sources, entries, strict=True):
        name = source.source_name
        depends_on = [of_source, by_source.describe_blocks(name)] if by_source else of_source
        source_keys.append(int(compute_digest(depends_on)[:15], 16))
        if by_source:
            files_by_source.append(
                replace(
                    block_files,
                    block_tokenizer=by_source.tokenizers[name],
                    add_columns=by_source.columns[name],
                )
            )
        else:
            files_by_source.append(block_files)

    def load_what_planning_needs() -> None:
        start_numba()
        if will_retrieve and workers.one_process:
            get_character_table()
            block_files.load_pieces()

    def tokenize_everything() -> dict[tuple[int, int], BlockSummary]:
        is_fast = block_files.is_fast_trusted() and tokenizer.trusts_fast
        block_files.folder_of(is_fast).mkdir(exist_ok=True)
        total_bytes = sum(source.size for source in sources)
        progress = (total_bytes, _count_bytes_done(block_files.folder_of(is_fast)))
        with distribute_blocks(sources, workers, work.shards) as shares:
            tasks = [
                (files_by_source[source], is_fast, source, source_keys[source], share)
                for source, share in shares
            ]
            results = workers.run(
                "tokenizing", _tokenize_share, tasks, "B", progress, load_what_planning_needs
            )
        return dict(sorted(block for result in results for block in result.items()))

    blocks = block_tokenizer.with_fallback(tokenize_everything)
    summaries = list(blocks.values())
    source_numbers = [source for source, _ in blocks]

    def name_input(position: int, origin: int) -> str:
        source = sources[source_numbers[position]]
        return source.members[origin].name if isinstance(source, FileBundle) else source.name

    if by_source:
        names = [sources[number].source_name for number in source_numbers]
        by_source.check_blocks(summaries, names, name_input)
    else:
        block_tokenizer.check_blocks(summaries, describe_sources(sources), name_input)
    index = _index_blocks(blocks, source_keys, [len(of_source) for of_source in entries])
    save_array(work.tokens / _INDEX_FILE, index)
    save_json(work.tokens / _INPUTS_FILE, [entry for of_source in entries for entry in of_source])

    table = DocumentTable(
        open_store=block_files.open_store,
        load_inputs=_SavedInputs(work.tokens / _INPUTS_FILE).load,
        block_count=len(summaries),
        record_count=sum(summary["ledger"]["records"] for summary in summaries),
        token_bytes=sum(summary["tokens"] for summary in summaries) * tokenizer.dtype.itemsize,
        token_dtype=tokenizer.dtype,
        eos_id=tokenizer.eos_id,
        has_targets=any(summary["example_tokens"] for summary in summaries),
        has_text_beside_examples=has_text_beside_examples(summaries),
        bos_id=tokenizer.bos_id,
        has_frames=has_frames(summaries),
    )
    notes = block_tokenizer.log_notices(
        summaries, lambda position: int(index["first_line"][position])
    )
    return Tokenized(
        table=table,
        field_types=merge_field_types(summary["fields"] for summary in summaries),
        blocks_with_bad_records=[
            position
            for position, summary in enumerate(summaries)
            if summary["ledger"]["records_set_aside"]
        ],
        notes=notes,
        files=files,
    )


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> dict[str, Checksum]:
    """Write tokenizer.json into a folder and return its checksum. `bytes` needs no such file."""
    if tokenizer.definition is None:
        return {}
    with open_atomic(folder / TOKENIZER) as file:
        file.write(tokenizer.definition.encode())
    return {TOKENIZER: compute_checksum(folder / TOKENIZER)}


@dataclass(frozen=True)
class _BlockFiles:
    """The blocks on disk, together with the tokenizer that makes them. Tasks are sent this."""

    block_tokenizer: BlockTokenizer
    folder: Path
    #: The folder that holds the tokenizer's file.
    tokenizer_folder: Path
    #: Completes each block before it is saved.
    add_columns: Callable[[Block], Block] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer is megabytes in size, so another process reads it from disk, once.
        block_tokenizer = self.block_tokenizer
        tokenizer = block_tokenizer.tokenizer
        # A worker may be in another folder, so it gets the chat settings with their absolute path.
        identity = json.dumps(tokenizer.identity() | {"chat": tokenizer.chat})
        arguments = (
            block_tokenizer.settings,
            block_tokenizer.fields,
            block_tokenizer.strategy_cuts,
            block_tokenizer.optional_fields,
        )
        return _unpickle_block_files, (
            self.folder,
            self.tokenizer_folder,
            identity,
            self.add_columns,
            arguments,
        )

    def folder_of(self, is_fast: bool) -> Path:
        """Return the folder for the blocks of the fast tokenizer back end, or of `tokenizers`."""
        return self.folder / ("fast" if is_fast else "reference")

    def is_fast_trusted(self) -> bool:
        """Return False once any process or earlier run has fallen back to `tokenizers`."""
        return not self.folder_of(is_fast=False).exists()

    def path_of(self, is_fast: bool, source_key: int, number: int) -> Path:
        return self.folder_of(is_fast) / f"{source_key}-{number}.arrow"

    def load_pieces(self) -> Sequence[bytes]:
        """Return the bytes that each token id stands for. The vocabulary caches them."""
        return self.block_tokenizer.tokenizer.vocabulary.pieces

    def open_store(self, prefetch: bool) -> TokenStore:
        """Open the finished blocks for one task."""
        index = load_array(self.folder / _INDEX_FILE)
        is_fast = self.is_fast_trusted()

        @functools.lru_cache(maxsize=1)  # A task asks for one block several times in a row.
        def open_block(position: int) -> Block:
            path = self.path_of(is_fast, index["source"][position], index["number"][position])
            return Block.open(path, prefetch)

        return TokenStore(index, open_block, self.load_pieces())


@dataclass
class _SavedInputs:
    """The manifest's entries for the inputs. They can be many, so tasks read them from a file."""

    path: Path
    _entries: list[InputEntry] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavedInputs, (self.path,)

    def load(self) -> list[InputEntry]:
        if self._entries is None:
            self._entries = load_json(self.path)
        if self._entries is None:
            raise DefragError(
                f"{self.path}: This work file was damaged during the run. Run the command again."
            )
        return self._entries


def _unpickle_block_files(
    folder: Path,
    tokenizer_folder: Path,
    identity: str,
    add_columns: Callable[[Block], Block] | None,
    arguments: tuple[Settings, Sequence[Field], bool, Sequence[Field]],
) -> _BlockFiles:
    tokenizer = _load_tokenizer_once(tokenizer_folder, identity)
    return _BlockFiles(BlockTokenizer(tokenizer, *arguments), folder, tokenizer_folder, add_columns)


@functools.lru_cache(maxsize=2)
def _load_tokenizer_once(folder: Path, identity: str) -> Tokenizer:
    return load_stored_tokenizer(folder, json.loads(identity))


def _tokenize_share(
    block_files: _BlockFiles, is_fast: bool, source: int, source_key: int, share: NumberedBlocks
) -> dict[tuple[int, int], BlockSummary]:
    """Tokenize and save one task's share of a source's blocks, unless an earlier run has done so.

    Returns their summaries, by the number of the source and the number of the block in it.
    """
    block_tokenizer = block_files.block_tokenizer
    if not is_fast:
        block_tokenizer.tokenizer.trusts_fast = False
    summaries = {}
    for number, read_records in share:
        if is_fast != block_files.is_fast_trusted():
            raise BackendMismatch
        path = block_files.path_of(is_fast, source_key, number)
        saved_block = Block.open(path) if path.exists() else None
        block = block_tokenizer.tokenize_block(read_records, saved_block)
        if block_files.add_columns:
            block = block_files.add_columns(block)
        if block is not saved_block:
            block.save(path)
        summaries[source, number] = block.summary
    return summaries


def _index_blocks(
    blocks: dict[tuple[int, int], BlockSummary], source_keys: list[int], input_counts: list[int]
) -> Array:
    """Return the token store's index, from the blocks' summaries by source and number, in order.

    Each source has a key that names its files, and a count of its entries in the manifest.
    """
    index = build_index(list(blocks.values()))
    sources, numbers = np.array(list(blocks)).T
    lines_before = lengths_to_offsets([summary["line_count"] for summary in blocks.values()])[:-1]
    first_block_of_source = np.searchsorted(sources, sources)
    index["first_line"] = lines_before - lines_before[first_block_of_source]
    index["input"] = lengths_to_offsets(input_counts)[sources]
    index["source"] = np.array(source_keys)[sources]
    index["number"] = numbers
    return index


def _count_bytes_done(folder: Path) -> Callable[[], int]:
    """Return a function that tells the progress bar how much input the saved blocks stand for."""
    input_bytes: dict[Path, int] = {}

    def count() -> int:
        for path in set(folder.glob("*.arrow")) - input_bytes.keys():
            input_bytes[path] = Block.open(path).summary["input_bytes"]
        return sum(input_bytes.values())

    return count
