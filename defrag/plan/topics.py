"""Sort documents into a few topics of equal weight, cheaply, so that neighbours share a buffer.

Balanced k-means on BM25 signatures of the documents' openings. It is fitted on a sample, and the
rest are scored a batch at a time, so its memory does not grow with their tokens.
"""

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.plan.repetition import without_boilerplate
from defrag.support.arrays import Array
from retrievers import BM25Retriever
from retrievers.kernels import each, kernel

MOST_TOPICS = 64
# Each of these buys purer topics with time: tokens read of a document, documents that the topics
# are fitted on, slots that terms are hashed to (also memory, for each topic), and k-means rounds.
_OPENING, _SAMPLE, _FEATURES, _ROUNDS = 384, 32_768, 1 << 17, 12
_SIGNER = BM25Retriever(signature_size=48)


def topic_of(
    region: Buffer, costs: Array, topics: int, rng: np.random.Generator, threads: int
) -> Array:
    """Each document's topic. The topics' total costs are about equal."""

    def signatures(rows: Array, threads: int) -> tuple[Array, Array, Array]:
        lengths = region.lengths[rows].clip(max=_OPENING)
        openings = region.fragments(rows, np.zeros_like(rows), lengths, threads)
        terms, weights, offsets = _SIGNER.signatures(without_boilerplate(openings))
        return terms % _FEATURES, weights, offsets

    # Every batch is a random sample, so that each one's term frequencies stand for the region's.
    batches = np.array_split(rng.permutation(len(region)), -(-len(region) // _SAMPLE))
    sample, *others = map(np.sort, batches)
    signed, topic = signatures(sample, threads), np.zeros(len(region), np.int64)
    topic[sample] = rng.integers(topics, size=len(sample))
    for _ in range(_ROUNDS):
        sums = _sums(*signed, topic[sample], topics)
        topic[sample] = _balanced(_affinities(*signed, sums, topic[sample]), costs[sample])
    count = max(min(threads, len(others)), 1)

    def place(first: int) -> None:
        for rows in others[first::count]:
            affinities = _affinities(
                *signatures(rows, threads // count), sums, np.full(len(rows), -1)
            )
            topic[rows] = _balanced(affinities, costs[rows])

    each(place, range(count))
    return topic


def _balanced(affinities: Array, costs: Array) -> Array:
    """Those who care most choose first."""
    ranked = np.sort(affinities, axis=1)
    return _choose(affinities, costs, np.argsort(ranked[:, -2] - ranked[:, -1], kind="stable"))


@kernel
def _sums(terms: Array, weights: Array, offsets: Array, topic: Array, topics: int) -> Array:
    sums = np.zeros((_FEATURES, topics), np.float32)
    for row in range(len(topic)):
        for entry in range(offsets[row], offsets[row + 1]):
            sums[terms[entry], topic[row]] += weights[entry]
    return sums


@kernel
def _affinities(terms: Array, weights: Array, offsets: Array, sums: Array, own: Array) -> Array:
    """A topic's share of each of a document's terms, not counting the document itself.

    Shares, unlike a centroid's weights, let a rare term count as much as a common one.
    """
    found = np.zeros((len(own), sums.shape[1]), np.float32)
    for row in range(len(own)):
        for entry in range(offsets[row], offsets[row + 1]):
            weight, held = weights[entry], sums[terms[entry]]
            share = weight / (held.sum() - weight * (own[row] >= 0) + np.float32(0.1))
            for topic in range(len(held)):
                found[row, topic] += share * held[topic]
            if own[row] >= 0:
                found[row, own[row]] -= share * weight
    return found


@kernel
def _choose(affinities: Array, costs: Array, order: Array) -> Array:
    room = np.full(affinities.shape[1], costs.sum() / affinities.shape[1])
    chosen = np.empty(len(costs), np.int64)
    for row in order:
        best = -1
        for topic in range(len(room)):
            if room[topic] > 0 and (best < 0 or affinities[row, topic] > affinities[row, best]):
                best = topic
        chosen[row] = max(best, 0)
        room[chosen[row]] -= costs[row]
    return chosen
