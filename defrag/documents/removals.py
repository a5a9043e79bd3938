"""What a folder remembers of its removed documents, so that no later command brings them back.

An id alone is not enough, since two files may both number their records from 0. So a document is
known again by its id together with its tokens or its input's fingerprint. Only hashes of these are stored.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from defrag.support.files import digest_of

# For each id's hash, those of the inputs and the tokens.
Removals = dict[str, list[str]]


def removal(name: str | None, source: str, digest: int | None) -> Removals:
    """Of one document. A record that was set aside has no tokens; one without an id has only those."""
    marks = (digest,) if name is None else (source, digest)
    return {digest_of(name): [digest_of([name, mark]) for mark in marks if mark]}


def united(several: Iterable[Mapping[str, list[str]]]) -> Removals:
    found: Removals = {}
    for key, marks in (entry for removals in several for entry in removals.items()):
        found[key] = sorted({*found.get(key, ()), *marks})
    return found


def has_id(removals: Removals, name: str | None) -> bool:
    return digest_of(name) in removals


def has(removals: Removals, name: str, source: str, digest: int | None = None) -> bool:
    ((key, marks),) = removal(name, source, digest).items()
    return not set(marks).isdisjoint(removals.get(key, ()))


def purged(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry of the set-aside file, without what it says of a removed record."""
    return entry | {"id": None, "file": None, "cause": "removed", "record": None}
