"""Documents that link to one another (hyperlinks, citations, imports, replies) are related."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from .._bm25.retriever import BM25Retriever
from .._chance import with_chance
from .._hybrid import best_candidates
from .._protocol import Array, Fragments, Retriever, RetrieverError, Search
from .._shared.values import link_pairs
from .._traits import traits_of

# The more links a document has, the less each says. Up to _MOST are all followed; of more, ever
# fewer, down to _FEWEST.
_MOST, _FEWEST = 16, 4
_LINK_BYTES = 4000  # a document's links as Python strings, if it has some fifty


@dataclass(frozen=True)
class LinkRetriever:
    """Linked fragments come first, in either direction; `text` fills the places left.

    `link_field` lists the ids of the documents that a record refers to.
    """

    #: A link scores above this, and text alone at most this.
    least_score: ClassVar[float] = 0.875

    link_field: str
    text: Retriever = field(default_factory=BM25Retriever)

    @property
    def threshold(self) -> float:
        return min(self.text.threshold, self.least_score)

    @property
    def by_chance(self) -> bool:
        return traits_of(self.text).by_chance

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.link_field, *traits_of(self.text).fields)

    @property
    def extra_bytes(self) -> int:
        return traits_of(self.text).extra_bytes + _LINK_BYTES

    def prepare(self) -> None:
        traits_of(self.text).prepare()

    def index(self, fragments: Fragments) -> Search:
        if self.link_field not in fragments.metadata or fragments.ids is None:
            raise RetrieverError(f"the fragments need ids, and the field {self.link_field!r}")
        by_text: Any = self.text.index(fragments)
        pairs = link_pairs(fragments.metadata[self.link_field], fragments.ids)
        linked, strengths = _followed(*pairs, len(fragments))
        least, room = self.least_score, (1 - self.least_score) / 2

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            ids, scores = map(np.asarray, by_text(queries, k, allowed))
            own = linked[queries]
            own = own if allowed is None else np.where(allowed[own], own, -1)
            # Among links, one of few, or one between documents that read alike, comes first.
            alike = np.zeros(own.shape, np.float32)
            for column in range(ids.shape[1]):
                alike += (own == ids[:, column, None]) * scores[:, column, None]
            ranked = least + room * (strengths[queries] + alike)
            candidates = np.hstack([ids, own]), np.hstack([scores.clip(max=least), ranked])
            return best_candidates(*candidates, k, np.maximum)

        if not hasattr(by_text, "chance"):
            return search
        return with_chance(search, len(fragments), lambda: np.minimum(by_text.chance(), least))


def _followed(sources: Array, targets: Array, size: int) -> tuple[Array, Array]:
    """Each fragment's followed links, padded with -1, and their strengths from 0 to 1."""
    keys = np.minimum(sources, targets) * size + np.maximum(sources, targets)
    pairs, pair_of = np.unique(keys, return_inverse=True)
    a, b = np.divmod(pairs, max(size, 1))
    ends, others = np.r_[a, b], np.r_[b, a]
    degree = np.bincount(ends, minlength=size)
    # As in PageRank, a document's links share one vote.
    votes = np.bincount(pair_of, 1 / np.bincount(sources)[sources], len(pairs))
    strength = np.tile(votes.clip(max=1), 2)
    order = np.lexsort((-strength, ends))
    rank = np.empty(len(ends), np.int64)
    rank[order] = np.arange(len(ends)) - (np.cumsum(degree) - degree)[ends[order]]
    wanted = rank < np.clip(_MOST**2 // degree[ends], _FEWEST, _MOST)
    kept = wanted & np.roll(wanted, len(pairs))  # by both of its ends
    width = int(rank[kept].max(initial=0)) + 1
    linked, strengths = np.full((size, width), -1, np.int32), np.zeros((size, width), np.float32)
    linked[ends[kept], rank[kept]], strengths[ends[kept], rank[kept]] = others[kept], strength[kept]
    return linked, strengths
