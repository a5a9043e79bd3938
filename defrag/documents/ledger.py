"""The ledger says where every record and every token went, and it must balance.

    tokens in + tokens repeated = tokens placed + tokens left out

The ledger of a packed folder is a sum over the document table (see `table.py`). `remove` and
`shuffle` derive a new ledger from existing ones with the functions here.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import Annotated, Any, NotRequired, TypedDict, cast, get_type_hints

import numpy as np

from defrag.support.arrays import Array


class Status(IntEnum):
    """Whether a record is packed and, if it is not, the reason why."""

    SELECTED = 0
    #: The record is empty, or it was set aside because it could not be read.
    NO_TOKENS = 1
    #: `defrag remove` took the document out of an earlier folder, so it stays out.
    REMOVED = 2
    # All further statuses mean that a rule of this run dropped the record.
    FILTERED_OUT = 3
    NO_VALUE_TO_FILTER_BY = 4
    TOO_SHORT = 5
    TOO_LONG = 6
    CONTAMINATED = 7
    DUPLICATE = 8
    NOT_IN_THE_MIX = 9
    NOT_DRAWN = 10

    @property
    def reason(self) -> str:
        """The words under which the ledger counts records that have this status."""
        if self is Status.TOO_LONG:
            return "over --max-tokens"
        return self.name.lower().replace("_", " ")


#: A folder lists the records with these statuses in left-out.parquet. Removed documents are not
#: listed, because the folder must keep no trace of them.
DROPPED_BY_A_RULE = [status for status in Status if status > Status.REMOVED]


class Ledger(TypedDict):
    """The counts of records and tokens that a packed folder answers for."""

    records: Annotated[int, "The number of records that were read."]
    empty_documents: Annotated[int, "The number of records that have no tokens."]
    records_set_aside: Annotated[dict[str, int], "The number of bad records, by reason."]
    records_left_out: NotRequired[
        Annotated[dict[str, int], "The number of records that a rule dropped, by reason."]
    ]
    examples_truncated: Annotated[int, "The number of fine-tuning examples that lost their end."]
    examples_with_control_tokens: Annotated[
        int, "The number of examples whose text spells out a special token."
    ]
    tokens_in: Annotated[int, "The number of tokens in the input."]
    tokens_repeated: Annotated[int, "The number of tokens that a blend or a mix drew again."]
    tokens_placed: Annotated[int, "The number of tokens in the chunks, without padding."]
    tokens_left_out: Annotated[dict[str, int], "The number of tokens not placed, by reason."]
    spans_left_out: Annotated[
        list[list[int]], "The document, start and length of each span that was removed or dropped."
    ]


_TYPE_OF_ENTRY = get_type_hints(Ledger)


def empty_ledger() -> Ledger:
    """Return a ledger in which every count is zero."""
    return cast(Ledger, {key: entry_type() for key, entry_type in _TYPE_OF_ENTRY.items()})


def sum_ledgers(ledgers: Iterable[Ledger]) -> Ledger:
    """Add ledgers up, entry by entry. A reason whose count is zero is not listed in the result."""
    total: Any = empty_ledger()
    for ledger in ledgers:
        for key, value in ledger.items():
            if isinstance(value, dict):
                total[key] = dict(Counter(total[key]) + Counter(value))
            else:
                total[key] += value
    return cast(Ledger, total)


def is_balanced(ledger: Ledger) -> bool:
    """Return whether every token that came in was either placed or left out for a reason."""
    accounted_for = ledger["tokens_placed"] + sum(ledger["tokens_left_out"].values())
    return ledger["tokens_in"] + ledger["tokens_repeated"] == accounted_for


def document_count(ledger: Ledger) -> int:
    """Return the number of records that have tokens and that no rule dropped."""
    set_aside = sum(ledger["records_set_aside"].values())
    dropped = sum(ledger.get("records_left_out", {}).values())
    return ledger["records"] - ledger["empty_documents"] - set_aside - dropped


def ledger_of_records(
    lengths: Array, set_aside: Collection[tuple[str, int]], truncated: Array, control_tokens: int
) -> Ledger:
    """Return the ledger of a block of records that has just been tokenized.

    Args:
        lengths: The number of tokens that each record has now.
        set_aside: The reason and the token count of each bad record that was set aside.
        truncated: The number of tokens that were cut off the end of each record.
        control_tokens: The number of records whose text spells out a special token.
    """
    tokens_left_out = Counter(truncated=int(truncated.sum()))
    for reason, tokens in set_aside:
        tokens_left_out[reason] += tokens
    return empty_ledger() | {
        "records": len(lengths),
        "empty_documents": int((lengths == 0).sum()) - len(set_aside),
        "records_set_aside": Counter(reason for reason, _ in set_aside),
        "examples_truncated": int(np.count_nonzero(truncated)),
        "examples_with_control_tokens": control_tokens,
        "tokens_in": int(lengths.sum()) + tokens_left_out.total(),
        "tokens_left_out": {reason: count for reason, count in tokens_left_out.items() if count},
    }


def with_spans_left_out(ledger: Ledger, reason: str, spans: list[list[int]]) -> Ledger:
    """Return the ledger with these spans, each `[doc, start, length]`, counted as left out."""
    addition = empty_ledger()
    addition["tokens_left_out"] = {reason: sum(length for _, _, length in spans)}
    addition["spans_left_out"] = spans
    return sum_ledgers([ledger, addition])


def close_ledger(ledger: Ledger, tokens_placed: int, dropped_spans: list[list[int]]) -> Ledger:
    """Enter what was planned and written, and check that the ledger balances.

    The three arguments come from three different stages, so their balance is a real check.

    Args:
        ledger: The sum over the document table, in which no token is placed yet.
        tokens_placed: The number of tokens that were counted in the written shards.
        dropped_spans: `[doc, start, length, repeat]` for each span that --drop-last left out.
    """
    of_first_pass = [span[:3] for span in dropped_spans if span[3] == 0]
    closed = with_spans_left_out(ledger, "last partial chunk", of_first_pass)
    closed["tokens_placed"] = tokens_placed
    # A dropped repeat loses nothing, so it counts as never drawn.
    closed["tokens_repeated"] -= sum(length for _, _, length, repeat in dropped_spans if repeat > 0)
    if not is_balanced(closed):
        raise RuntimeError(f"the ledger does not balance: {closed}")
    return closed


def ledger_after_removal(
    ledger: Ledger, spans: list[list[int]], repeated: int, is_blend: bool
) -> Ledger:
    """Return a folder's ledger after `remove` has taken some spans out of its chunks.

    Args:
        ledger: The folder's ledger before the removal.
        spans: `[doc, start, length]` for each removed span, without its repeats.
        repeated: The number of tokens in the repeats of those spans.
        is_blend: A blend numbers its documents by source, so its own ledger lists no spans.
    """
    updated = with_spans_left_out(ledger, Status.REMOVED.reason, spans)
    updated["tokens_placed"] -= sum(length for _, _, length in spans) + repeated
    updated["tokens_repeated"] -= repeated
    if is_blend:
        updated["spans_left_out"] = []
    return updated


def ledger_of_blend(sources: Iterable[Ledger], drawn: int, tokens: int) -> Ledger:
    """Return the ledger of a blend of folders, whose input is the tokens that they have placed.

    Args:
        sources: The ledgers of the folders.
        drawn: The number of their tokens that the blend uses at least once.
        tokens: The number of tokens in the blend, with repeats.
    """
    total = sum_ledgers(sources)
    not_drawn = total["tokens_placed"] - drawn
    return total | {
        "tokens_in": total["tokens_placed"],
        "tokens_repeated": tokens - drawn,
        "tokens_placed": tokens,
        "tokens_left_out": {"not drawn by the blend": not_drawn} if not_drawn > 0 else {},
        "spans_left_out": [],
    }
