"""What a folder remembers of its removed documents, so that no later command brings them back.

An id alone is not enough, since two files may both number their records from 0. So a document is
recognised by its id together with either its tokens or the fingerprint of its input. Only hashes of
these are stored, so the manifest reveals nothing about the document.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from defrag.support.files import compute_digest

#: Maps the hash of an id to hashes of that id together with an input or with a document's tokens.
Removals = dict[str, list[str]]


def record_removal(document_id: str | None, fingerprint: str, token_digest: int | None) -> Removals:
    """Return the hashes by which one removed document can be recognised again.

    A record that was set aside has no `token_digest`. A document without an id is known by its
    tokens alone, because its input's `fingerprint` would match all the others from that input.
    """
    evidence = [token_digest] if document_id is None else [fingerprint, token_digest]
    hashes = [compute_digest([document_id, value]) for value in evidence if value]
    return {compute_digest(document_id): hashes}


def merge_removals(several: Iterable[Mapping[str, list[str]]]) -> Removals:
    """Return the union of the removals of several documents or folders."""
    merged: Removals = {}
    for removals in several:
        for id_hash, hashes in removals.items():
            merged[id_hash] = sorted({*merged.get(id_hash, ()), *hashes})
    return merged


def is_removed_id(removals: Removals, document_id: str | None) -> bool:
    """Return whether some document with this id was removed."""
    return compute_digest(document_id) in removals


def is_removed(
    removals: Removals, document_id: str | None, fingerprint: str, token_digest: int | None = None
) -> bool:
    """Return whether a document with this id, and with this input or these tokens, was removed."""
    id_hash = compute_digest(document_id)
    hashes = record_removal(document_id, fingerprint, token_digest)[id_hash]
    return not set(hashes).isdisjoint(removals.get(id_hash, ()))


def redact_set_aside_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a line of set-aside.jsonl without all that it reveals about a removed record."""
    return entry | {"id": None, "file": None, "cause": "removed", "record": None}
