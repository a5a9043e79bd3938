"""What a retriever is given, and what it gives back."""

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

    It may also have any of the attributes of `Traits`.
    """

    @property
    def threshold(self) -> float | None:
        """Scores lie in 0..1 and compare across queries; above this, two fragments are related.

        None leaves that to chance, as the built-in retrievers do.
        """

    def index(self, fragments: Fragments) -> Search:
        """Index the fragments, and return the function that searches them."""
