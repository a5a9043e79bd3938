"""The ledger: where every record and token went. Only this module makes or changes one."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated, Any, NotRequired, TypedDict, cast, get_type_hints

import numpy as np

from .._support.arrays import Array
from .fates import LISTED, Fate


class Ledger(TypedDict):
    records: Annotated[int, "Records read."]
    empty_documents: Annotated[int, "Those without a token."]
    records_set_aside: Annotated[dict[str, int], "Those that were skipped, by reason."]
    records_left_out: NotRequired[
        Annotated[dict[str, int], "Those that were not chosen, by reason."]
    ]
    examples_truncated: Annotated[int, "Fine-tuning examples that lost their end."]
    examples_with_control_tokens: Annotated[int, "Those that spell a special token."]
    tokens_in: Annotated[int, "With the repeated ones, the sum of those placed and left out."]
    tokens_repeated: Annotated[int, "Drawn again by a blend or a mix."]
    tokens_placed: Annotated[int, "In the chunks."]
    tokens_left_out: Annotated[dict[str, int], "By reason."]
    spans_left_out: Annotated[
        list[list[int]], "Document, start and length of those removed or dropped."
    ]


_KINDS = get_type_hints(Ledger)


def summed(ledgers: Iterable[Ledger]) -> Ledger:
    """With none given, an empty ledger."""
    found: Any = {key: kind() for key, kind in _KINDS.items()}
    for ledger in ledgers:
        for key, value in ledger.items():
            if isinstance(value, dict):
                found[key] = dict(Counter(found[key]) + Counter(value))
            else:
                found[key] += value
    return cast(Ledger, found)


def of_records(
    lengths: Array, set_aside: Collection[tuple[str, int]], truncated: Array, control_tokens: int
) -> Ledger:
    """Before any is placed. `set_aside` has the reason and the tokens of each such record."""
    left_out = Counter(truncated=int(truncated.sum()))
    for reason, tokens in set_aside:
        left_out[reason] += tokens
    return summed([]) | {
        "records": len(lengths),
        "empty_documents": int((lengths == 0).sum()) - len(set_aside),
        "records_set_aside": Counter(reason for reason, _ in set_aside),
        "examples_truncated": int(np.count_nonzero(truncated)),
        "examples_with_control_tokens": control_tokens,
        "tokens_in": int(lengths.sum()) + left_out.total(),
        "tokens_left_out": +left_out,
    }


def by_fate(ledger: Ledger, fates: Array, lengths: Array, first_doc: int) -> list[Ledger]:
    """That of the training side, which answers for all that is not placed, and the other side's."""
    held = lengths[fates == Fate.HELD_OUT]
    valid = summed([]) | {"records": len(held), "tokens_in": int(held.sum())}
    rest = ledger.copy()
    rest["records"] -= valid["records"]
    rest["tokens_in"] -= valid["tokens_in"]
    (rows,) = np.nonzero(fates == Fate.REMOVED)
    rest = _left_out(
        rest, Fate.REMOVED.reason, np.c_[first_doc + rows, 0 * rows, lengths[rows]].tolist()
    )
    # A filter spares tokenizing, so its records seemed empty.
    rest["empty_documents"] -= int(((fates > Fate.REMOVED) & (lengths == 0)).sum())
    chosen = summed([]) | {
        "records_left_out": {fate.reason: int((fates == fate).sum()) for fate in LISTED},
        "tokens_left_out": {fate.reason: int(lengths[fates == fate].sum()) for fate in LISTED},
    }
    rest = summed([rest, chosen])
    return [rest, valid]


def placed(ledger: Ledger, tokens: int, dropped: list[list[int]]) -> Ledger:
    """The three counts come from three different stages, so their balance is a real check.

    A `dropped` span is a document, a start, a length, and its number as a repeat.
    """
    first = [span[:3] for span in dropped if not span[3]]
    found = _left_out(ledger, "last partial chunk", first) | {"tokens_placed": tokens}
    found["tokens_repeated"] -= sum(length for _, _, length, repeat in dropped if repeat)
    if not balances(found):
        raise RuntimeError(f"the ledger does not balance: {found}")
    return found


def of_repeats(tokens: int) -> Ledger:
    return summed([]) | {"tokens_repeated": tokens}


def after_removal(ledger: Ledger, spans: list[list[int]], repeated: int, is_blend: bool) -> Ledger:
    """With so many tokens of their repeats. A blend numbers documents by source, so it lists no spans."""
    found = _left_out(ledger, Fate.REMOVED.reason, spans)
    found["tokens_placed"] -= sum(length for _, _, length in spans) + repeated
    found["tokens_repeated"] -= repeated
    return found | {"spans_left_out": []} if is_blend else found


def blended(sources: Iterable[Ledger], drawn: int, tokens: int) -> Ledger:
    """Of the sources' tokens, so many were drawn, and with repeats make so many."""
    whole = summed(sources)
    return whole | {
        "tokens_in": whole["tokens_placed"],
        "tokens_repeated": tokens - drawn,
        "tokens_placed": tokens,
        "tokens_left_out": +Counter({"not drawn by the blend": whole["tokens_placed"] - drawn}),
        "spans_left_out": [],
    }


def _left_out(ledger: Ledger, reason: str, spans: list[list[int]]) -> Ledger:
    tokens = {reason: sum(length for _, _, length in spans)}
    return summed([ledger, summed([]) | {"tokens_left_out": tokens, "spans_left_out": spans}])


def balances(ledger: Ledger) -> bool:
    accounted = ledger["tokens_placed"] + sum(ledger["tokens_left_out"].values())
    return ledger["tokens_in"] + ledger["tokens_repeated"] == accounted


def document_count(ledger: Ledger) -> int:
    """The records that have tokens, and were chosen."""
    others = (*ledger["records_set_aside"].values(), *ledger.get("records_left_out", {}).values())
    return ledger["records"] - ledger["empty_documents"] - sum(others)
