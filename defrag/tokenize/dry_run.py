"""The `BlockTokenizer` of the dry run, which also counts the tokens that a block does not store.

`pack` never tokenizes a record that --where or --split rejects, but the dry run reports how many
tokens such records have. And if it reads only a sample, the absence of something is no proof.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from defrag.documents.table import Block, BlockSummary, Status
from defrag.read.records import LazyBlock, RecordBlock
from defrag.read.splits import ALL_SPLITS
from defrag.support.arrays import Array, arrow_to_numpy, numbers_to_arrow
from defrag.support.errors import DefragError
from defrag.tokenize.blocks import BlockScope, BlockTokenizer
from defrag.tokenize.input_checks import NameInput

#: A block has a column of this name and a reason, for each reason why it lacks some tokens.
_UNSTORED = "unstored "


class DryRunTokenizer(BlockTokenizer):
    """Tokenizes as another `BlockTokenizer` does. It must run on threads of this process."""

    def __init__(self, original: BlockTokenizer, is_sample: Callable[[], bool]) -> None:
        """`is_sample` says, once all blocks are read, whether the input has further records."""
        super().__init__(*(getattr(original, field.name) for field in fields(original)))
        self._is_sample = is_sample
        #: What would stop the run unless the records beyond the sample supply it.
        self.shortfalls: list[DefragError] = []
        #: Why the rejected records of some blocks could not be counted.
        self.counting_errors: list[DefragError] = []
        # Rejected records may well be unreadable, which is no reason to stop.
        too_long = "truncate" if self.options["too_long"] == "truncate" else "skip"
        lenient = self.settings.with_options(
            where=None, split=ALL_SPLITS, on_error="skip", too_long=too_long
        )
        self._lenient = replace(original, settings=lenient, is_auditing=True)

    def tokenize_block(self, read: LazyBlock, stored: Block | None = None) -> Block:
        """Return the usual block, with the columns that `count_unstored_tokens` reads."""
        block = super().tokenize_block(read)
        filter_statuses = np.zeros(len(block.table), np.uint8)
        if "filtered" in block.table.column_names:
            filter_statuses = arrow_to_numpy(block.table["filtered"])
        # The block's ledger counts the tokens of long examples, but not for each record.
        may_lack_tokens = (filter_statuses > 0) | bool(block.summary["ledger"]["tokens_left_out"])
        if not may_lack_tokens.any():
            return block

        records = read()
        counts: dict[str, Array] = defaultdict(lambda: np.zeros(len(block.table), np.int64))
        for status in np.unique(filter_statuses[may_lack_tokens]).tolist():
            rows = np.flatnonzero(filter_statuses == status)
            lengths, lost_tokens = self._measure(records.take(rows.tolist()))
            if status == Status.SELECTED:
                for reason, tokens in lost_tokens.items():
                    counts[reason][rows] = tokens
            else:
                counts[Status(status).reason][rows] = lengths + sum(lost_tokens.values())
        table = block.table
        for reason, tokens in counts.items():
            table = table.append_column(_UNSTORED + reason, numbers_to_arrow(tokens))
        return Block(table, block.summary)

    def _measure(self, rows: RecordBlock) -> tuple[Array, dict[str, Array]]:
        """Return the tokens that each record would keep, and by reason those that it would lose."""
        no_tokens = np.zeros(len(rows.lines), np.int64)
        try:
            records, _ = self._lenient.tokenize_records(rows, {})
        except DefragError as error:
            self.counting_errors.append(error)
            return no_tokens, {}
        lost_tokens: dict[str, Array] = defaultdict(no_tokens.copy)
        if records.truncated_tokens is not None:
            lost_tokens["truncated"] = records.truncated_tokens
        for row, problem in records.bad.items():
            lost_tokens[problem.reason][row] = problem.tokens
        return records.lengths, lost_tokens

    def check_blocks(
        self,
        blocks: Sequence[BlockSummary],
        whole_input: str | None,
        name_input: NameInput,
        scopes: Mapping[str, BlockScope] | None = None,
    ) -> None:
        """Make the usual checks. In a sample, raise only for a fault that any part can show."""
        try:
            super().check_blocks(blocks, whole_input, name_input, scopes)
        except DefragError as error:
            if (
                not blocks
                or not self._is_sample()
                or self._shows_in_part(error, blocks, name_input)
            ):
                raise
            self.shortfalls.append(error)

    def _shows_in_part(
        self, error: DefragError, blocks: Sequence[BlockSummary], name_input: NameInput
    ) -> bool:
        """Return whether the checks for a part of an input, such as a stream makes, give this error."""
        try:
            super().check_blocks(blocks, None, name_input)
        except DefragError as error_in_part:
            return error_in_part.args == error.args
        return False

    def log_notices(
        self, blocks: list[BlockSummary], lines_before: Callable[[int], int]
    ) -> list[str]:
        """Log the usual notices, except for a sample, in which their counts and lines would be wrong."""
        if self._is_sample():
            return []
        return super().log_notices(blocks, lines_before)


def count_unstored_tokens(block: Block) -> dict[str, Array]:
    """Return, by the reason for it, how many of each record's tokens a dry run's block lacks."""
    return {
        name.removeprefix(_UNSTORED): arrow_to_numpy(block.table[name])
        for name in block.table.column_names
        if name.startswith(_UNSTORED)
    }
