"""From the options to a retriever object, and from that to its name in reports."""

import dataclasses
import inspect
import numbers
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any, cast

import retrievers
from retrievers import LinkRetriever, MetadataRetriever, Retriever, RetrieverError, traits_of

from .._options.options import Need, PlanOptions
from .._options.settings import Settings
from .._support.errors import DefragError
from .._support.files import load_array

ENTRY_POINTS = "defrag.retrievers"
# Those that `retrievers` imports, by the names that they give themselves.
BUILT_IN: dict[str, Any] = {c.name: c for c in vars(retrievers).values() if hasattr(c, "name")}
# Each option's parameter of `with_embeddings`.
_PARAMETERS = {
    "embedding_model": "model", "embedding_tokens": "max_tokens", "embedding_device": "device",
    "embeddings": "embeddings",
}  # fmt: skip


@contextmanager
def as_defrag_errors() -> Iterator[None]:
    try:
        yield
    except RetrieverError as error:
        raise DefragError(str(error)) from error


def make_retriever(settings: Settings) -> tuple[Retriever, str | None]:
    """With the field of links that the planner is to follow."""
    options = settings.options
    if not embeds(chosen := options["retriever"]):
        those_that_do = " or ".join(filter(embeds, BUILT_IN))
        settings.refuse(Need.EMBEDDINGS, f"without --retriever {those_that_do}")
    if options["embeddings"]:
        settings.refuse(Need.ENCODER, "on your own --embeddings")
    embedding = {to: given for name, to in _PARAMETERS.items() if (given := options.get(name))}
    with as_defrag_errors():
        found = checked_retriever(_named(chosen, embedding) if isinstance(chosen, str) else chosen)
    links = options["link_field"] or traits_of(found).link_field
    # The planner does its work. A subclass may do more, and so is left in place.
    if type(found) is LinkRetriever and found.link_field == links:
        found = found.text
    return MetadataRetriever(field, found) if (field := options["related_by"]) else found, links


def embeds(retriever: object) -> bool:
    return isinstance(retriever, str) and hasattr(BUILT_IN.get(retriever), "with_embeddings")


def check_embeddings(options: PlanOptions, records: int) -> None:
    """A file of embeddings with another number of rows belongs to another corpus."""
    if (path := os.fspath(options["embeddings"] or "")).lower().endswith(".npy"):
        try:
            rows = len(load_array(path))
        except (ValueError, TypeError, EOFError) as error:
            raise DefragError(f"{path} is not a .npy file of numbers") from error
        if rows != records:
            raise DefragError(f"{path} has {rows} rows, but the input has {records} records")


def _named(name: str, embedding: Mapping[str, object]) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name].with_embeddings(**embedding) if embedding else BUILT_IN[name]()
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if ":" not in (target := installed.get(name, name)):
        known = ", ".join([*BUILT_IN, *installed])
        raise DefragError(f"--retriever must be one of {known} or module:Class, not {name!r}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file there shadows no library
    try:
        found = pkgutil.resolve_name(target)
        if is_factory := isinstance(found, type) or not hasattr(found, "index"):
            inspect.signature(found).bind()  # it must need no arguments
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise DefragError(f"retriever {name!r} cannot be loaded: {error}") from error
    return found() if is_factory else found


def checked_retriever(retriever: Any) -> Retriever:
    threshold = traits_of(retriever).threshold
    if isinstance(retriever, type) or not callable(getattr(retriever, "index", None)):
        problem = "is not an object with an index(fragments) method"
        raise DefragError(f"retriever {retriever!r} {problem}")
    if not isinstance(threshold, numbers.Real) or not 0 <= float(threshold) <= 1:
        raise DefragError(f"retriever {type(retriever).__name__}: a `threshold` lies from 0 to 1")
    return cast(Retriever, retriever)


def describe_retriever(retriever: Any, briefly: bool = False) -> str:
    """Its name, or its class and plain attributes: the same from one run to the next.

    `briefly` leaves out the fields that have their defaults.
    """
    if isinstance(retriever, str):
        return retriever
    if dataclasses.is_dataclass(retriever):
        fields = ((f, getattr(retriever, f.name)) for f in dataclasses.fields(retriever))
        values = {f.name: v for f, v in fields if not (briefly and repr(v) == repr(f.default))}
    else:
        values = getattr(retriever, "__dict__", {})
    shown = []
    for name, value in values.items():
        is_inner = hasattr(value, "index") and not isinstance(value, str | Sequence)
        if not name.startswith("_") and (is_inner or isinstance(value, str | int | float)):
            shown.append(
                f"{name}={describe_retriever(value, briefly) if is_inner else repr(value)}"
            )
    return f"{type(retriever).__name__}({', '.join(shown)})"
