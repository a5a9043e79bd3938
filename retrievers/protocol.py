"""The interface between a retriever and its caller.

A `Retriever` is given one buffer's `Fragments`, and returns a `Search` function over them. It may
also have optional attributes, which `traits_of` reads.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from retrievers.kernels import Array, copy_spans

#: `search(queries, k, allowed)` returns the ids and the scores of each query's best neighbours.
#: `queries` holds fragment numbers. `allowed` is None, or a boolean mask of the fragments that may
#: be returned. Both results have the shape [len(queries), k], with the best neighbour first. A
#: query is not its own neighbour. Unused places hold the id -1 and the score 0.
Search: TypeAlias = Callable[[Array, int, Array | None], tuple[Array, Array]]

_BYTE_PIECES = tuple(bytes([value]) for value in range(256))
_DEFAULT_USUAL_THRESHOLD = 0.3
_DEFAULT_EXTRA_BYTES = 4000  # This is enough for one embedding.


class RetrieverError(ValueError):
    """An error in a retriever's options or data. The user sees its message without a traceback."""


@dataclass(frozen=True)
class Fragments:
    """A buffer's fragments, numbered from 0. Fragment i is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: Array
    offsets: Array
    #: The UTF-8 bytes that each token id stands for, or None if the ids' meaning is unknown.
    pieces: Sequence[bytes] | None = None
    #: The record fields that the retriever lists in `fields`, with one value for each fragment.
    metadata: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: Each fragment's document, as the 0-based position of its record in the input.
    docs: Array | None = None
    #: How many threads the retriever may use.
    threads: int = 1
    #: Whether the retriever is being timed against others, and so must not use cached results.
    timed: bool = False
    #: The id of each fragment's document. It is set only if the retriever has `fields`.
    ids: Sequence[str | None] | None = None

    @classmethod
    def from_texts(cls, texts: Iterable[str], **options: Any) -> "Fragments":
        """Make one fragment of each text, with UTF-8 bytes as tokens. `options` set other fields."""
        encoded = [text.encode(errors="replace") for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        tokens = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint16)
        return cls(tokens, offsets, _BYTE_PIECES, **options)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def token_ids(self, i: int) -> Array:
        """Return the tokens of fragment i."""
        return self.tokens[self.offsets[i] : self.offsets[i + 1]]

    def text(self, i: int, max_tokens: int | None = None) -> str:
        """Decode fragment i, or only its first `max_tokens` tokens. Special tokens are left out."""
        if self.pieces is None:
            raise RetrieverError(
                "This retriever needs text, but there are only token ids, and no vocabulary to "
                "decode them with."
            )
        token_ids = self.token_ids(i)[:max_tokens].tolist()
        encoded = b"".join(map(self.pieces.__getitem__, token_ids))
        return encoded.decode(errors="replace")


class Retriever(Protocol):
    """An object that says which fragments are alike. It keeps no state, so it serves many buffers.

    Its scores lie in 0..1, and can be compared across queries. Two fragments are related if they
    score above the retriever's `threshold`. If it has none, thresholds are calibrated for each
    buffer, at the scores that unrelated fragments reach. It may have any other attribute of `Traits`.
    """

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments, and return the function that searches them."""


def traits_of(retriever: object) -> "Traits":
    """Return a retriever's optional attributes, with their defaults filled in."""
    return Traits(retriever)


class Traits:
    """A retriever's optional attributes, with defaults for those that it does not have.

    A retriever whose score is a weighted sum of other retrievers' scores has the traits of them all.
    It returns those others, each with its weight, from a method `_weighted_parts()`.
    """

    def __init__(self, retriever: Any) -> None:
        weighted_parts = []
        if hasattr(retriever, "_weighted_parts"):
            weighted_parts = [
                (Traits(part), weight) for part, weight in retriever._weighted_parts()
            ]
        self._retriever = retriever
        self._parts: list[Traits] = [part for part, _ in weighted_parts]

        if weighted_parts:
            threshold = sum(weight * part.threshold for part, weight in weighted_parts)
            by_chance = any(part.by_chance for part in self._parts)
            extra_bytes = sum(part.extra_bytes for part in self._parts)
        else:
            threshold = getattr(retriever, "usual_threshold", _DEFAULT_USUAL_THRESHOLD)
            by_chance = True
            extra_bytes = _DEFAULT_EXTRA_BYTES
        fixed_threshold = _get_fixed_threshold(retriever)
        if fixed_threshold is not None:
            threshold = fixed_threshold
            by_chance = False

        #: The record fields that the retriever reads.
        self.fields = self._collect_field_names("fields")
        #: Those of its fields that hold embeddings.
        self.vector_fields = self._collect_field_names("vector_fields")
        #: A field of links that defrag should follow.
        self.link_field: str | None = getattr(retriever, "link_field", None)
        #: How many more bytes its index takes for each fragment than BM25's does.
        self.extra_bytes: int = getattr(retriever, "extra_bytes", extra_bytes)
        #: Whether calibrated thresholds are used in place of `threshold`, where they can be measured.
        self.by_chance: bool = getattr(retriever, "by_chance", by_chance)
        #: Its fixed threshold, or else the threshold for buffers that are too small to calibrate on.
        self.threshold: Any = threshold

    def prepare(self) -> None:
        """Load the retriever's model, or whatever else may fail, before any input is read."""
        if hasattr(self._retriever, "prepare"):
            self._retriever.prepare()
        for part in self._parts:
            part.prepare()

    @property
    def fingerprint(self) -> str | None:
        """A string that changes whenever the retriever's answers may, or None if that is unknown.

        Without a fingerprint, the plans of an interrupted run are made again.
        """
        return _make_fingerprint(self._retriever)

    def _collect_field_names(self, attribute: str) -> tuple[str, ...]:
        """Return the name or names in an attribute of the retriever, and then of all its parts."""
        declared = getattr(self._retriever, attribute, ())
        names = [declared] if isinstance(declared, str) else list(declared)
        for part in self._parts:
            names += part._collect_field_names(attribute)
        return tuple(names)


def _get_fixed_threshold(retriever: object) -> Any:
    """Return the threshold that a retriever or its class sets, or None. It is not validated here."""
    threshold = getattr(retriever, "threshold", None)
    class_threshold = getattr(type(retriever), "threshold", None)
    # A subclass of a dataclass may set a class attribute, which the field's default of None hides.
    if threshold is None and isinstance(class_threshold, float):
        return class_threshold
    return threshold


def _make_fingerprint(value: Any) -> str | None:
    """Return a string that identifies a retriever or one of its settings, or None if there is none.

    Plain values have one, and so do objects that declare one, and dataclasses that hold only such.
    """
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if hasattr(value, "fingerprint") or not dataclasses.is_dataclass(value):
        return getattr(value, "fingerprint", None)
    attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # A subclass that is not itself a dataclass may have set other attributes.
    attributes |= getattr(value, "__dict__", {})
    fingerprints = [_make_fingerprint(attribute) for attribute in attributes.values()]
    if None in fingerprints:
        return None
    return f"{type(value).__qualname__}{fingerprints}"


def take_fragments(fragments: Fragments, rows: Array) -> Fragments:
    """Return a copy of the fragments with the numbers in `rows`, in that order."""
    starts = fragments.offsets[rows]
    lengths = np.diff(fragments.offsets)[rows]
    return splice_fragments(fragments, rows, starts, lengths)


def splice_fragments(
    fragments: Fragments,
    rows: Array,
    starts: Array,
    lengths: Array,
    spans_per_fragment: Array | None = None,
) -> Fragments:
    """Return new fragments whose tokens are copied from spans of `fragments.tokens`.

    `starts` and `lengths` give the spans. New fragment i is made of the next `spans_per_fragment[i]`
    of them, by default of one. It has the metadata, document and id of the old fragment `rows[i]`.
    """
    offsets = np.r_[0, np.cumsum(lengths)]
    tokens = np.empty(offsets[-1], fragments.tokens.dtype)
    copy_spans(fragments.tokens, starts, tokens, offsets[:-1], lengths)
    if spans_per_fragment is not None:
        offsets = offsets[np.r_[0, np.cumsum(spans_per_fragment)]]

    row_list = rows.tolist()
    metadata = {
        name: [column[row] for row in row_list] for name, column in fragments.metadata.items()
    }
    docs = None if fragments.docs is None else fragments.docs[rows]
    ids = None if fragments.ids is None else [fragments.ids[row] for row in row_list]
    return dataclasses.replace(
        fragments, tokens=tokens, offsets=offsets, metadata=metadata, docs=docs, ids=ids
    )
