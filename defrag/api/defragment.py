"""`defragment`: the packing core, for a loader that keeps its own buffer of items."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from defrag.documents.buffer import OWN_ID, Buffer
from defrag.options import Settings
from defrag.plan.planner import Packer
from defrag.plan.retrieval import checked_retriever
from defrag.plan.spans import chunk_starts
from defrag.read.records import Rows
from defrag.support.arrays import IGNORED, Array, offsets_of
from defrag.support.errors import DefragError, checked_argument, log
from defrag.tokenize.backends import Vocabulary
from retrievers import Fragments, Retriever, Search


@dataclass(frozen=True)
class DefragmentConfig:
    """The caller's buffer holds `fragments_buffer_size` items, and is planned again when the share
    `turnover` of it is new. With `caller_emits_full_chunks`, the caller has itself emitted the full
    chunks at the start of a long document, and only the rest is packed. It must be given."""

    fragments_buffer_size: int = 4096
    caller_emits_full_chunks: bool | None = None
    turnover: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        checked_argument("fragments_buffer_size", self.fragments_buffer_size, kind=int, low=1)
        checked_argument("turnover", self.turnover, kind=float, low=0, high=1)
        checked_argument("seed", self.seed, kind=int, low=0)
        if self.caller_emits_full_chunks is None:
            # Now, since a loader may take a later error for the end of its data.
            raise DefragError(
                "set caller_emits_full_chunks: True if your loop itself yields the full chunks of a "
                "long document, as CorpusDataset does, or False to have all of it packed"
            )


class _Entry(dict[str, Any]):
    """A copy of the caller's item, of which `tokens_left` are to be packed, from `next_token` on."""

    rest: Array

    def keep(self, start: int, rest: Array) -> "_Entry":
        self.rest, self["next_token"], self["tokens_left"] = rest, start, len(rest)
        return self


class _PlannedBuffer(list[Any]):
    """The buffer that is handed back. A caller that copies it loses the plan, but no token."""

    def __init__(self, items: Sequence[Any] = ()) -> None:
        super().__init__(items)
        #: Each chunk takes so many tokens from the front of each of these entries.
        self.chunks: deque[list[tuple[_Entry, int]]] = deque()
        self.arrivals = 0
        self.pieces: tuple[bytes, ...] | None = None


def defragment(
    retriever: Retriever,
    fragments_buffer: Sequence[Mapping[str, Any]],
    chunk_size: int,
    defragment_config: DefragmentConfig,
    tokenizer: Any,
) -> tuple[list[Any], list[int] | None]:
    """Take one chunk of exactly `chunk_size` ids out of the buffer; None when too few are left.

    Items have `token` (ids without EOS) and perhaps `contents`. Go on with the buffer returned,
    whose items count their `tokens_left`, and end with `flush_fragments`.
    """
    try:
        return _next_chunk(retriever, fragments_buffer, chunk_size, defragment_config, tokenizer)
    except Exception as error:
        # The loader this is made for takes any exception for the end of its data.
        log.error("defragment failed: %s", error, exc_info=not isinstance(error, DefragError))
        raise


def flush_fragments(
    retriever: Retriever,
    fragments_buffer: Sequence[Mapping[str, Any]],
    chunk_size: int,
    defragment_config: DefragmentConfig,
    tokenizer: Any,
) -> Iterator[dict[str, list[int]]]:
    """All that the buffer holds, as `input_ids` and `labels`. EOS pads the last, with labels of -100."""
    config = replace(defragment_config, fragments_buffer_size=sys.maxsize)  # so it is never full
    buffer, chunk = defragment(retriever, fragments_buffer, chunk_size, config, tokenizer)
    while chunk:
        yield {"input_ids": chunk, "labels": list(chunk)}
        buffer, chunk = defragment(retriever, buffer, chunk_size, config, tokenizer)
    if chunk := _taken(buffer, [(entry, len(entry.rest)) for entry in buffer]):
        padding = chunk_size - len(chunk)
        labels = chunk + [IGNORED] * padding
        yield {"input_ids": chunk + [tokenizer.eos_token_id] * padding, "labels": labels}


def _next_chunk(
    retriever: Retriever, items: Sequence[Any], size: int, config: DefragmentConfig, tokenizer: Any
) -> tuple[list[Any], list[int] | None]:
    size = checked_argument("chunk_size", size, kind=int, low=2)
    buffer = items if isinstance(items, _PlannedBuffer) else _PlannedBuffer(items)
    count, entries = len(buffer), []
    for item in buffer:
        if isinstance(item, _Entry):
            entries.append(item)
        else:
            entries += _entries(item, size, config, tokenizer)
            buffer.arrivals += 1
    buffer[:] = entries

    present = set(map(id, entries))
    stale = not buffer.chunks or any(id(entry) not in present for entry, _ in buffer.chunks[0])
    if stale or buffer.arrivals >= config.turnover * config.fragments_buffer_size:
        if (tokens := sum(len(entry.rest) for entry in entries)) < size:
            if count < config.fragments_buffer_size:
                return buffer, None
            problem = f"a full buffer holds {tokens} tokens, too few for a chunk of {size}"
            advice = f"raise fragments_buffer_size from {config.fragments_buffer_size}"
            raise DefragError(f"{problem}: {advice}")
        buffer.pieces = buffer.pieces or _pieces(tokenizer)
        buffer.chunks = _plan(buffer, checked_retriever(retriever), size, config)
        buffer.arrivals = 0
    return buffer, _taken(buffer, buffer.chunks.popleft())


def _taken(buffer: list[_Entry], spans: list[tuple[_Entry, int]]) -> list[int]:
    chunk: list[int] = []
    for entry, length in spans:
        chunk += entry.rest[:length].tolist()
        entry.keep(entry["next_token"] + length, entry.rest[length:])
    buffer[:] = [entry for entry in buffer if len(entry.rest)]
    return chunk


def _entries(item: Any, size: int, config: DefragmentConfig, tokenizer: Any) -> Iterator[_Entry]:
    if getattr(tokenizer, "eos_token_id", None) is None:
        raise DefragError("the tokenizer has no eos_token_id")
    if "token" not in item:
        raise DefragError(f"an item has no 'token', only {', '.join(item)}")
    tokens = np.array([*item["token"], tokenizer.eos_token_id])
    if tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= 1 << 31:
        raise DefragError("an item's 'token' holds something that is not a token id")
    first = len(tokens) // size * size if config.caller_emits_full_chunks else 0
    if "tokens_left" in item:  # a plain copy of an entry, as from a checkpoint
        first = item["next_token"]
        tokens = tokens[: first + item["tokens_left"]]
    for start in range(first, len(tokens), size):
        yield _Entry(item).keep(start, tokens[start : start + size].astype(np.uint32))


def _pieces(tokenizer: Any) -> tuple[bytes, ...] | None:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    return Vocabulary.parse(backend.to_str()).pieces if hasattr(backend, "to_str") else None


def _plan(
    entries: _PlannedBuffer, retriever: Retriever, size: int, config: DefragmentConfig
) -> deque[list[tuple[_Entry, int]]]:
    """Exact mode cuts a fragment only from its front, in the order of the chunks."""
    lengths, rows = np.array([len(entry.rest) for entry in entries]), np.arange(len(entries))
    tokens = np.concatenate([entry.rest for entry in entries])
    if entries.pieces and tokens.max() >= len(entries.pieces):
        raise DefragError(f"token id {tokens.max()} is outside the tokenizer's vocabulary")
    if tokens.max() < 1 << 16:  # as `pack`'s kernels take them
        tokens = tokens.astype(np.uint16)
    records = Rows(entries, "<items>", range(len(entries)), 0, 0)
    packer = Packer(Settings.of(size, {"exact": True, "retriever": retriever}))
    assert packer.retriever is not None
    packer.retriever = _OnItems(packer.retriever, entries)
    fields = {field.name: records.field_values(field.name) for field in packer.fields}
    fields |= {OWN_ID: records.document_ids(None)} if fields else {}
    starts = offsets_of(lengths)[:-1]
    buffer = Buffer([tokens], 0 * rows, starts, lengths, rows, entries.pieces, fields)
    plan = packer.plan_buffer(buffer, rows, np.random.default_rng(config.seed)).plan
    spans = [(entries[doc], length) for doc, length in plan[["doc", "length"]].tolist()]
    return deque(spans[first:stop] for first, stop in pairwise(chunk_starts(plan)))


@dataclass(frozen=True)
class _OnItems:
    """Gives a retriever the items' `contents` where the ids cannot be decoded."""

    retriever: Retriever
    entries: Sequence[_Entry]

    def __getattr__(self, name: str) -> Any:
        """The retriever's threshold and traits."""
        return getattr(self.retriever, name)

    def index(self, fragments: Fragments) -> Search:
        assert fragments.docs is not None
        entries = [self.entries[doc] for doc in fragments.docs]
        if fragments.pieces is None and all(isinstance(e.get("contents"), str) for e in entries):
            kept = {"metadata": fragments.metadata, "ids": fragments.ids}
            fragments = Fragments.from_texts(map(_rest_of_text, entries), **kept)
        return self.retriever.index(replace(fragments, docs=None))


def _rest_of_text(entry: _Entry) -> str:
    """About as large a share of the text's end as is left of the tokens."""
    text: str = entry["contents"]
    return text[-max(200, len(text) * len(entry.rest) // (len(entry["token"]) + 1)) :]
