"""The one way from records to blocks of tokens, with its checks and its fallback."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from .._documents.buffer import Buffer
from .._documents.ledger import summed
from .._options.options import TokenizeOptions
from .._read.columns import refuse_absent
from .._read.rows import LazyRows, Rows
from .._support.arrays import Array
from .._support.errors import DefragError, log
from .block import Block, BlockSummary, buffer_of
from .records import tokenize_rows
from .tokenizer import BackendMismatch, Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Tokenizer
    options: TokenizeOptions
    chunk_size: int
    #: The record fields that are kept beside the tokens.
    fields: Sequence[str] = ()
    #: Whether the strategy cuts documents, which a fine-tuning example forbids.
    cuts: bool = False
    #: Further fields, which all records may lack.
    optional: Sequence[str] = ()
    #: Those of the fields that are stored with each span.
    in_spans: Sequence[str] = ()

    @property
    def _stored(self) -> list[str]:
        return list(dict.fromkeys([*self.fields, *self.optional]))

    def block(self, read: LazyRows, fast: bool, stored: Block | None = None) -> Block:
        """The block of these records. One `stored` by an earlier run gives all that still holds."""
        block, rows, size = stored, cache(read), self.chunk_size
        allowing: list[str] = [self.options["on_error"], self.options["too_long"]]
        if (
            block is None
            or block.summary["fitted_to"] not in (None, size)
            or block.summary["allowed_by"] not in ([], allowing)
        ):
            found = tokenize_rows(rows(), self.tokenizer, self.options, size, fast)
            block = Block.of(rows(), *found, size, allowing)
        if block.summary["fitted_to"] and block.summary["tokens"] and self.cuts:
            advice = "use related without --exact, best-fit or pad"
            raise DefragError(f"fine-tuning examples are never split: {advice}")
        if missing := [name for name in self._stored if name not in block.summary["fields"]]:
            block = block.with_fields(rows(), missing, self.in_spans)
        return block

    def with_fallback(self, tokenize_all: Callable[[bool], T], fast: bool = True) -> T:
        """tokenize_all(fast); after one mistake of the fast back end, all again without it."""
        try:
            return tokenize_all(fast)
        except BackendMismatch:
            problem = "the fast tokenizer disagreed with 'tokenizers'"
            log.warning("%s; tokenizing everything again", problem)
            self.tokenizer.distrust_fast()
            return tokenize_all(False)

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
        if (id_field := self.options["id_field"]) and not any(
            b["has_ids"] and not b["is_repacked"] for b in blocks
        ):
            refuse_absent([id_field])
        absent = (name for name in self.fields if not any(b["fields"][name] for b in blocks))
        refuse_absent(absent, any(block["is_repacked"] for block in blocks))

    def notices(
        self, blocks: Sequence[BlockSummary], lines_before: Callable[[int], int]
    ) -> list[str]:
        """Each is logged once for the tokenizer's lifetime, with its count and its first place."""
        found = []
        for notice in dict.fromkeys(notice for block in blocks for notice in block["notices"]):
            own = [
                (n, *b["notices"][notice]) for n, b in enumerate(blocks) if notice in b["notices"]
            ]
            if notice not in self.tokenizer.said:
                self.tokenizer.said.add(notice)
                (first, _, file, line), count = own[0], sum(entry[1] for entry in own)
                found.append(
                    f"{notice}: {count:,} records, first at {file}, line {lines_before(first) + line}"
                )
                log.warning("%s", found[-1])
        return found

    def in_memory(
        self, parts: Sequence[Rows], whole_input: str | None, docs: Array | None = None
    ) -> tuple[Buffer, list[str | None]]:
        """The documents that have tokens, and their ids. `docs` numbers the records."""
        blocks = self.with_fallback(
            lambda fast: [self.block(partial(replace, rows), fast) for rows in parts]
        )
        self.check([block.summary for block in blocks], whole_input)
        self.notices(
            [block.summary for block in blocks], lambda number: parts[number].lines_before()
        )
        aside = [b.table["set aside"] for b in blocks if b.summary["ledger"]["records_set_aside"]]
        if entries := [entry for column in aside for entry in column.to_pylist() if entry]:
            cause = json.loads(entries[0])["cause"]
            log.warning("%d records were skipped; the first: %s", len(entries), cause)
        (kept,) = np.nonzero(np.concatenate([np.diff(block.offsets) for block in blocks]))
        filled = [(b, np.flatnonzero(np.diff(b.offsets))) for b in blocks if b.summary["tokens"]]
        numbers, pieces = kept if docs is None else docs[kept], self.tokenizer.vocabulary.pieces
        ids = [name for block in blocks for name in block.table["id"].to_pylist()]
        return buffer_of(filled, numbers, pieces, self._stored), [ids[row] for row in kept]
