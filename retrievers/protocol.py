"""What a retriever is given, what it gives back, and what it may state about itself."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# search(queries, k, allowed) -> (ids, scores), both [len(queries), k], best first.
# `queries` holds fragment numbers. `allowed` is None, or a boolean mask of the fragments that may
# be returned. A query is not its own neighbour. Unused places hold id -1 and score 0.
Search: TypeAlias = Callable[[Array, int, Array | None], tuple[Array, Array]]

BYTE_PIECES = tuple(bytes([value]) for value in range(256))


class RetrieverError(ValueError):
    """A retriever's options or data are at fault; the message says which."""


@dataclass(frozen=True)
class Fragments:
    """A buffer's fragments, numbered from 0. Fragment i is tokens[offsets[i]:offsets[i + 1]]."""

    tokens: Array
    offsets: Array
    #: The UTF-8 bytes that each token id stands for; None when the ids' meaning is unknown.
    pieces: Sequence[bytes] | None = None
    #: The record fields that the retriever names in its `fields` attribute, one value a fragment.
    metadata: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: Each fragment's document: the 0-based position of its record in the input.
    docs: Array | None = None
    #: How many threads the retriever may use.
    threads: int = 1
    #: Whether it is being timed against others, and so must take nothing from a cache of results.
    timed: bool = False
    #: Each fragment's document's own id, if the retriever has `fields`.
    ids: Sequence[str | None] | None = None

    @classmethod
    def from_texts(cls, texts: Iterable[str], **options: Any) -> "Fragments":
        encoded = [text.encode(errors="replace") for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        tokens = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint16)
        return cls(tokens, offsets, BYTE_PIECES, **options)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def token_ids(self, i: int) -> Array:
        return self.tokens[self.offsets[i] : self.offsets[i + 1]]

    def text(self, i: int, max_tokens: int | None = None) -> str:
        """Fragment i, or its start, decoded. Special tokens are left out."""
        if self.pieces is None:
            raise RetrieverError("this retriever needs text, but there are only token ids")
        ids = self.token_ids(i)[:max_tokens].tolist()
        return b"".join(map(self.pieces.__getitem__, ids)).decode(errors="replace")


class Retriever(Protocol):
    """Says which fragments are alike. It keeps no state, so one object serves many buffers.

    Its scores lie in 0..1 and compare across queries. Two fragments are related if they score above
    chance, or above its `threshold` if it has one. It may have any other attribute of `Traits` too.
    """

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments, and return the function that searches them."""


class Traits:
    """What a retriever states about itself, and what is assumed where it does not.

    If its score is a weighted sum of others', it has the traits of them all. It names those others,
    with their weights, in `_weighted_parts()`.
    """

    def __init__(self, retriever: Any) -> None:
        weighted = retriever._weighted_parts() if hasattr(retriever, "_weighted_parts") else []
        self._retriever, self._parts = retriever, [Traits(part) for part, _ in weighted]
        given = getattr(retriever, "threshold", None)
        of_class = getattr(type(retriever), "threshold", None)
        if given is None and isinstance(of_class, float):
            given = of_class  # a subclass's, which the default of its base's field would hide
        # By default, the bytes are enough for an embedding.
        usual, by_chance, extra_bytes = getattr(retriever, "usual_threshold", 0.3), True, 4000
        if weighted:
            usual = sum(weight * Traits(part).threshold for part, weight in weighted)
            by_chance = any(part.by_chance for part in self._parts)
            extra_bytes = sum(part.extra_bytes for part in self._parts)

        #: The record fields that it reads, and those of them that hold embeddings.
        self.fields, self.vector_fields = map(self._names, ("fields", "vector_fields"))
        #: A field of links, which defrag is to follow.
        self.link_field: str | None = getattr(retriever, "link_field", None)
        #: Bytes a fragment that its index takes beyond BM25's.
        self.extra_bytes: int = getattr(retriever, "extra_bytes", extra_bytes)
        #: Whether the `chance` of its search function, if that has one, outranks its threshold.
        self.by_chance: bool = getattr(retriever, "by_chance", by_chance and given is None)
        #: The one that it was given, or else the one for buffers in which chance cannot be measured.
        self.threshold: Any = usual if given is None else given

    def _names(self, attribute: str) -> tuple[str, ...]:
        own = getattr(self._retriever, attribute, ())
        of_parts = [name for part in self._parts for name in part._names(attribute)]
        return (own, *of_parts) if isinstance(own, str) else (*own, *of_parts)

    def prepare(self) -> None:
        """Loads its model, or whatever else may fail, before any input is read."""
        if hasattr(self._retriever, "prepare"):
            self._retriever.prepare()
        for part in self._parts:
            part.prepare()

    @property
    def fingerprint(self) -> str | None:
        """Changes whenever its answers may. Without one, its unfinished plans are made again."""
        return _fingerprint(self._retriever)


def _fingerprint(value: Any) -> str | None:
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if hasattr(value, "fingerprint") or not dataclasses.is_dataclass(value):
        return getattr(value, "fingerprint", None)
    attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes |= getattr(value, "__dict__", {})  # a plain subclass may have set others
    parts = list(map(_fingerprint, attributes.values()))
    return None if None in parts else f"{type(value).__qualname__}{parts}"


def traits_of(retriever: object) -> Traits:
    """A retriever's optional attributes, with their defaults filled in."""
    return Traits(retriever)
