"""Why a chunk's documents are together."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NotRequired, TypedDict, cast

import numpy as np

from defrag.folder.reader import StoredFolder
from defrag.folder.shards import Chunk
from defrag.folder.trace import Span, chunk_spans
from defrag.plan.repetition import without_boilerplate
from defrag.support.arrays import Array, changes, offsets_of
from defrag.tokenize.tokenizer import Tokenizer
from retrievers import BM25Retriever, Fragments

Notable = Literal["largest", "weakest", "random"]

BACKGROUND_TOKENS = 1 << 21  # of other chunks, which tell the rare terms from the common
_TERMS_SHOWN = 6


class Run(TypedDict):
    trained: Annotated[bool, "Whether its tokens are targets."]
    text: Annotated[str, "Those, decoded, with the special ones."]


class ExplainedSpan(Span):
    runs: NotRequired[Annotated[list[Run], "Of a fine-tuning example: all of it, in order."]]
    shared_terms: Annotated[list[str], "Its weightiest words that earlier ones of its group have."]
    word_border: Annotated[float | None, "For a group's first: BM25's score with the one before."]
    text: Annotated[str, "Its tokens, decoded."]


def explain(
    folder: StoredFolder, tokenizer: Tokenizer, indexes: Sequence[int]
) -> list[list[ExplainedSpan]]:
    spans = [chunk_spans(folder, index) for index in indexes]
    if not any(spans):
        return [[] for _ in indexes]
    others = range(min(len(folder), BACKGROUND_TOKENS // folder.chunk_size))
    chunks = [*indexes, *(other for other in others if other not in indexes)]
    parts = [tokens for number in chunks for tokens in _fragments(folder[number])]
    offsets, pieces = offsets_of([len(part) for part in parts]), tokenizer.vocabulary.pieces
    explained = with_reasons(spans, Fragments(np.concatenate(parts), offsets, pieces))
    for index, rows in zip(indexes, explained, strict=True):
        if (targets := folder[index].targets) is not None:
            for row, tokens in zip(rows, _fragments(folder[index]), strict=True):
                trained = targets[row["offset"] :][: row["length"]]
                starts = np.flatnonzero(changes(trained))
                runs = zip(trained[starts].tolist(), np.split(tokens, starts[1:]), strict=True)
                row["runs"] = [Run(trained=on, text=tokenizer.spelled(ids)) for on, ids in runs]
    return explained


def with_reasons(chunks: list[list[Span]], fragments: Fragments) -> list[list[ExplainedSpan]]:
    """The `fragments` are those of the spans, and then others as a background."""
    content, numbers = without_boilerplate(fragments), itertools.count()
    terms, weights, offsets = BM25Retriever(signature_size=None).signatures(content)

    def explained(spans: list[Span]) -> Iterator[ExplainedSpan]:
        before: list[dict[int, float]] = []
        for _, group in itertools.groupby(spans, lambda span: span["group"]):
            signatures, earlier, rows = [], Counter[int](), []
            for span, number in zip(group, numbers, strict=False):
                text, at = fragments.text(number), slice(offsets[number], offsets[number + 1])
                own = dict(zip(terms[at].tolist(), weights[at].tolist(), strict=True))
                signatures.append(own)
                spelled = BM25Retriever.spell(text) if earlier else {}
                shared = own.keys() & earlier.keys() & spelled.keys()
                words = [spelled[t] for t in sorted(shared, key=lambda t: -own[t] * earlier[t])]
                more = {"shared_terms": words[:_TERMS_SHOWN], "word_border": None, "text": text}
                rows.append(cast(ExplainedSpan, {**span, **more}))
                earlier |= Counter(own)
            pairs = itertools.product(signatures, before)
            cosines = (sum(a[t] * b[t] for t in a.keys() & b.keys()) for a, b in pairs)
            rows[0]["word_border"], before = max(cosines, default=None), signatures
            yield from rows

    return [list(explained(spans)) for spans in chunks]


def notable(plans: Iterable[Array], by: Notable, count: int) -> list[int]:
    """The chunks whose largest group has the most fragments, or whose groups hold least well."""
    chunks, keys = [], []
    for plan in plans:
        numbers, row_of = np.unique(plan["chunk"], return_inverse=True)
        opens, key = changes(plan["chunk"], plan["group"]), np.zeros(len(numbers))
        if by == "largest":
            np.minimum.at(key, row_of[opens], -np.diff(np.flatnonzero(opens), append=len(plan)))
        else:  # an older folder has no fits
            holds = plan["score"] * np.where(plan["fit"] > 0, plan["fit"], 1)
            followers = np.bincount(row_of, ~opens)
            key = np.where(followers, np.bincount(row_of, holds) / followers.clip(min=1), np.inf)
        chunks.append(numbers)
        keys.append(key)
    order = np.argsort(np.concatenate(keys), kind="stable")
    return list(np.concatenate(chunks)[order[:count]].tolist())


def _fragments(chunk: Chunk) -> list[Array]:
    return [chunk.tokens[span["offset"] :][: span["length"]] for span in chunk.spans]
