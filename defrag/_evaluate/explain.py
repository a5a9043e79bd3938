"""Why a chunk's documents are together."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from retrievers import BM25Retriever, Fragments

from .._core.arrays import Array, offsets_of
from .._folder.chunks import Chunk
from .._folder.reader import StoredFolder
from .._folder.trace import Span, chunk_spans
from .._tokenize.tokenizer import Tokenizer

_BACKGROUND_TOKENS = 1 << 21  # of other chunks, which tell the rare terms from the common
_TERMS_SHOWN = 6


class ExplainedSpan(Span):
    shared_terms: Annotated[list[str], "Its weightiest words that earlier ones of its group have."]
    text: Annotated[str, "Its tokens, decoded."]


def explain(folder: StoredFolder, tokenizer: Tokenizer, index: int) -> list[ExplainedSpan]:
    own_spans = zip(chunk_spans(folder, index), _fragments(folder[index]), strict=True)
    background = _with_background(folder, index, tokenizer.vocabulary.pieces)
    terms, weights, offsets = BM25Retriever(signature_size=None).signatures(background)
    rows: list[ExplainedSpan] = []
    earlier: dict[int, float] = {}
    for i, (span, tokens) in enumerate(own_spans):
        if rows and rows[-1]["group"] != span["group"]:
            earlier = {}
        text, at = tokenizer.decode(tokens), slice(offsets[i], offsets[i + 1])
        own = dict(zip(terms[at].tolist(), weights[at].tolist(), strict=True))
        spelled = BM25Retriever.spell(text) if earlier else {}
        shared = sorted(
            own.keys() & earlier.keys() & spelled.keys(), key=lambda t: -own[t] * earlier[t]
        )
        earlier |= {term: max(weight, earlier.get(term, 0)) for term, weight in own.items()}
        words = [spelled[term] for term in shared[:_TERMS_SHOWN]]
        rows.append({**span, "shared_terms": words, "text": text})
    return rows


def _fragments(chunk: Chunk) -> list[Array]:
    return [chunk.tokens[span["offset"] :][: span["length"]] for span in chunk.spans]


def _with_background(folder: StoredFolder, index: int, pieces: Sequence[bytes]) -> Fragments:
    others = range(min(len(folder), _BACKGROUND_TOKENS // folder.chunk_size))
    chunks = [index, *(other for other in others if other != index)]
    parts = [tokens for number in chunks for tokens in _fragments(folder[number])]
    return Fragments(np.concatenate(parts), offsets_of([len(part) for part in parts]), pieces)
