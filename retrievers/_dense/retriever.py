"""Dense retrieval: a sentence-transformers model, or the user's own embeddings, searched by FAISS."""

import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .._chance import by_pairs, with_chance
from .._protocol import Array, Fragments, RetrieverError, Search
from .._shared.asking import by_dealt_words
from .._shared.characters import one_spelling
from .._shared.kernels import cache_folder
from .encoder import Encoder, file_marks
from .vectors import vector_search

_PRECISIONS = ("auto", "float32", "bfloat16")
_CHARACTERS_PER_TOKEN = 4
_READ_AHEAD = 8  # times the cap on tokens: enough text to still reach it once condensed
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~]+")  # anything but white space and ASCII punctuation
_CENTRE_AFTER = 32  # fragments; the mean of fewer says more about them than about the model


@dataclass(frozen=True, kw_only=True)
class DenseRetriever:
    """The score is the cosine of two embeddings, less the buffer's mean embedding.

    Taking the mean off puts models with very different ranges of cosines on one scale.
    """

    name: ClassVar[str] = "dense"
    usual_threshold: ClassVar[float] = 0.45

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    #: In place of a model: a record field, or a .npy file with a row for each record.
    embeddings: str | os.PathLike[str] | None = None
    #: Put before each text. By default, what the model is known to need.
    prefix: str | None = None
    #: Only so many of the model's tokens are read. A longer text is condensed first.
    max_tokens: int = 64
    precision: str = "auto"
    #: A torch device. By default a GPU if there is one; processes take turns over several.
    device: str | None = None
    #: A folder for embeddings, True for the default one, or False for none.
    cache: str | os.PathLike[str] | bool = True
    #: Unless it is given, a pair is related above chance.
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS or self.max_tokens < 4:
            demand = f"precision must be one of {_PRECISIONS}, and max_tokens 4 or more"
            raise RetrieverError(demand)
        for module in ["faiss"] if self.embeddings else ["faiss", "sentence_transformers"]:
            if importlib.util.find_spec(module) is None:
                raise RetrieverError(f"this needs {module}: install defrag with its 'dense' extra")

    @classmethod
    def with_embeddings(cls, **options: Any) -> "DenseRetriever":
        """How the command line's --embedding flags reach a built-in retriever."""
        return cls(**options)

    @property
    def fingerprint(self) -> str:
        return f"{replace(self, cache=False)!r} {file_marks(self.embeddings or self.model)}"

    @property
    def fields(self) -> tuple[str, ...]:
        name = os.fspath(self.embeddings or "")
        return (name,) if name and not name.lower().endswith(".npy") else ()

    vector_fields = fields

    @property
    def _encoder(self) -> Encoder:
        model = os.fspath(self.model)
        return Encoder(model, self.prefix, self.max_tokens, self.precision, self.device)

    def prepare(self) -> None:
        if not self.embeddings:
            self._encoder.load()

    def index(self, fragments: Fragments) -> Search:
        if not len(fragments):
            return vector_search(np.zeros((0, 1), np.float32), 1)
        vectors = self._own(fragments) if self.embeddings else self._embedded(fragments)
        search = vector_search(vectors := _centred(vectors), fragments.threads)

        def chance() -> Array:
            if self.embeddings:
                return by_pairs(fragments, lambda rows: vectors[rows] @ vectors[rows].T)
            return by_dealt_words(self, fragments, search)

        return with_chance(search, len(fragments), chance)

    def _embedded(self, fragments: Fragments) -> Array:
        """Zero for a fragment without words, whatever the model makes of that."""
        fits = self.max_tokens * _CHARACTERS_PER_TOKEN
        most, rows = fits * _READ_AHEAD, range(len(fragments))
        openings = (one_spelling(fragments.text(i, 3 * most))[:most] for i in rows)
        texts = [text if len(text) <= fits else _condensed(text) for text in openings]
        cache = None
        if self.cache is not False:
            cache = cache_folder("embeddings") if self.cache is True else Path(self.cache)
        vectors = self._encoder.embed(texts, cache, fragments.threads, not fragments.timed)
        has_words = np.array([bool(_WORD.search(text)) for text in texts])
        return np.asarray(vectors.astype(np.float32) * has_words[:, None])

    def _own(self, fragments: Fragments) -> Array:
        docs = np.arange(len(fragments)) if fragments.docs is None else fragments.docs
        try:
            if self.fields:
                vectors = _stacked(fragments.metadata[self.fields[0]], docs)
            else:
                stored = np.load(os.fspath(self.embeddings or ""), mmap_mode="r")
                if fragments.docs is None and len(stored) != len(fragments):
                    raise ValueError("these fragments have no record numbers: use a field")
                vectors = np.array(stored[docs], np.float32)
            if vectors.ndim != 2 or not vectors.shape[1]:
                raise ValueError(f"found shape {vectors.shape}")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            problem = f"every record needs a vector of numbers, all of one length ({error})"
            raise RetrieverError(f"embeddings {self.embeddings}: {problem}") from error
        if len(bad := docs[~np.isfinite(vectors).all(axis=1)]):
            problem = f"document {bad[0]} has NaN or infinity"
            raise RetrieverError(f"embeddings {self.embeddings}: {problem}")
        return vectors


def _stacked(given: Sequence[Any], docs: Array) -> Array:
    """A document without one gets zeros, and so is related to nothing."""
    sizes = np.array([0 if vector is None else len(vector) for vector in given])
    width = np.bincount(sizes[sizes > 0], minlength=2)[1:].argmax() + 1
    if len(odd := np.flatnonzero((sizes != width) & (sizes > 0))):
        raise ValueError(f"document {docs[odd[0]]} has {sizes[odd[0]]} numbers, and others {width}")
    vectors = np.zeros((len(sizes), width), np.float32)
    for row in np.flatnonzero(sizes).tolist():
        vectors[row] = given[row]
    return vectors


def _condensed(text: str) -> str:
    """Without punctuation, short words and repeats, far more of a topic fits under the cap."""
    words: dict[str, str] = {}
    for word in _WORD.findall(text):
        if len(word) > 3 or not word.islower():
            words.setdefault(word.lower(), word)
    return " ".join(words.values()) or text


def _centred(vectors: Array) -> Array:
    """A zero vector stands for no embedding, so it stays zero, and matches nothing."""
    vectors, is_given = _unit(vectors), vectors.any(axis=1, keepdims=True)
    mean = vectors.sum(axis=0) / np.float32(is_given.sum() + _CENTRE_AFTER)
    return _unit(np.subtract(vectors, mean, out=vectors, where=is_given))


def _unit(vectors: Array) -> Array:
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors
