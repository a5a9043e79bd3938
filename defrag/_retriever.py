"""From the settings to a retriever object, and to a description of it for the manifest."""

import dataclasses
import inspect
import numbers
import os
import pkgutil
import sys
from importlib.metadata import entry_points
from typing import Any

import numpy as np

import retrievers
from retrievers import Retriever
from retrievers._protocol import RetrieverError, fields_of

from ._errors import DefragError
from ._read.streams import File
from ._settings import Settings

ENTRY_POINTS = "defrag.retrievers"
DENSE_NAMES = ("dense", "hybrid")
NEEDS_DENSE = "the --embedding options need --retriever dense or hybrid"


def make_retriever(settings: Settings) -> Retriever | None:
    if settings.tunes_dense and settings.retriever not in DENSE_NAMES:
        raise DefragError(NEEDS_DENSE)
    if settings.related_by and not settings.retrieves:
        raise DefragError(f"--related-by has no effect on the {settings.strategy} strategy")
    try:
        chosen = settings.retriever
        retriever = checked_retriever(
            _named(chosen, settings) if isinstance(chosen, str) else chosen
        )
    except RetrieverError as error:
        raise DefragError(str(error)) from error
    if settings.related_by:
        retriever = retrievers.MetadataRetriever(settings.related_by, retriever)
    return retriever if settings.retrieves else None


def stored_fields(settings: Settings, retriever: Retriever | None) -> tuple[str, ...]:
    """The record fields that planning needs beside the tokens."""
    return tuple(dict.fromkeys([*fields_of(retriever), *filter(None, [settings.within])]))


def check_embeddings(settings: Settings, records: int) -> None:
    """A file of embeddings with another number of rows belongs to another corpus."""
    if (path := settings.embeddings or "").lower().endswith(".npy"):
        try:
            rows = len(np.load(path, mmap_mode="r"))
        except (ValueError, TypeError, EOFError) as error:
            raise DefragError(f"{path} is not a .npy file of numbers") from error
        if rows != records:
            raise DefragError(f"{path} has {rows} rows, but the input has {records} records")


def _named(name: str, settings: Settings) -> Any:
    if name in DENSE_NAMES:
        dense = retrievers.DenseRetriever(
            model=settings.embedding_model or retrievers.DenseRetriever.model,
            max_tokens=settings.embedding_tokens or retrievers.DenseRetriever.max_tokens,
            embeddings=settings.embeddings,
        )
        return dense if name == "dense" else retrievers.HybridRetriever(dense=dense)
    built_in = {"bm25": retrievers.BM25Retriever, "rank-bm25": retrievers.RankBM25Retriever}
    if name in built_in:
        return built_in[name]()
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if ":" not in (target := installed.get(name, name)):
        known = ", ".join([*built_in, *DENSE_NAMES, *installed])
        raise DefragError(f"--retriever must be one of {known} or module:Class, not {name!r}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file there shadows no library
    try:
        found = pkgutil.resolve_name(target)
        if isinstance(found, type) or not hasattr(found, "index"):
            inspect.signature(found).bind()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise DefragError(f"retriever {name!r} cannot be loaded: {error}") from error
    return found() if isinstance(found, type) or not hasattr(found, "index") else found


def checked_retriever(retriever: Any) -> Retriever:
    threshold = getattr(retriever, "threshold", None)
    if isinstance(retriever, type) or not callable(getattr(retriever, "index", None)):
        raise DefragError(
            f"retriever {retriever!r} is not an object with an index(fragments) method"
        )
    if not isinstance(threshold, numbers.Real) or not 0 <= float(threshold) <= 1:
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


def describe_settings(settings: Settings) -> dict[str, Any]:
    values = {
        setting.name: getattr(settings, setting.name) for setting in dataclasses.fields(settings)
    }
    if os.path.isfile(path := settings.embeddings or ""):
        values["embeddings"] = f"{path} ({File.local(path).fingerprint()})"
    return values | {"retriever": describe_retriever(settings.retriever)}
