"""What the fields that relate documents came to: counts for the report, and warnings."""

from collections.abc import Mapping

import numpy as np

from retrievers._shared.values import value_numbers

from .._documents.buffer import Buffer
from .._options.options import PlanOptions
from .._support.arrays import Array, changes
from .._support.errors import flag_of
from .clusters import set_hashes
from .counts import Tally
from .ordering import links_in_runs
from .strategy import Task

_SHARED = ("keep_together", "related_by", "within")  # the options that look for equal values


def tally_values(buffer: Buffer, options: Mapping[str, object]) -> Tally:
    counts = {}
    for option in filter(options.get, _SHARED):
        values = buffer.metadata[str(options[option])]
        numbers = value_numbers(values)
        counts[f"{option} shared"] = int((np.bincount(numbers[numbers >= 0]) > 1).sum())
        counts[f"{option} lists"] = sum(isinstance(v, list) and len(v) > 1 for v in values)
    return counts


def tally_links(plan: Array, task: Task) -> Tally:
    runs = np.cumsum(changes(plan["chunk"], plan["group"]))
    return {"links kept": len(links_in_runs(plan["doc"], runs, *task.links)[0])}


def tally_sets(plan: Array, buffer: Buffer, field: str, oversize: list[int]) -> Tally:
    """Without the `oversize` ones, of which other buffers have parts."""
    hashes = set_hashes(buffer.metadata[field])
    names, sets, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    sets = sets[np.searchsorted(buffer.docs, plan["doc"])]
    runs = np.cumsum(changes(plan["chunk"], plan["group"]))
    groups = np.bincount(np.unique(np.c_[sets, runs], axis=0)[:, 0])
    groups = groups[(sizes > 1) & ~np.isin(names, [0, *oversize])]
    return {"sets": len(groups), "sets whole": int((groups == 1).sum())}


def idle_fields(
    counts: Mapping[str, int], options: PlanOptions, link_field: str | None
) -> list[str]:
    """A sentence for each field that does not do what it was given for."""
    found = []
    for option in filter(options.get, _SHARED):
        named = f"{flag_of(option)} {options.get(option)}"
        if counts[f"{option} lists"]:
            advice = "for lists of ids, use --link-field"
            found.append(f"{named}: a list is one value, equal only to the same list; {advice}.")
        elif not counts[f"{option} shared"]:
            found.append(f"{named} relates nothing: no two documents share a value.")
    if link_field and not counts["links"]:
        problem = "no link names another document's id; --id-field says where the ids are"
        found.append(f"--link-field {link_field} relates nothing: {problem}.")
    return found
