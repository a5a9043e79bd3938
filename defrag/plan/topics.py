"""Sorts documents cheaply into a few topics of equal cost, so that neighbours share a buffer.

Routing uses this when a corpus needs more than one buffer. The method is balanced k-means on the
BM25 signatures of the documents' openings. It is fitted on a sample, and the other documents are
scored a batch at a time, so its memory does not grow with their tokens.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.plan.repetition import remove_boilerplate
from defrag.support.arrays import Array
from retrievers import BM25Retriever
from retrievers.kernels import kernel

MAX_TOPICS = 64
# Raising any of these buys purer topics with time.
_OPENING_TOKENS = 384  # that are read of each document
_SAMPLE_SIZE = 32_768  # documents on which the topics are fitted
_TERM_SLOTS = 1 << 17  # to which terms are hashed; each also costs memory for every topic
_ROUNDS = 12  # of k-means

_BM25 = BM25Retriever(signature_size=48)


class _TopicSignatures(NamedTuple):
    """Each document's heaviest terms. Document i has the entries `offsets[i]:offsets[i + 1]`."""

    terms: Array
    weights: Array
    offsets: Array


def assign_topics(
    region: Buffer, costs: Array, topics: int, rng: np.random.Generator, threads: int
) -> Array:
    """Return each document's topic, from 0 to `topics` - 1. The topics' total costs are about equal."""
    # Every batch is a random sample, so that its term frequencies stand for those of the region.
    batch_count = -(-len(region) // _SAMPLE_SIZE)  # rounded up
    batches = [np.sort(rows) for rows in np.array_split(rng.permutation(len(region)), batch_count)]
    topic_of = np.zeros(len(region), np.int64)
    workers = min(threads, len(batches))

    def read_batch(rows: Array) -> _TopicSignatures:
        return _compute_signatures(region, rows, threads // workers)

    def fit_to_sample(rows: Array) -> Array:
        """Run k-means on the first batch, and return each term's weight in each topic."""
        signatures = read_batch(rows)
        topic_of[rows] = rng.integers(topics, size=len(rows))
        for _ in range(_ROUNDS):
            term_weights = _sum_term_weights(signatures, topic_of[rows], topics)
            affinities = _compute_affinities(signatures, term_weights, topic_of[rows])
            topic_of[rows] = _choose_balanced(affinities, costs[rows])
            del affinities
        return term_weights

    def assign_batch(rows: Array) -> None:
        signatures = read_batch(rows)  # This need not wait for the topics.
        affinities = _compute_affinities(signatures, fitted.result(), np.full(len(rows), -1))
        topic_of[rows] = _choose_balanced(affinities, costs[rows])

    with ThreadPoolExecutor(workers) as pool:
        fitted = pool.submit(fit_to_sample, batches[0])
        list(pool.map(assign_batch, batches[1:]))
    fitted.result()  # If there is no other batch, nothing has raised its error yet.
    return topic_of


def _compute_signatures(region: Buffer, rows: Array, threads: int) -> _TopicSignatures:
    """Return the BM25 signatures of these documents' openings, without their boilerplate."""
    lengths = region.lengths[rows].clip(max=_OPENING_TOKENS)
    openings = region.fragments(rows, np.zeros_like(rows), lengths, threads)
    terms, weights, offsets = _BM25.signatures(remove_boilerplate(openings))
    return _TopicSignatures(terms % _TERM_SLOTS, weights, offsets)


def _choose_balanced(affinities: Array, costs: Array) -> Array:
    """Return each document's topic. Those with the clearest favourite choose first."""
    ascending = np.sort(affinities, axis=1)
    lead_of_favourite = ascending[:, -1] - ascending[:, -2]
    return _choose_in_turn(affinities, costs, np.argsort(-lead_of_favourite, kind="stable"))


@kernel
def _sum_term_weights(signatures: _TopicSignatures, topic_of: Array, topics: int) -> Array:
    """Return each term's total weight in each topic's documents, of shape [_TERM_SLOTS, topics]."""
    terms, weights, offsets = signatures
    term_weights = np.zeros((_TERM_SLOTS, topics), np.float32)
    for row in range(len(topic_of)):
        for entry in range(offsets[row], offsets[row + 1]):
            term_weights[terms[entry], topic_of[row]] += weights[entry]
    return term_weights


@kernel
def _compute_affinities(
    signatures: _TopicSignatures, term_weights: Array, topic_of: Array
) -> Array:
    """Return each document's affinity to each topic: the topic's share of its terms, by weight.

    Shares, unlike a centroid's weights, let a rare term count as much as a common one. A document's
    own part in `term_weights` is left out. `topic_of` says in which topic that is, or is -1.
    """
    terms, weights, offsets = signatures
    affinities = np.zeros((len(topic_of), term_weights.shape[1]), np.float32)
    for row in range(len(topic_of)):
        current_topic = topic_of[row]
        for entry in range(offsets[row], offsets[row + 1]):
            weight = weights[entry]
            weight_by_topic = term_weights[terms[entry]]
            weight_in_others = weight_by_topic.sum()
            if current_topic >= 0:
                weight_in_others -= weight
            scale = weight / (weight_in_others + np.float32(0.1))
            for topic in range(len(weight_by_topic)):
                affinities[row, topic] += scale * weight_by_topic[topic]
            if current_topic >= 0:
                affinities[row, current_topic] -= scale * weight
    return affinities


@kernel
def _choose_in_turn(affinities: Array, costs: Array, order: Array) -> Array:
    """Give each document in `order` its best topic among those that still have free space."""
    topics = affinities.shape[1]
    free_space = np.full(topics, costs.sum() / topics)
    topic_of = np.empty(len(costs), np.int64)
    for row in order:
        best = -1
        for topic in range(topics):
            if free_space[topic] > 0 and (
                best < 0 or affinities[row, topic] > affinities[row, best]
            ):
                best = topic
        topic_of[row] = max(best, 0)
        free_space[topic_of[row]] -= costs[row]
    return topic_of
