"""Form the groups of --max-group, by joining related fragments along their heaviest edges first."""

import numpy as np

from defrag.support.arrays import Array
from retrievers.kernels import find_root, kernel, no_alloc_helper


def form_small_groups(
    partners: Array,
    weights: Array,
    sizes: Array,
    duplicate_clusters: Array,
    capacity: int,
    max_members: int,
) -> Array:
    """Return each fragment's group, numbered from 0.

    `partners` and `weights` list each fragment's edges, padded with -1. A group has at most
    `capacity` tokens and `max_members` fragments, of which no two are near-duplicates.
    """
    sources, columns = np.nonzero(partners >= 0)
    heaviest_first = np.argsort(-weights[sources, columns], kind="stable")
    targets = partners[sources, columns].astype(np.int64)
    roots = _join_along_edges(
        sources[heaviest_first],
        targets[heaviest_first],
        sizes.astype(np.int64),
        duplicate_clusters.astype(np.int64),
        capacity,
        max_members,
    )
    return np.asarray(np.unique(roots, return_inverse=True)[1])


@kernel
def _join_along_edges(
    sources: Array,
    targets: Array,
    loads: Array,
    duplicate_clusters: Array,
    capacity: int,
    max_members: int,
) -> Array:
    """Join the groups at the ends of each edge in turn (union-find), and return each node's root."""
    parent = np.arange(len(loads))
    member_counts = np.ones(len(loads), np.int64)
    next_member = np.arange(len(loads))  # The members of a group form a circular list.
    for edge in range(len(sources)):
        root = find_root(parent, sources[edge])
        other = find_root(parent, targets[edge])
        is_too_long = loads[root] + loads[other] > capacity
        has_too_many = member_counts[root] + member_counts[other] > max_members
        if root == other or is_too_long or has_too_many:
            continue
        if _have_duplicates(root, other, next_member, member_counts, duplicate_clusters):
            continue
        parent[other] = root
        loads[root] += loads[other]
        member_counts[root] += member_counts[other]
        # Exchanging the successors of two members joins their lists.
        after_root = next_member[root]
        next_member[root] = next_member[other]
        next_member[other] = after_root
    for node in range(len(parent)):
        parent[node] = find_root(parent, node)
    return parent


@no_alloc_helper
def _have_duplicates(
    root: int, other: int, next_member: Array, member_counts: Array, duplicate_clusters: Array
) -> bool:
    """Return whether a member of one group is a near-duplicate of a member of the other."""
    member = root
    other_member = other
    for _ in range(member_counts[root]):
        member = next_member[member]
        if duplicate_clusters[member] < 0:
            continue
        for _ in range(member_counts[other]):
            other_member = next_member[other_member]
            if duplicate_clusters[other_member] == duplicate_clusters[member]:
                return True
    return False
