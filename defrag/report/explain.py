"""This module explains why a chunk's documents are together, and finds chunks worth reading.

`defrag show` and the web pages use it. A packed folder stores scores but no words, so the words
that fragments share are worked out here with BM25, whichever retriever made the groups.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from defrag.folder.reader import StoredFolder
from defrag.folder.shards import Chunk
from defrag.folder.trace import Span, trace_chunk
from defrag.plan.repetition import remove_boilerplate
from defrag.support.arrays import Array, lengths_to_offsets, mark_run_starts
from defrag.tokenize.tokenizer import Tokenizer
from retrievers import BM25Retriever, Fragments

#: The ways to choose chunks that are worth reading.
ChunkCriterion = Literal["largest", "weakest", "random"]

#: How many tokens of other chunks BM25 reads to tell rare terms from common ones. More is slower.
BACKGROUND_TOKENS = 1 << 21
_TERMS_SHOWN = 6


class TargetRun(TypedDict):
    """Consecutive tokens of a fine-tuning example, of which either all or none are trained on."""

    trained: Annotated[bool, "This is true if the model is trained on these tokens."]
    text: Annotated[str, "This is the decoded text of the tokens, with special tokens spelled out."]


class ExplainedSpan(Span):
    """A span with its text, and with the reasons why it is in its group."""

    runs: NotRequired[
        Annotated[
            list[TargetRun],
            "A fine-tuning example is given whole here, in runs that are trained on or not.",
        ]
    ]
    shared_terms: Annotated[
        list[str], "These are the weightiest words that earlier fragments of the group also have."
    ]
    word_border: Annotated[
        float | None,
        "For the first fragment of a group, this is the group's best BM25 score with the group before.",
    ]
    text: Annotated[str, "This is the decoded text of the fragment, without special tokens."]
    full_text: NotRequired[
        Annotated[str, "This is the fragment's text with its special tokens spelled out."]
    ]
    special_tokens: NotRequired[
        Annotated[dict[str, int], "This says how often the fragment has each special token."]
    ]


class _WeightedFragment(NamedTuple):
    """A fragment's text, and the BM25 weight of each of its terms. Terms are numbers."""

    text: str
    term_weights: dict[int, float]


def explain_chunks(
    folder: StoredFolder, tokenizer: Tokenizer, chunk_numbers: Sequence[int]
) -> list[list[ExplainedSpan]]:
    """Return the explained spans of each of these chunks of a packed folder."""
    spans_by_chunk = [trace_chunk(folder, number) for number in chunk_numbers]
    if not any(spans_by_chunk):
        return [[] for _ in chunk_numbers]

    background_count = min(len(folder), BACKGROUND_TOKENS // folder.chunk_size)
    background = [number for number in range(background_count) if number not in chunk_numbers]
    token_arrays = []
    for number in [*chunk_numbers, *background]:
        token_arrays.extend(_split_into_fragments(folder[number]))
    offsets = lengths_to_offsets([len(tokens) for tokens in token_arrays])
    fragments = Fragments(np.concatenate(token_arrays), offsets, tokenizer.vocabulary.pieces)

    explained_chunks = explain_spans(spans_by_chunk, fragments)
    for number, explained_spans in zip(chunk_numbers, explained_chunks, strict=True):
        chunk = folder[number]
        _add_special_tokens(explained_spans, chunk, tokenizer)
        _add_target_runs(explained_spans, chunk, tokenizer)
    return explained_chunks


def explain_spans(
    spans_by_chunk: list[list[Span]], fragments: Fragments
) -> list[list[ExplainedSpan]]:
    """Return copies of the spans with their text, and with the words that relate them.

    `fragments` begins with the tokens of these spans, in the same order. Any further fragments
    serve as a background, which tells BM25 how rare each term is.
    """
    weighted_fragments = _weigh_terms(fragments)
    explained_chunks = []
    for spans in spans_by_chunk:
        explained_spans = []
        previous_group: list[_WeightedFragment] = []
        for _, members in itertools.groupby(spans, lambda span: span["group"]):
            group_spans = list(members)
            group = [next(weighted_fragments) for _ in group_spans]
            explained_group = _explain_group(group_spans, group)
            explained_group[0]["word_border"] = _find_best_score(group, previous_group)
            explained_spans.extend(explained_group)
            previous_group = group
        explained_chunks.append(explained_spans)
    return explained_chunks


def find_notable_chunks(plans: Iterable[Array], by: ChunkCriterion, count: int) -> list[int]:
    """Return the numbers of the `count` most notable chunks in these plans, the most notable first.

    "largest" chooses the chunks whose largest group has the most fragments. "weakest" chooses those
    whose groups are least related. The caller handles "random" itself.
    """
    chunk_numbers = []
    sort_keys = []
    for plan in plans:
        numbers, chunk_of_span = np.unique(plan["chunk"], return_inverse=True)
        chunk_numbers.append(numbers)
        if by == "largest":
            sort_keys.append(-_measure_largest_groups(plan, chunk_of_span, len(numbers)))
        else:
            sort_keys.append(_measure_group_strength(plan, chunk_of_span))
    order = np.argsort(np.concatenate(sort_keys), kind="stable")
    return list(np.concatenate(chunk_numbers)[order[:count]].tolist())


def _split_into_fragments(chunk: Chunk) -> list[Array]:
    """Return the tokens of each of the chunk's spans."""
    return [chunk.tokens[span["offset"] :][: span["length"]] for span in chunk.spans]


def _add_special_tokens(spans: list[ExplainedSpan], chunk: Chunk, tokenizer: Tokenizer) -> None:
    """Fill in the "full_text" and the "special_tokens" of each of the chunk's spans."""
    spellings = {token_id: token for token, token_id in tokenizer.vocabulary.special.items()}
    for span, tokens in zip(spans, _split_into_fragments(chunk), strict=True):
        ids = tokens.tolist()
        span["full_text"] = tokenizer.decode(ids)
        special_tokens = [spellings[token_id] for token_id in ids if token_id in spellings]
        span["special_tokens"] = dict(Counter(special_tokens))


def _add_target_runs(spans: list[ExplainedSpan], chunk: Chunk, tokenizer: Tokenizer) -> None:
    """Fill in the "runs" of each of the chunk's spans, if the chunk holds fine-tuning examples."""
    if chunk.targets is None:
        return
    for span, tokens in zip(spans, _split_into_fragments(chunk), strict=True):
        is_target = chunk.targets[span["offset"] :][: span["length"]]
        run_starts = np.flatnonzero(mark_run_starts(is_target))
        run_is_trained = is_target[run_starts].tolist()
        run_tokens = np.split(tokens, run_starts[1:])
        span["runs"] = [
            TargetRun(trained=is_trained, text=tokenizer.decode(token_ids))
            for is_trained, token_ids in zip(run_is_trained, run_tokens, strict=True)
        ]


def _weigh_terms(fragments: Fragments) -> Iterator[_WeightedFragment]:
    """Yield each fragment in turn with its BM25 weights, in which boilerplate does not count."""
    retriever = BM25Retriever(signature_size=None)
    terms, weights, offsets = retriever.signatures(remove_boilerplate(fragments))
    for number in range(len(fragments)):
        entries = slice(offsets[number], offsets[number + 1])
        term_weights = dict(zip(terms[entries].tolist(), weights[entries].tolist(), strict=True))
        yield _WeightedFragment(fragments.text(number), term_weights)


def _explain_group(spans: list[Span], fragments: list[_WeightedFragment]) -> list[ExplainedSpan]:
    """Return one group's spans, each with its text and the words that it shares with earlier ones."""
    explained_spans = []
    earlier_weights = Counter[int]()
    for span, fragment in zip(spans, fragments, strict=True):
        explained_span = {
            **span,
            "shared_terms": _find_shared_words(fragment, earlier_weights),
            "word_border": None,
            "text": fragment.text,
        }
        explained_spans.append(cast(ExplainedSpan, explained_span))
        # The union of two counters keeps each term's highest weight.
        earlier_weights |= Counter(fragment.term_weights)
    return explained_spans


def _find_shared_words(fragment: _WeightedFragment, earlier_weights: Counter[int]) -> list[str]:
    """Return the fragment's words that add most to its score with the earlier fragments."""
    if not earlier_weights:
        return []
    weights = fragment.term_weights
    word_of_term = BM25Retriever.spell(fragment.text)
    shared_terms = weights.keys() & earlier_weights.keys() & word_of_term.keys()
    heaviest_first = sorted(shared_terms, key=lambda term: -weights[term] * earlier_weights[term])
    return [word_of_term[term] for term in heaviest_first[:_TERMS_SHOWN]]


def _find_best_score(
    group: list[_WeightedFragment], other_group: list[_WeightedFragment]
) -> float | None:
    """Return the highest cosine similarity across two groups, or None if either is empty."""
    scores = []
    for fragment, other_fragment in itertools.product(group, other_group):
        weights = fragment.term_weights
        other_weights = other_fragment.term_weights
        shared_terms = weights.keys() & other_weights.keys()
        # The weights have unit length, so their dot product is the cosine.
        scores.append(sum(weights[term] * other_weights[term] for term in shared_terms))
    return max(scores, default=None)


def _measure_largest_groups(plan: Array, chunk_of_span: Array, chunk_count: int) -> Array:
    """Return the number of fragments in each chunk's largest group.

    `chunk_of_span` numbers the plan's chunks from 0, and has an entry for each span.
    """
    group_starts = np.flatnonzero(mark_run_starts(plan["chunk"], plan["group"]))
    group_sizes = np.diff(group_starts, append=len(plan))
    largest_sizes = np.zeros(chunk_count)
    np.maximum.at(largest_sizes, chunk_of_span[group_starts], group_sizes)
    return largest_sizes


def _measure_group_strength(plan: Array, chunk_of_span: Array) -> Array:
    """Return each chunk's mean of score times fit, over fragments that follow another of their group.

    A chunk without such fragments gets infinity. `chunk_of_span` numbers the plan's chunks from 0.
    """
    # The first fragment of a group has a score of 0, so it adds nothing to these sums.
    strength_sums = np.bincount(chunk_of_span, plan["score"] * _fill_missing_fits(plan["fit"]))
    is_follower = ~mark_run_starts(plan["chunk"], plan["group"])
    follower_counts = np.bincount(chunk_of_span, is_follower)
    return np.where(follower_counts > 0, strength_sums / follower_counts.clip(min=1), np.inf)


def _fill_missing_fits(fits: Array) -> Array:
    """Replace fits of 0 by 1. A plan has 0 wherever its strategy measured no fit."""
    return np.where(fits > 0, fits, 1)
