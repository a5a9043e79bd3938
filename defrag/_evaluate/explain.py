"""Why a chunk's documents are together."""

from typing import TYPE_CHECKING, Any

import numpy as np

from retrievers import BM25Retriever, Fragments
from retrievers._terms import spell_terms

from .._arrays import Array, offsets_of
from .._folder.trace import located

if TYPE_CHECKING:
    from .._folder.reader import Chunk, PackedFolder

_BACKGROUND_TOKENS = 1 << 21  # of other chunks, which tell the rare terms from the common
_TERMS_SHOWN = 6


def explain(folder: "PackedFolder", index: int) -> list[dict[str, Any]]:
    chunk = folder._checked_chunk(index)
    terms, weights, offsets = BM25Retriever(signature_size=None).signatures(
        _with_background(folder, index)
    )
    rows: list[dict[str, Any]] = []
    earlier: dict[int, float] = {}
    for i, (span, tokens) in enumerate(zip(chunk._details(), _fragments(chunk), strict=True)):
        if rows and rows[-1]["group"] != span["group"]:
            earlier = {}
        text, at = folder._tokenizer.decode(tokens), slice(offsets[i], offsets[i + 1])
        own = dict(zip(terms[at].tolist(), weights[at].tolist(), strict=True))
        spelled = spell_terms(text) if earlier else {}
        shared = sorted(
            own.keys() & earlier.keys() & spelled.keys(), key=lambda t: -own[t] * earlier[t]
        )
        earlier |= {term: max(weight, earlier.get(term, 0)) for term, weight in own.items()}
        words = [spelled[term] for term in shared[:_TERMS_SHOWN]]
        rows.append(located(span, folder._manifest) | {"shared_terms": words, "text": text})
    return rows


def _fragments(chunk: "Chunk") -> list[Array]:
    return [chunk.tokens[span["offset"] :][: span["length"]] for span in chunk.spans]


def _with_background(folder: "PackedFolder", index: int) -> Fragments:
    others = range(min(len(folder), _BACKGROUND_TOKENS // folder.chunk_size))
    chunks = [index, *(other for other in others if other != index)]
    parts = [tokens for number in chunks for tokens in _fragments(folder[number])]
    pieces = folder._tokenizer.vocabulary.pieces
    return Fragments(np.concatenate(parts), offsets_of([len(part) for part in parts]), pieces)
