"""What a retriever may state about itself, and what is assumed where it does not."""

import dataclasses
from typing import Any


class Traits:
    """If a retriever's score is a weighted sum of others', it has the traits of them all.

    It names those others, with their weights, in `_weighted_parts()`.
    """

    def __init__(self, retriever: Any) -> None:
        weighted = retriever._weighted_parts() if hasattr(retriever, "_weighted_parts") else []
        self._retriever, self._parts = retriever, [Traits(part) for part, _ in weighted]
        given = getattr(retriever, "threshold", None)
        of_class = getattr(type(retriever), "threshold", None)
        if given is None and isinstance(of_class, float):
            given = of_class  # a subclass's, which the default of its base's field would hide
        # By default, the bytes are enough for an embedding.
        usual, by_chance, extra_bytes = getattr(retriever, "usual_threshold", None), True, 4000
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
