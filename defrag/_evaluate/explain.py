"""Why a chunk's documents are together."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NotRequired, TypedDict, cast

import numpy as np

from retrievers import BM25Retriever, Fragments

from .._folder.reader import StoredFolder
from .._folder.shards import Chunk
from .._folder.trace import Span, chunk_spans
from .._support.arrays import Array, changes, offsets_of
from .._tokenize.tokenizer import Tokenizer

_BACKGROUND_TOKENS = 1 << 21  # of other chunks, which tell the rare terms from the common
_TERMS_SHOWN = 6


class Run(TypedDict):
    trained: Annotated[bool, "Whether its tokens are targets."]
    text: Annotated[str, "Those, decoded, with the special ones."]


class ExplainedSpan(Span):
    runs: NotRequired[Annotated[list[Run], "Of a fine-tuning example: all of it, in order."]]
    shared_terms: Annotated[list[str], "Its weightiest words that earlier ones of its group have."]
    word_border: Annotated[float | None, "For a group's first: BM25's score with the one before."]
    text: Annotated[str, "Its tokens, decoded."]


def explain(folder: StoredFolder, tokenizer: Tokenizer, index: int) -> list[ExplainedSpan]:
    if not (spans := chunk_spans(folder, index)):
        return []
    background = _with_background(folder, index, tokenizer.vocabulary.pieces)
    terms, weights, offsets = BM25Retriever(signature_size=None).signatures(background)
    rows: list[ExplainedSpan] = []
    before: list[dict[int, float]] = []
    for _, group in itertools.groupby(spans, lambda span: span["group"]):
        signatures, earlier, first = [], Counter[int](), len(rows)
        for span in group:
            text, at = background.text(len(rows)), slice(offsets[len(rows)], offsets[len(rows) + 1])
            own = dict(zip(terms[at].tolist(), weights[at].tolist(), strict=True))
            signatures.append(own)
            spelled = BM25Retriever.spell(text) if earlier else {}
            shared = own.keys() & earlier.keys() & spelled.keys()
            words = [spelled[term] for term in sorted(shared, key=lambda t: -own[t] * earlier[t])]
            more = {"shared_terms": words[:_TERMS_SHOWN], "word_border": None, "text": text}
            rows.append(cast(ExplainedSpan, {**span, **more}))
            earlier |= Counter(own)
        pairs = itertools.product(signatures, before)
        cosines = (sum(a[t] * b[t] for t in a.keys() & b.keys()) for a, b in pairs)
        rows[first]["word_border"], before = max(cosines, default=None), signatures
    if (targets := folder[index].targets) is not None:
        for row, tokens in zip(rows, _fragments(folder[index]), strict=True):
            trained = targets[row["offset"] :][: row["length"]]
            starts = np.flatnonzero(changes(trained))
            runs = zip(trained[starts].tolist(), np.split(tokens, starts[1:]), strict=True)
            row["runs"] = [Run(trained=on, text=tokenizer.spelled(ids)) for on, ids in runs]
    return rows


def with_largest_groups(folder: StoredFolder, count: int) -> list[int]:
    """The chunks whose largest group has the most fragments."""
    sizes = np.zeros(len(folder), np.int64)
    for shard in folder.shards():
        (firsts,) = np.nonzero(changes(chunk := shard.column("chunk"), shard.column("group")))
        np.maximum.at(sizes, chunk[firsts], np.diff(firsts, append=len(chunk)))
    return list(np.argsort(-sizes, kind="stable")[:count].tolist())


def _fragments(chunk: Chunk) -> list[Array]:
    return [chunk.tokens[span["offset"] :][: span["length"]] for span in chunk.spans]


def _with_background(folder: StoredFolder, index: int, pieces: Sequence[bytes]) -> Fragments:
    """The chunk's own fragments come first."""
    others = range(min(len(folder), _BACKGROUND_TOKENS // folder.chunk_size))
    chunks = [index, *(other for other in others if other != index)]
    parts = [tokens for number in chunks for tokens in _fragments(folder[number])]
    return Fragments(np.concatenate(parts), offsets_of([len(part) for part in parts]), pieces)
