"""The ledger."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, TypedDict, cast, get_args


class Ledger(TypedDict):
    records: Annotated[int, "Records read."]
    empty_documents: Annotated[int, "Those without a token."]
    records_set_aside: Annotated[dict[str, int], "Those that were skipped, by reason."]
    examples_truncated: Annotated[int, "Fine-tuning examples that lost their end."]
    examples_with_control_tokens: Annotated[int, "Those that spell a special token."]
    tokens_in: Annotated[int, "With the repeated ones, the sum of those placed and left out."]
    tokens_repeated: Annotated[int, "Drawn again by a blend."]
    tokens_placed: Annotated[int, "In the chunks."]
    tokens_left_out: Annotated[dict[str, int], "By reason."]
    spans_left_out: Annotated[list[list[int]], "Document, start and length of each."]


def summed(ledgers: Iterable[Ledger]) -> Ledger:
    """With none given, an empty ledger."""
    found: Any = {key: get_args(hint)[0]() for key, hint in Ledger.__annotations__.items()}
    for ledger in ledgers:
        for key, value in ledger.items():
            if isinstance(value, dict):
                found[key] = dict(Counter(found[key]) + Counter(value))
            else:
                found[key] += value
    return cast(Ledger, found)


def balances(ledger: Ledger) -> bool:
    accounted = ledger["tokens_placed"] + sum(ledger["tokens_left_out"].values())
    return ledger["tokens_in"] + ledger["tokens_repeated"] == accounted


def document_count(ledger: Ledger) -> int:
    """The records that have tokens."""
    return ledger["records"] - ledger["empty_documents"] - sum(ledger["records_set_aside"].values())
