"""Choose the texts that a trial holds out, and put each into the contexts in which it is scored.

The held-out texts come in pairs of related documents. Each text is scored in several contexts, such
as alone or after its pair's other text. One text in one context is a `Probe`.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from defrag.documents.buffer import ID_FIELD_NAME, Buffer
from defrag.select.duplicates import connected_components, find_duplicate_pairs_in_buffer
from defrag.support.arrays import (
    Array,
    group_rows_by_value,
    hash_integers,
    lengths_to_offsets,
    make_rng,
)
from defrag.support.errors import DefragError
from retrievers import BM25Retriever, Fragments, values

#: The contexts in which each held-out text is scored. `_build_contexts` says what they hold. A
#: "relative" is the related text of its pair, and a "stranger" is an unrelated text.
CONTEXTS = (
    "alone",
    "relative",
    "stranger",
    "among strangers",
    "far relative",
    "own end",
    "retrieved",
)
#: The words that users read for each context, and for the mean over all of them.
CONTEXT_LABELS = {
    "alone": "alone",
    "relative": "related text",
    "stranger": "unrelated text",
    "among strangers": "mixed texts",
    "far relative": "far related",
    "own end": "own end",
    "retrieved": "retrieved texts",
    "mean": "mean",
}
CONTEXT_MEANINGS = {
    "alone": "The text is scored with nothing before it.",
    "relative": "It follows one related text.",
    "stranger": "It follows unrelated text of the same length.",
    "among strangers": "It follows one related and two unrelated texts, in random order.",
    "far relative": "A related text is at the other end of the chunk, with unrelated text between.",
    "own end": "The text's end is scored, and its own beginning is at the other end of the chunk.",
    "retrieved": "It follows the training documents that BM25 finds for its first words.",
    "mean": "This is the mean over all these contexts.",
}
#: A model may never have seen a text start at position 0, or never one after an EOS. So a text alone
#: is scored in both ways, and the better one counts.
AFTER_EOS = "after an EOS"

# The number of held-out pairs is this share of the number of documents, within these limits. More
# pairs narrow the confidence intervals, but take data and time from training.
_PAIRS_PER_DOCUMENT = 0.03
_MIN_PAIRS = 3
_MAX_PAIRS = 300
#: A document must have more of the trial's tokens than this to be held out.
_MIN_HELD_OUT_TOKENS = 12
#: So many of its nearest neighbours by BM25 count as related to a document.
_BM25_NEIGHBOURS = 8
#: A passage of this many tokens that is also trained on is boilerplate. It must be a power of two.
_PASSAGE_TOKENS = 32
#: This bounds the memory for hashing the training corpus's passages.
_TOKENS_PER_HASHING_BATCH = 1 << 22
#: The probes of one pair fill about this many chunks.
_CHUNKS_PER_PAIR = 9
# In the context "retrieved", so many of a text's first tokens find so many training documents.
_QUERY_TOKENS = 12
_RETRIEVED_DOCUMENTS = 2


class Probe(NamedTuple):
    """One held-out text in one context."""

    #: One of `CONTEXTS`, or `AFTER_EOS`.
    context: str
    #: The number of the text's pair, from 0.
    pair: int
    #: The tokens that the model reads first, without being scored on them.
    before: Array
    #: The tokens whose loss is measured.
    scored: Array

    @property
    def length(self) -> int:
        return len(self.before) + len(self.scored)


class HeldOutPairs:
    """Pairs of the pool's documents that are related, but are not duplicates, to be held out.

    `related_field` names the field that says which documents are related. Without it, BM25 decides.
    """

    def __init__(
        self, pool: Buffer, related_field: str | None, token_ratio: float, threads: int
    ) -> None:
        duplicate_pairs = find_duplicate_pairs_in_buffer(pool, threads)
        #: The duplicate cluster of each row of the pool.
        self._clusters = connected_components(duplicate_pairs, np.arange(len(pool)))
        self._find_related = cache(_make_related_finder(pool, related_field, threads))
        is_long_enough = pool.lengths > _MIN_HELD_OUT_TOKENS * token_ratio
        pairs = self._draw_pairs(is_long_enough, is_ranked=not related_field)
        if len(pairs) < _MIN_PAIRS:
            how = f"by the field {related_field!r}" if related_field else "by BM25"
            raise DefragError(
                f"Too few of the {len(pool):,} documents have a related one {how} that is not a "
                f"duplicate. A trial holds out at least {_MIN_PAIRS} such pairs, so give it more "
                "documents, or name another field with --relatives."
            )
        #: The rows of the pool that are held out, in an array of shape [pairs, 2].
        self.rows = np.array(pairs)

    def _draw_pairs(self, is_long_enough: Array, is_ranked: bool) -> list[tuple[int, int]]:
        """Visit the documents in random order, and pair each with a related one until there are enough.

        No duplicate cluster is used twice. If a document's related documents come best first
        (`is_ranked`), it is paired with the best that is available, and otherwise with a random one.
        """
        clusters = self._clusters
        document_count = len(clusters)
        wanted_pairs = np.clip(_PAIRS_PER_DOCUMENT * document_count, _MIN_PAIRS, _MAX_PAIRS)
        # Duplicates of a held-out text are not trained on, so a large cluster would cost much data.
        is_in_small_cluster = np.bincount(clusters)[clusters] < document_count / 20
        is_available = is_long_enough & is_in_small_cluster

        rng = make_rng(0, "held out")
        pairs: list[tuple[int, int]] = []
        for row in rng.permutation(document_count).tolist():
            if len(pairs) >= wanted_pairs:
                break
            if not is_available[row]:
                continue
            candidates = [
                related
                for related in self._find_related(row)
                if is_available[related] and clusters[related] != clusters[row]
            ]
            if not candidates:
                continue
            partner = candidates[0] if is_ranked else rng.choice(candidates)
            pairs.append((row, partner))
            is_available &= ~np.isin(clusters, clusters[[row, partner]])
        return pairs

    def limit_to_chunks(self, chunk_count: float) -> None:
        """Keep only as many pairs as have about so many chunks of probes."""
        self.rows = self.rows[: max(int(chunk_count / _CHUNKS_PER_PAIR), _MIN_PAIRS)]

    def exclude_from(self, rows: Array) -> Array:
        """Return these rows of the pool without the held-out documents and their duplicates."""
        is_held_out = np.isin(self._clusters[rows], self._clusters[self.rows])
        return np.asarray(rows[~is_held_out])

    def build_probes(self, held_out: Buffer, training: Buffer, chunk_size: int) -> list[Probe]:
        """Return a probe for each held-out text in each context, in the order of the pairs.

        Both buffers are in the trial's tokens, and documents 2i and 2i + 1 of `held_out` are pair i.
        A pair is dropped if one of its texts is nearly all boilerplate.
        """
        texts = _remove_trained_passages(held_out, training)
        text_lengths = np.array([len(text) for text in texts])
        is_pair_kept = text_lengths.reshape(-1, 2).min(axis=1) > _MIN_HELD_OUT_TOKENS // 2
        if is_pair_kept.sum() < 2:
            raise DefragError(
                "Too little is left of the held-out texts once the passages that are also trained "
                "on are removed. Give the trial longer or more varied documents."
            )

        eos_id = int(held_out.to_fragments().tokens[-1])
        queries = [text[: _count_query_tokens(text, chunk_size)] for text in texts]
        retrieved = _retrieve_training_texts(queries, training)
        rng = make_rng(0, "contexts")
        probes = []
        for number, pair in enumerate(np.flatnonzero(is_pair_kept).tolist()):
            unrelated = [texts[index] for index in self._find_unrelated_texts(pair, is_pair_kept)]
            first = 2 * pair
            second = first + 1
            for index, partner in ((first, second), (second, first)):
                others = _OtherTexts(texts[partner], unrelated, retrieved[index])
                contexts = _build_contexts(texts[index], others, eos_id, chunk_size, rng)
                probes += [Probe(name, number, before, scored) for name, before, scored in contexts]
        return probes

    def _find_unrelated_texts(self, pair: int, is_pair_kept: Array) -> Array:
        """Return the indexes of the other kept pairs' texts that are not related to this pair.

        If all of them are related to it, they are all returned. An index counts in `rows.ravel()`.
        """
        pair_numbers = np.arange(self.rows.size) // 2
        is_in_other_pair = is_pair_kept[pair_numbers] & (pair_numbers != pair)
        first_row, second_row = self.rows[pair].tolist()
        related_rows = [*self._find_related(first_row), *self._find_related(second_row)]
        is_unrelated = is_in_other_pair & ~np.isin(self.rows.ravel(), related_rows)
        if not is_unrelated.any():
            return np.flatnonzero(is_in_other_pair)
        return np.flatnonzero(is_unrelated)


def _make_related_finder(
    pool: Buffer, field: str | None, threads: int
) -> Callable[[int], list[int]]:
    """Return a function that gives the rows of the documents which are related to a row of the pool.

    Without a field, those are its nearest neighbours by BM25, best first. If the field holds ids of
    other documents, they are the ones linked with it, in either direction. Otherwise they are the
    ones with the same value in the field, including the row itself.
    """
    if not field:
        search = BM25Retriever().index(pool.to_fragments(threads))

        def find_nearest(row: int) -> list[int]:
            neighbours, _ = search(np.array([row]), _BM25_NEIGHBOURS, None)
            return [neighbour for neighbour in neighbours[0] if neighbour >= 0]

        return find_nearest

    sources, targets = values.resolve_links(pool.metadata[field], pool.metadata[ID_FIELD_NAME])
    if len(sources) > 0:
        return lambda row: [*targets[sources == row], *sources[targets == row]]

    value_codes = values.factorize(pool.metadata[field])
    rows_by_code = dict(group_rows_by_value(value_codes))
    rows_by_code[-1] = value_codes[:0]  # documents without a value are related to none
    return lambda row: rows_by_code[value_codes[row]].tolist()


def _remove_trained_passages(held_out: Buffer, training: Buffer) -> list[Array]:
    """Return each held-out text without the passages that are also trained on, such as a licence.

    The EOS is removed too, because in a text that was cut it could be predicted from its position.
    """
    documents = held_out.to_fragments()
    passage_hashes = _hash_passages(documents.tokens)
    distinct_hashes = np.unique(passage_hashes)

    training_tokens = training.to_fragments().tokens
    shared_hashes = []
    for start in range(0, len(training_tokens), _TOKENS_PER_HASHING_BATCH):
        end = start + _TOKENS_PER_HASHING_BATCH + _PASSAGE_TOKENS - 1
        hashes = _hash_passages(training_tokens[start:end])
        is_shared = (
            distinct_hashes.take(distinct_hashes.searchsorted(hashes), mode="clip") == hashes
        )
        shared_hashes.append(hashes[is_shared])

    # The convolution counts, for each token, the trained passages that cover it.
    starts_trained_passage = np.isin(passage_hashes, np.concatenate(shared_hashes))
    is_new = np.convolve(starts_trained_passage, np.ones(_PASSAGE_TOKENS)) == 0
    texts = []
    for start, end in pairwise(documents.offsets.tolist()):
        without_eos = slice(start, end - 1)
        texts.append(documents.tokens[without_eos][is_new[without_eos]])
    return texts


def _hash_passages(tokens: Array) -> Array:
    """Return a hash of the `_PASSAGE_TOKENS` tokens that start at each position that has so many.

    Each round combines the hashes of two adjacent runs into that of a run of twice the length.
    """
    hashes = hash_integers(tokens)
    length = 1
    while length < _PASSAGE_TOKENS:
        hashes = hash_integers(hashes[:-length]) + hashes[length:]
        length *= 2
    return hashes


def _count_query_tokens(text: Array, chunk_size: int) -> int:
    """Return how many of a text's first tokens are used to retrieve training documents for it."""
    return min(_QUERY_TOKENS, min(len(text), chunk_size // 4) // 2)


def _retrieve_training_texts(queries: list[Array], training: Buffer) -> list[list[Array]]:
    """Return, for each query, the training documents that BM25 finds for it, the best one first.

    The documents come without their EOS. A query that matches nothing gets none.
    """
    documents = training.to_fragments()
    lengths = np.concatenate([training.lengths, [len(query) for query in queries]])
    tokens = np.concatenate([documents.tokens, *queries])
    search = BM25Retriever().index(Fragments(tokens, lengths_to_offsets(lengths), training.pieces))
    is_document = np.arange(len(lengths)) < len(training)
    neighbours, _ = search(np.flatnonzero(~is_document), _RETRIEVED_DOCUMENTS, is_document)
    return [[documents.token_ids(row)[:-1] for row in rows if row >= 0] for rows in neighbours]


class _OtherTexts(NamedTuple):
    """The texts from which the contexts of one held-out text are made."""

    related: Array
    unrelated: list[Array]
    retrieved: list[Array]


def _build_contexts(
    text: Array,
    others: _OtherTexts,
    eos_id: int,
    chunk_size: int,
    rng: Generator,
) -> Iterator[tuple[str, Array, Array]]:
    """Yield, for one held-out text, each context's name, the tokens to read first and those to score.

    No text contributes more than a quarter of a chunk, so that every context fits in one.
    """
    max_length = chunk_size // 4
    eos = np.array([eos_id])
    nothing = eos[:0]

    def end_with_eos(tokens: Array, length: int = max_length) -> Array:
        """Return the start of the tokens and an EOS, together at most `length` tokens."""
        return np.append(tokens[: length - 1], eos)

    def draw_unrelated(length: int) -> Array:
        """Return exactly `length` tokens of random unrelated texts, the last of which is an EOS."""
        tokens = nothing
        while len(tokens) < length:
            unrelated_text = others.unrelated[rng.integers(len(others.unrelated))]
            tokens = np.append(tokens, end_with_eos(unrelated_text))
        return end_with_eos(tokens, length)

    def put_far_back(tokens: Array, scored: Array) -> Array:
        """Return the tokens and then unrelated text, so that `scored` would complete the chunk."""
        return np.append(tokens, draw_unrelated(chunk_size - len(tokens) - len(scored)))

    opening = text[:max_length]
    related = end_with_eos(others.related)
    three_texts = [related, draw_unrelated(len(related)), draw_unrelated(len(related))]
    yield "alone", nothing, opening
    yield AFTER_EOS, eos, opening
    yield "relative", related, opening
    # The unrelated text is as long as the related one, so that positions play no part.
    yield "stranger", draw_unrelated(len(related)), opening
    yield "among strangers", np.concatenate([three_texts[i] for i in rng.permutation(3)]), opening
    yield "far relative", put_far_back(related, opening), opening

    # The text's end is scored, with its own beginning at the other end of the chunk.
    split = min(len(text) // 2, max_length)
    beginning = end_with_eos(text[:split])
    ending = text[split:][-max_length:]
    yield "own end", put_far_back(beginning, ending), ending

    # The best match stands nearest to the text. The words that found it are read, but not scored.
    query, rest = np.split(opening, [_count_query_tokens(text, chunk_size)])
    retrieved = [end_with_eos(document) for document in reversed(others.retrieved)]
    yield "retrieved", np.concatenate([*retrieved, query]), rest
