"""The one way from records to blocks of tokens, with its checks and its fallback."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from .._documents.buffer import Buffer
from .._documents.fields import ID, KEPT, Field
from .._documents.ledger import summed
from .._options.options import TokenizeOptions
from .._read.columns import field_values, refuse_absent
from .._read.rows import LazyRows, Rows
from .._support.errors import DefragError, log
from .records import tokenize_rows
from .store import Block, BlockSummary, Store, index_of
from .tokenizer import BackendMismatch, Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Tokenizer
    options: TokenizeOptions
    chunk_size: int
    #: The record fields that are stored beside the tokens.
    fields: Sequence[Field] = ()
    #: Whether the strategy cuts documents, which a fine-tuning example forbids.
    cuts: bool = False
    #: Those of the fields that all records may lack.
    optional: Sequence[Field] = ()

    @property
    def required(self) -> list[str]:
        names = [field.name for field in self.fields if field not in self.optional]
        return list(filter(None, [*names, self.options["id_field"]]))

    def block(self, read: LazyRows, stored: Block | None = None) -> Block:
        """The block of these records. One `stored` by an earlier run gives all that still holds."""
        block, rows, size, options = stored, cache(read), self.chunk_size, self.options
        stored_fields = sorted(field.column for field in self.fields)
        allowing = [options["on_error"], options["too_long"], *stored_fields]
        if block and block.summary["fitted_to"] not in (None, size):
            block = None
        if block and block.summary["allowed_by"] not in ([], allowing):
            block = None
        columns, faults = {}, dict[int, str]()
        for field in self.fields:
            if not block or field.column not in block.summary["fields"]:
                columns[field], own = field.stored(field_values(rows(), field.name))
                faults |= own
        if block and faults:
            return self.block(rows)
        if not block:
            found = tokenize_rows(rows(), self.tokenizer, options, size, faults)
            block = Block.of(rows(), *found, size, allowing)
        if block.summary["fitted_to"] and block.summary["tokens"] and self.cuts:
            advice = "use related without --exact, best-fit or pad"
            raise DefragError(f"fine-tuning examples are never split: {advice}")
        return block.with_fields(columns) if columns else block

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
        if not kinds:
            ledger = summed(block["ledger"] for block in blocks)
            problem = "every document is empty" if ledger["records"] else "no documents"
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
