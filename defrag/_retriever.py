"""From the settings to a retriever object, and to a description of it for the manifest."""

import dataclasses
from typing import Any

import retrievers
from retrievers import Retriever

from ._errors import DefragError
from ._settings import Settings


def make_retriever(settings: Settings) -> Retriever | None:
    built_in = {"bm25": retrievers.BM25Retriever, "rank-bm25": retrievers.RankBM25Retriever}
    retriever = settings.retriever
    if isinstance(retriever, str):
        if retriever not in built_in:
            raise DefragError(
                f"--retriever must be one of {', '.join(built_in)}, not {retriever!r}"
            )
        retriever = built_in[retriever]()
    return checked_retriever(retriever) if settings.retrieves else None


def checked_retriever(retriever: Any) -> Retriever:
    threshold = getattr(retriever, "threshold", None)
    if isinstance(retriever, type) or not callable(getattr(retriever, "index", None)):
        raise DefragError(
            f"retriever {retriever!r} is not an object with an index(fragments) method"
        )
    if not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
        raise DefragError(f"retriever {type(retriever).__name__} needs a `threshold` from 0 to 1")
    found: Retriever = retriever
    return found


def describe_retriever(retriever: Any) -> str:
    """Its name, or its class and plain attributes: the same from one run to the next."""
    if isinstance(retriever, str):
        return retriever
    if dataclasses.is_dataclass(retriever):
        values = {f.name: getattr(retriever, f.name) for f in dataclasses.fields(retriever)}
    else:
        values = getattr(retriever, "__dict__", {})
    shown = [
        f"{name}={describe_retriever(value) if hasattr(value, 'threshold') else repr(value)}"
        for name, value in values.items()
        if not name.startswith("_")
        and (hasattr(value, "threshold") or isinstance(value, str | int | float))
    ]
    return f"{type(retriever).__name__}({', '.join(shown)})"
