"""What becomes of each record. All later stages, and the ledger, go by this alone.

The ledger: where every record and token went. Only this module makes or changes one.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, NotRequired, TypedDict, cast, get_type_hints

import numpy as np

from defrag.documents import removals
from defrag.documents.buffer import ID, OWN_ID, Buffer, Field, span_digests
from defrag.documents.removals import Removals
from defrag.options import Settings
from defrag.support.arrays import Array


class Fate(IntEnum):
    #: These two are packed, each into a folder of its own.
    PLACED = 0
    HELD_OUT = 1
    #: It is empty, or was set aside.
    NO_TOKENS = 2
    #: These are left out, and the ledger gives their names as the reasons.
    REMOVED = 3
    FILTERED_OUT = 4
    NO_VALUE_TO_FILTER_BY = 5
    TOO_SHORT = 6
    TOO_LONG = 7
    CONTAMINATED = 8
    DUPLICATE = 9
    NOT_IN_THE_MIX = 10
    NOT_DRAWN = 11

    @property
    def reason(self) -> str:
        return "over --max-tokens" if self is Fate.TOO_LONG else self.name.lower().replace("_", " ")


#: The folder lists the records that have these. Of a removed one it must keep no trace.
LISTED = [fate for fate in Fate if fate > Fate.REMOVED]


@dataclass(frozen=True)
class FateRules:
    settings: Settings
    removed: Removals

    def fields(self) -> list[Field]:
        """Those that `fates` reads, where the run stores them."""
        return [ID] if self.removed else []

    def fates(self, documents: Buffer, inputs: Array, held_out: Array) -> Array:
        """For the documents of one block, which came from the `inputs` of these fingerprints."""
        fates = np.full(len(documents), Fate.PLACED, np.uint8)
        fates[held_out] = Fate.HELD_OUT
        options: Any = self.settings.options
        fates[documents.lengths < (options["min_tokens"] or 0)] = Fate.TOO_SHORT
        fates[documents.lengths > (options["max_tokens"] or np.inf)] = Fate.TOO_LONG
        for row, name in enumerate(documents.metadata[OWN_ID] if self.removed else ()):
            if removals.has_id(self.removed, name):
                own = documents.starts[[row]], np.zeros(1, np.int64), documents.lengths[[row]]
                (digest,) = span_digests(documents.arrays[0], None, *own).tolist()
                if removals.has(self.removed, name, inputs[row], digest):
                    fates[row] = Fate.REMOVED
        return fates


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


def sum_ledgers(ledgers: Iterable[Ledger]) -> Ledger:
    """With none given, an empty ledger."""
    found: Any = {key: kind() for key, kind in _KINDS.items()}
    for ledger in ledgers:
        for key, value in ledger.items():
            if isinstance(value, dict):
                found[key] = dict(Counter(found[key]) + Counter(value))
            else:
                found[key] += value
    return cast(Ledger, found)


def ledger_of_records(
    lengths: Array, set_aside: Collection[tuple[str, int]], truncated: Array, control_tokens: int
) -> Ledger:
    """Before any is placed. `set_aside` has the reason and the tokens of each such record."""
    left_out = Counter(truncated=int(truncated.sum()))
    for reason, tokens in set_aside:
        left_out[reason] += tokens
    return sum_ledgers([]) | {
        "records": len(lengths),
        "empty_documents": int((lengths == 0).sum()) - len(set_aside),
        "records_set_aside": Counter(reason for reason, _ in set_aside),
        "examples_truncated": int(np.count_nonzero(truncated)),
        "examples_with_control_tokens": control_tokens,
        "tokens_in": int(lengths.sum()) + left_out.total(),
        "tokens_left_out": +left_out,
    }


def ledger_by_fate(ledger: Ledger, fates: Array, lengths: Array, first_doc: int) -> list[Ledger]:
    """That of the training side, which answers for all that is not placed, and the other side's."""
    held = lengths[fates == Fate.HELD_OUT]
    valid = sum_ledgers([]) | {"records": len(held), "tokens_in": int(held.sum())}
    rest = ledger.copy()
    rest["records"] -= valid["records"]
    rest["tokens_in"] -= valid["tokens_in"]
    (rows,) = np.nonzero(fates == Fate.REMOVED)
    rest = _left_out(
        rest, Fate.REMOVED.reason, np.c_[first_doc + rows, 0 * rows, lengths[rows]].tolist()
    )
    # A filter spares tokenizing, so its records seemed empty.
    rest["empty_documents"] -= int(((fates > Fate.REMOVED) & (lengths == 0)).sum())
    chosen = sum_ledgers([]) | {
        "records_left_out": {fate.reason: int((fates == fate).sum()) for fate in LISTED},
        "tokens_left_out": {fate.reason: int(lengths[fates == fate].sum()) for fate in LISTED},
    }
    rest = sum_ledgers([rest, chosen])
    return [rest, valid]


def ledger_placed(ledger: Ledger, tokens: int, dropped: list[list[int]]) -> Ledger:
    """The three counts come from three different stages, so their balance is a real check.

    A `dropped` span is a document, a start, a length, and its number as a repeat.
    """
    first = [span[:3] for span in dropped if not span[3]]
    found = _left_out(ledger, "last partial chunk", first) | {"tokens_placed": tokens}
    found["tokens_repeated"] -= sum(length for _, _, length, repeat in dropped if repeat)
    if not is_balanced(found):
        raise RuntimeError(f"the ledger does not balance: {found}")
    return found


def ledger_of_repeats(tokens: int) -> Ledger:
    return sum_ledgers([]) | {"tokens_repeated": tokens}


def ledger_after_removal(
    ledger: Ledger, spans: list[list[int]], repeated: int, is_blend: bool
) -> Ledger:
    """With so many tokens of their repeats. A blend numbers documents by source, so it lists no spans."""
    found = _left_out(ledger, Fate.REMOVED.reason, spans)
    found["tokens_placed"] -= sum(length for _, _, length in spans) + repeated
    found["tokens_repeated"] -= repeated
    return found | {"spans_left_out": []} if is_blend else found


def ledger_of_blend(sources: Iterable[Ledger], drawn: int, tokens: int) -> Ledger:
    """Of the sources' tokens, so many were drawn, and with repeats make so many."""
    whole = sum_ledgers(sources)
    return whole | {
        "tokens_in": whole["tokens_placed"],
        "tokens_repeated": tokens - drawn,
        "tokens_placed": tokens,
        "tokens_left_out": +Counter({"not drawn by the blend": whole["tokens_placed"] - drawn}),
        "spans_left_out": [],
    }


def _left_out(ledger: Ledger, reason: str, spans: list[list[int]]) -> Ledger:
    tokens = {reason: sum(length for _, _, length in spans)}
    return sum_ledgers(
        [ledger, sum_ledgers([]) | {"tokens_left_out": tokens, "spans_left_out": spans}]
    )


def is_balanced(ledger: Ledger) -> bool:
    accounted = ledger["tokens_placed"] + sum(ledger["tokens_left_out"].values())
    return ledger["tokens_in"] + ledger["tokens_repeated"] == accounted


def document_count(ledger: Ledger) -> int:
    """The records that have tokens, and were chosen."""
    others = (*ledger["records_set_aside"].values(), *ledger.get("records_left_out", {}).values())
    return ledger["records"] - ledger["empty_documents"] - sum(others)
