"""What a folder's manifest remembers of the records that `remove` took out.

A removed text is normally known by its content hash alone (see `exclusions.py`), and the manifest
then holds only a hash of the record's id. That shows a repeated request for what it is, and keeps
the id out of the lists of dropped records.

Some records must be recognised by their id instead. An id alone is not enough, since two files may
both number their records from 0, so it is hashed together with one piece of *evidence*:

- the content hash, if the user keeps the text's copies under other ids;
- the fingerprint of the record's input, if its text is not known, as for a bad record;
- that fingerprint or a digest of its tokens, if an earlier release removed it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from defrag.support.files import compute_digest

#: Maps the hash of an id to the hashes of that id with each piece of evidence.
Removals = dict[str, list[str]]


def describe_removal(document_id: str | None, evidence: Iterable[str | int]) -> Removals:
    """Return the hashes by which one removed record can be recognised again."""
    hashes = {compute_digest([document_id, value]) for value in evidence}
    return {compute_digest(document_id): sorted(hashes)}


def merge_removals(several: Iterable[Mapping[str, list[str]]]) -> Removals:
    """Return the union of the removals of several records or folders."""
    merged: Removals = {}
    for removals in several:
        for id_hash, hashes in removals.items():
            merged[id_hash] = sorted({*merged.get(id_hash, ()), *hashes})
    return merged


def is_removed_id(removals: Removals, document_id: str | None) -> bool:
    """Return whether some record with this id was removed."""
    return compute_digest(document_id) in removals


def is_removed(removals: Removals, document_id: str | None, evidence: Iterable[str | int]) -> bool:
    """Return whether a record with this id, and with one of these pieces of evidence, was removed."""
    ((id_hash, hashes),) = describe_removal(document_id, evidence).items()
    return not set(hashes).isdisjoint(removals.get(id_hash, ()))


def redact_set_aside_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a line of set-aside.jsonl without all that it reveals about a removed record."""
    return entry | {"id": None, "file": None, "cause": "removed", "record": None}
