"""Improve an assignment of fragments to chunks by moves and swaps.

The aim is the total weight of the edges inside chunks. A chunk may overflow on the way, at a
price a token that rises each time it is found overfull and sinks while it is not. That lets a
good neighbour in first, and finds who has to leave afterwards.

A sweep visits each chunk once. The visit spreads the chunk's pull over its members' neighbours,
after which any swap with one of its members costs a few additions to judge.
"""

from typing import Any

import numpy as np

from retrievers._jit import inline, kernel, signed

from .._arrays import Array

_CHUNKS_TRIED = 16
_PARTNERS_TRIED = 8
_STRANGERS_TRIED = 8  # partners picked by size alone, when a chunk is overfull
_PRICE_RISE, _PRICE_FALL, _PRICE_LIMIT = 1.7, 0.8, 1e7
_DUPLICATE_COST = 1e3  # far above any edge's weight, which is about 1


@inline
def _random(state: np.uint64) -> np.uint64:
    state ^= state << np.uint64(13)
    state ^= state >> np.uint64(7)
    return state ^ state << np.uint64(17)


@inline
def _enter(node: Any, chunk: int, head: Array, after: Array, before: Array) -> None:
    """A chunk's members form a ring."""
    first = head[chunk]
    if first < 0:
        head[chunk] = after[node] = before[node] = node
    else:
        after[node], before[node] = first, before[first]
        after[before[first]] = node
        before[first] = node


@kernel
def _has_kin(node: int, member: int, leaving: int, family: Array, after: Array, most: int) -> bool:
    """Whether `most` of the ring of `member` hold a near-duplicate of `node`, other than `leaving`."""
    other = member
    for _ in range(most):
        if family[other] == family[node] and other != node and other != leaving:
            return True
        other = after[other]
        if other == member:
            break
    return False


@kernel
def anneal(
    chunk_of: Array,
    chunks: int,
    capacity: int,
    sizes: Array,
    family: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    by_size: Array,
    fitting: Array,
    temperatures: Array,
    prices: Array,
    seed: int,
) -> None:
    """Run one sweep for each temperature and price, changing `chunk_of` in place.

    `by_size` lists the fragments from the smallest, and fitting[s] counts those of size <= s.
    A negative temperature marks a sweep that visits only the overfull chunks.
    """
    # Indices are unsigned throughout, which spares numba its checks for negative ones.
    nodes = len(sizes)
    loads, counts = np.zeros(chunks, np.int64), np.zeros(chunks, np.int32)
    head = np.full(chunks, -1, np.int32)
    after, before = np.empty(nodes, np.uint32), np.empty(nodes, np.uint32)
    held = np.zeros(nodes, np.float32)  # each fragment's weight towards its own chunk
    for node in np.arange(nodes).astype(np.uint32):
        loads[chunk_of[node]] += sizes[node]
        counts[chunk_of[node]] += 1
        _enter(node, chunk_of[node], head, after, before)
        for edge in range(offsets[node], offsets[node + 1]):
            held[node] += weights[edge] * (chunk_of[targets[edge]] == chunk_of[node])
    pull = np.zeros(nodes, np.float32)  # towards the chunk being visited
    bond = np.zeros(nodes, np.float32)  # towards the member being placed
    offer = np.zeros(chunks, np.float32)  # from that member to each chunk
    contacts, members = np.empty(nodes + 1, np.uint32), np.empty(nodes, np.uint32)
    markup = np.ones(chunks, np.float32)
    gumbel = -np.log(-np.log((np.arange(1024) + 0.5) / 1024))
    # Bounds the work where chunks are crowded and near-duplicates abound; otherwise never reached.
    looks = 8 + sizes.sum() // (2 * (family >= 0).sum() + 1)
    state = np.uint64(seed) | np.uint64(1)

    for sweep in range(len(prices)):
        heat = max(temperatures[sweep], 0.0)
        for home in range(chunks):
            if temperatures[sweep] < 0 and loads[home] <= capacity:
                continue
            node, present = np.uint32(head[home]), counts[home]
            for place in range(present):
                members[place] = node
                for edge in range(offsets[node], offsets[node + 1]):
                    pull[targets[edge]] += weights[edge]
                node = after[node]

            for node in members[:present]:
                met = 0
                for edge in range(offsets[node], offsets[node + 1]):
                    other = targets[edge]
                    bond[other], contacts[met] = weights[edge], other
                    met += offer[chunk_of[other]] == 0
                    offer[chunk_of[other]] += weights[edge]
                size = sizes[node]
                excess = loads[home] - capacity
                price = prices[sweep] * markup[home]
                clashes = family[node] >= 0 and _has_kin(
                    node, node, signed(node), family, after, looks
                )
                leaving = price * max(excess, 0) - held[node] + _DUPLICATE_COST * clashes
                strangers = _STRANGERS_TRIED if excess > 0 or clashes else 1
                state = _random(state)
                best = heat * gumbel[state & np.uint64(1023)] + 1e-5
                best_chunk = -1
                best_partner = -1

                for attempt in range(strangers + min(met, _CHUNKS_TRIED)):
                    state = _random(state)
                    draw, partners = signed(state >> np.uint64(33)), 1
                    if attempt >= strangers:
                        # The strongest contacts come first; of a hub's many others, a sample.
                        pick, half = attempt - strangers, _CHUNKS_TRIED // 2
                        if met > _CHUNKS_TRIED and pick >= half:
                            pick = half + (draw * (met - half) >> 31)
                        partner, partners = after[contacts[pick]], _PARTNERS_TRIED
                    elif attempt & 1:
                        partner = np.uint32(draw * nodes >> 31)
                    else:
                        just_fits = fitting[max(size - max(excess, 0), 0)]
                        partner = by_size[max(just_fits - 1 - (draw & 63), 0)]
                    chunk = chunk_of[partner]
                    if chunk == home:
                        continue
                    its_excess, its_price = loads[chunk] - capacity, prices[sweep] * markup[chunk]
                    base = leaving + offer[chunk] + its_price * max(its_excess, 0)
                    base += heat * gumbel[state & np.uint64(1023)]
                    gain = (
                        base - price * max(excess - size, 0) - its_price * max(its_excess + size, 0)
                    )
                    if gain > best and counts[home] > 1:
                        if family[node] >= 0 and _has_kin(node, partner, -1, family, after, looks):
                            gain -= _DUPLICATE_COST
                        if gain > best:
                            best, best_chunk, best_partner = gain, signed(chunk), -1
                    for _ in range(min(partners, counts[chunk])):
                        shift = size - sizes[partner]
                        gain = base + (pull[partner] - held[partner] - 2 * bond[partner])
                        gain -= price * max(excess - shift, 0) + its_price * max(
                            its_excess + shift, 0
                        )
                        if gain > best:
                            if family[node] >= 0 and _has_kin(
                                node, partner, signed(partner), family, after, looks
                            ):
                                gain -= _DUPLICATE_COST
                            if family[partner] >= 0 and _has_kin(
                                partner, node, signed(node), family, after, looks
                            ):
                                gain -= _DUPLICATE_COST
                            if gain > best:
                                best = gain
                                best_chunk = signed(chunk)
                                best_partner = signed(partner)
                        partner = after[partner]

                for edge in range(offsets[node], offsets[node + 1]):
                    bond[targets[edge]] = offer[chunk_of[targets[edge]]] = 0
                for mover, old, new in (
                    (signed(node), home, best_chunk),
                    (best_partner, best_chunk, home),
                ):
                    if best_chunk < 0 or mover < 0:
                        break
                    held[mover], sign = 0, 1 if new == home else -1
                    for edge in range(offsets[mover], offsets[mover + 1]):
                        other, weight = targets[edge], weights[edge]
                        pull[other] += sign * weight
                        held[other] += weight * (
                            signed(chunk_of[other] == new) - (chunk_of[other] == old)
                        )
                        held[mover] += weight * (chunk_of[other] == new)
                    chunk_of[mover] = new
                    loads[old], loads[new] = loads[old] - sizes[mover], loads[new] + sizes[mover]
                    counts[old], counts[new] = counts[old] - 1, counts[new] + 1
                    after[before[mover]], before[after[mover]] = after[mover], before[mover]
                    head[old] = after[mover] if counts[old] else -1
                    _enter(mover, new, head, after, before)

            node = np.uint32(head[home])
            for _ in range(counts[home]):
                for edge in range(offsets[node], offsets[node + 1]):
                    pull[targets[edge]] = 0
                node = after[node]
            change = _PRICE_RISE if loads[home] > capacity else _PRICE_FALL
            markup[home] = min(max(markup[home] * change, 1), _PRICE_LIMIT)
