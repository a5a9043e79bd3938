"""Documents that link to one another (hyperlinks, citations, imports, replies) are related."""

from dataclasses import dataclass, field
from typing import ClassVar

from .._bm25.retriever import BM25Retriever
from .._protocol import Array, Fragments, Retriever, RetrieverError, Search
from .._shared import values
from .._shared.asking import CheckedSearch, mixed
from .._shared.candidates import FollowedLinks


@dataclass(frozen=True)
class LinkRetriever:
    """Linked fragments come first, in either direction; `text` fills the places left.

    `link_field` lists the ids of the documents that a record refers to.
    """

    threshold: ClassVar[float | None] = None

    link_field: str
    text: Retriever = field(default_factory=BM25Retriever)

    def _weighted_parts(self) -> list[tuple[Retriever, float]]:
        return [(self.text, 1)]

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.link_field,)

    def index(self, fragments: Fragments) -> Search:
        if self.link_field not in fragments.metadata or fragments.ids is None:
            raise RetrieverError(f"the fragments need ids, and the field {self.link_field!r}")
        pairs = values.link_pairs(fragments.metadata[self.link_field], fragments.ids)
        by_text, links = CheckedSearch(self.text, fragments), FollowedLinks(*pairs, len(fragments))

        def search(queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
            return links.merged(queries, k, allowed, *by_text(queries, k, allowed))

        return mixed(search, [(by_text, 1)])
