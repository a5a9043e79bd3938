"""What a retriever may state about itself, and what is assumed where it does not."""

import dataclasses
from typing import Any


class Traits:
    def __init__(self, retriever: Any) -> None:
        self._retriever, threshold = retriever, getattr(retriever, "threshold", None)
        if threshold is None and isinstance(
            stated := getattr(type(retriever), "threshold", None), float
        ):
            threshold = stated  # a subclass's, which the base's own default would hide
        #: The record fields that it reads, and those of them that hold embeddings.
        self.fields, self.vector_fields = map(self._names, ("fields", "vector_fields"))
        #: A field of links, which defrag is to follow.
        self.link_field: str | None = getattr(retriever, "link_field", None)
        #: Bytes a fragment that its index takes beyond BM25's. By default, enough for an embedding.
        self.extra_bytes: int = getattr(retriever, "extra_bytes", 4000)
        #: Whether the `chance` of its search function, if that has one, outranks its threshold.
        self.by_chance: bool = getattr(retriever, "by_chance", threshold is None)
        #: The one that it was given, or else the one for buffers in which chance cannot be measured.
        self.threshold: Any = getattr(retriever, "usual_threshold", None)
        if threshold is not None:
            self.threshold = threshold

    def _names(self, attribute: str) -> tuple[str, ...]:
        names = getattr(self._retriever, attribute, ())
        return (names,) if isinstance(names, str) else tuple(names)

    def prepare(self) -> None:
        """Loads its model, or whatever else may fail, before any input is read."""
        if hasattr(self._retriever, "prepare"):
            self._retriever.prepare()

    @property
    def fingerprint(self) -> str | None:
        """Changes whenever its answers may. Without one, its unfinished plans are made again."""
        value = self._retriever
        if value is None or isinstance(value, str | int | float):
            return repr(value)
        if hasattr(value, "fingerprint") or not dataclasses.is_dataclass(value):
            return getattr(value, "fingerprint", None)
        parts = [Traits(getattr(value, f.name)).fingerprint for f in dataclasses.fields(value)]
        return None if None in parts else f"{type(value).__qualname__}{parts}"


def traits_of(retriever: object) -> Traits:
    """A retriever's optional attributes, with their defaults filled in."""
    return Traits(retriever)


class Composite:
    """For a retriever whose score is a weighted sum of others': it has the traits of them all."""

    def parts(self) -> list[tuple[Any, float]]:
        """Those retrievers, and their weights."""
        raise NotImplementedError

    def _traits(self) -> list[Traits]:
        return [Traits(retriever) for retriever, _ in self.parts()]

    @property
    def threshold(self) -> float:
        return float(sum(weight * Traits(part).threshold for part, weight in self.parts()))

    @property
    def by_chance(self) -> bool:
        return any(traits.by_chance for traits in self._traits())

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for traits in self._traits() for name in traits.fields)

    @property
    def vector_fields(self) -> tuple[str, ...]:
        return tuple(name for traits in self._traits() for name in traits.vector_fields)

    @property
    def extra_bytes(self) -> int:
        return sum(traits.extra_bytes for traits in self._traits())

    def prepare(self) -> None:
        for traits in self._traits():
            traits.prepare()
