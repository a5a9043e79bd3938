"""`defragment` offers the planner to a data loader that keeps its own buffer of documents.

The loader appends items to a list, and calls `defragment` for each chunk that it wants. The list that
comes back carries a plan of further chunks, so most calls only hand out the next one. The buffer is
planned again when enough new items have arrived.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from defrag.documents.buffer import ID_FIELD_NAME, Buffer, Field
from defrag.plan.planner import Packer
from defrag.plan.retrieval import check_retriever
from defrag.plan.spans import find_chunk_starts
from defrag.read.records import RecordBlock
from defrag.settings import Settings
from defrag.support.arrays import IGNORED_LABEL, Array, lengths_to_offsets
from defrag.support.errors import DefragError, check_argument, log
from defrag.tokenize.backends import Vocabulary
from retrievers import Fragments, Retriever, Search

_MIN_TEXT_CHARACTERS = 200  # of an item's text that a retriever gets, however few tokens are left


@dataclass(frozen=True)
class DefragmentConfig:
    """The settings of `defragment` and `flush_fragments`.

    Args:
        fragments_buffer_size: The number of items in your buffer when it is full.
        caller_emits_full_chunks: You must set this. Pass True if your own loop yields the full chunks
            at the start of a long document, so that only the rest of that document is packed. Pass
            False to have whole documents packed.
        turnover: The chunks are planned again when this share of the buffer is new.
        seed: The seed of the planner's random choices.
    """

    fragments_buffer_size: int = 4096
    caller_emits_full_chunks: bool | None = None
    turnover: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        check_argument("fragments_buffer_size", self.fragments_buffer_size, kind=int, low=1)
        check_argument("turnover", self.turnover, kind=float, low=0, high=1)
        check_argument("seed", self.seed, kind=int, low=0)
        if self.caller_emits_full_chunks is None:
            # This is raised early, since a loader may take a later error for the end of its data.
            raise DefragError(
                "You must set caller_emits_full_chunks in DefragmentConfig. Pass True if your own "
                "loop yields the full chunks of a long document, as CorpusDataset does, or False "
                "to have whole documents packed."
            )


class _Entry(dict[str, Any]):
    """A copy of a caller's item, which stands for at most a chunk's length of the item's tokens.

    The keys `next_token` and `tokens_left` say which tokens are still to be packed. They are keys,
    not attributes, so that they survive when the caller saves its buffer in a checkpoint.
    """

    #: The tokens that are still to be packed.
    remaining: Array

    def set_remaining(self, next_token: int, tokens: Array) -> None:
        """Record the tokens that are left, which begin at position `next_token` of the item."""
        self.remaining = tokens
        self["next_token"] = next_token
        self["tokens_left"] = len(tokens)


# A planned chunk lists entries, each with the number of tokens to take from its front.
_PlannedChunk = list[tuple[_Entry, int]]


class _PlannedBuffer(list[Any]):
    """The buffer that is handed back. A caller that copies it loses the plan, but no token."""

    def __init__(self, items: Sequence[Any] = ()) -> None:
        super().__init__(items)
        #: The chunks that are planned and not yet handed out.
        self.chunks: deque[_PlannedChunk] = deque()
        #: The number of items that have arrived since the plan was made.
        self.arrivals = 0
        #: The UTF-8 bytes of each token id, if the tokenizer can tell them.
        self.pieces: tuple[bytes, ...] | None = None


def defragment(
    retriever: Retriever,
    fragments_buffer: Sequence[Mapping[str, Any]],
    chunk_size: int,
    defragment_config: DefragmentConfig,
    tokenizer: Any,
) -> tuple[list[Any], list[int] | None]:
    """Take one chunk of exactly `chunk_size` token ids out of a buffer of documents.

    This is for a data loader that keeps its own buffer. It returns the new buffer and the chunk, which
    is None when too few tokens are left. Add further items to the returned buffer, and pass that to
    the next call. At the end of the data, call `flush_fragments` to get the remaining tokens.

    Args:
        retriever: The retriever that finds related documents.
        fragments_buffer: The documents that wait to be packed. Each item is a dictionary with the key
            `token` (its token ids, without an EOS), and optionally `contents` (its text). In the
            returned buffer, an item's `tokens_left` says how many of its tokens are still waiting.
        chunk_size: The number of tokens in the chunk.
        defragment_config: The settings, such as the size of a full buffer.
        tokenizer: The tokenizer. Its `eos_token_id` is appended to each document.
    """
    try:
        return _next_chunk(retriever, fragments_buffer, chunk_size, defragment_config, tokenizer)
    except Exception as error:
        # The loader that this is made for takes any exception for the end of its data.
        log.error(
            "The call of defragment failed: %s", error, exc_info=not isinstance(error, DefragError)
        )
        raise


def flush_fragments(
    retriever: Retriever,
    fragments_buffer: Sequence[Mapping[str, Any]],
    chunk_size: int,
    defragment_config: DefragmentConfig,
    tokenizer: Any,
) -> Iterator[dict[str, list[int]]]:
    """Yield the tokens that remain in the buffer, as chunks with `input_ids` and `labels`.

    Call this at the end of the data, with the same arguments as `defragment`. The last chunk is padded
    with EOS tokens, whose labels are -100.
    """
    # A buffer that is never full may hold less than a chunk without an error.
    config = replace(defragment_config, fragments_buffer_size=sys.maxsize)
    buffer, chunk = defragment(retriever, fragments_buffer, chunk_size, config, tokenizer)
    while chunk:
        yield {"input_ids": chunk, "labels": list(chunk)}
        buffer, chunk = defragment(retriever, buffer, chunk_size, config, tokenizer)

    last_chunk = _take_tokens(buffer, [(entry, len(entry.remaining)) for entry in buffer])
    if last_chunk:
        padding = chunk_size - len(last_chunk)
        yield {
            "input_ids": last_chunk + [tokenizer.eos_token_id] * padding,
            "labels": last_chunk + [IGNORED_LABEL] * padding,
        }


def _next_chunk(
    retriever: Retriever,
    items: Sequence[Any],
    chunk_size: int,
    config: DefragmentConfig,
    tokenizer: Any,
) -> tuple[list[Any], list[int] | None]:
    """Admit the new items, plan again if that is due, and return the buffer and its next chunk."""
    chunk_size = check_argument("chunk_size", chunk_size, kind=int, low=2)
    buffer = items if isinstance(items, _PlannedBuffer) else _PlannedBuffer(items)
    is_full = len(buffer) >= config.fragments_buffer_size
    _admit_new_items(buffer, chunk_size, config, tokenizer)

    if _needs_new_plan(buffer, config):
        tokens = sum(len(entry.remaining) for entry in buffer)
        if tokens < chunk_size:
            if not is_full:
                return buffer, None
            raise DefragError(
                f"The buffer is full, but it holds {tokens} tokens, too few for a chunk of "
                f"{chunk_size}. To hold more documents, raise fragments_buffer_size from "
                f"{config.fragments_buffer_size}."
            )
        if not buffer.pieces:
            buffer.pieces = _read_token_bytes(tokenizer)
        buffer.chunks = _plan_chunks(buffer, check_retriever(retriever), chunk_size, config.seed)
        buffer.arrivals = 0
    return buffer, _take_tokens(buffer, buffer.chunks.popleft())


def _admit_new_items(
    buffer: _PlannedBuffer, chunk_size: int, config: DefragmentConfig, tokenizer: Any
) -> None:
    """Replace each item that the caller has added by its entries, and count it as an arrival."""
    entries = []
    for item in buffer:
        if isinstance(item, _Entry):
            entries.append(item)
        else:
            entries.extend(_make_entries(item, chunk_size, config, tokenizer))
            buffer.arrivals += 1
    buffer[:] = entries


def _needs_new_plan(buffer: _PlannedBuffer, config: DefragmentConfig) -> bool:
    """Return whether the plan is used up, is out of date, or needs an entry that was removed."""
    if not buffer.chunks or buffer.arrivals >= config.turnover * config.fragments_buffer_size:
        return True
    present = set(map(id, buffer))
    return any(id(entry) not in present for entry, _ in buffer.chunks[0])


def _take_tokens(buffer: list[_Entry], planned_chunk: _PlannedChunk) -> list[int]:
    """Take a chunk's tokens out of their entries, and drop the emptied entries from the buffer."""
    tokens: list[int] = []
    for entry, length in planned_chunk:
        tokens += entry.remaining[:length].tolist()
        entry.set_remaining(entry["next_token"] + length, entry.remaining[length:])
    buffer[:] = [entry for entry in buffer if len(entry.remaining) > 0]
    return tokens


def _make_entries(
    item: Mapping[str, Any], chunk_size: int, config: DefragmentConfig, tokenizer: Any
) -> Iterator[_Entry]:
    """Append the EOS to an item's tokens, and yield an entry for each chunk's length to be packed."""
    if getattr(tokenizer, "eos_token_id", None) is None:
        raise DefragError(
            "The tokenizer has no eos_token_id. Set one, so that each document can end with it."
        )
    if "token" not in item:
        raise DefragError(
            f"An item of the buffer has no 'token', only {', '.join(item)}. Put the document's "
            "token ids under that key."
        )
    tokens = np.array([*item["token"], tokenizer.eos_token_id])
    if tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= 1 << 31:
        raise DefragError(
            "An item's 'token' holds something that is not a token id. It must be a list of "
            "integers from 0 to 2**31 - 1."
        )

    first = 0
    if "tokens_left" in item:  # a plain copy of an entry, as from a checkpoint
        first = item["next_token"]
        tokens = tokens[: first + item["tokens_left"]]
    elif config.caller_emits_full_chunks:
        first = len(tokens) // chunk_size * chunk_size

    for start in range(first, len(tokens), chunk_size):
        entry = _Entry(item)
        entry.set_remaining(start, tokens[start : start + chunk_size].astype(np.uint32))
        yield entry


def _read_token_bytes(tokenizer: Any) -> tuple[bytes, ...] | None:
    """Return the UTF-8 bytes of each token id, or None unless this is a `tokenizers` tokenizer."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        return None
    return Vocabulary.parse(backend.to_str()).pieces


def _plan_chunks(
    entries: _PlannedBuffer, retriever: Retriever, chunk_size: int, seed: int
) -> deque[_PlannedChunk]:
    """Plan as many full chunks as the entries can fill.

    An exact plan cuts a fragment only from its front, in the order of the chunks. So a span needs
    no start: it always takes the next tokens of its entry.
    """
    packer = Packer(Settings.from_options(chunk_size, {"exact": True, "retriever": retriever}))
    assert packer.retriever is not None
    packer.retriever = _ContentsRetriever(packer.retriever, entries)
    buffer = _make_buffer(entries, packer.fields)
    plan = packer.plan_buffer(buffer, buffer.docs, np.random.default_rng(seed)).plan

    spans = [(entries[doc], length) for doc, length in plan[["doc", "length"]].tolist()]
    return deque(spans[first:stop] for first, stop in pairwise(find_chunk_starts(plan)))


def _make_buffer(entries: _PlannedBuffer, fields: list[Field]) -> Buffer:
    """Return the planner's form of the entries: one document each, with these record fields."""
    tokens = np.concatenate([entry.remaining for entry in entries])
    if entries.pieces and tokens.max() >= len(entries.pieces):
        raise DefragError(
            f"The token id {tokens.max()} is outside the tokenizer's vocabulary. Pass the "
            "tokenizer that produced the items' ids."
        )
    if tokens.max() < 1 << 16:
        tokens = tokens.astype(np.uint16)  # so that the kernels compiled for `pack` serve here too

    records = RecordBlock(entries, "<items>", range(len(entries)), 0, 0)
    metadata = {field.name: records.field_values(field.name) for field in fields}
    if metadata:
        metadata[ID_FIELD_NAME] = records.document_ids(None)

    lengths = np.array([len(entry.remaining) for entry in entries])
    rows = np.arange(len(entries))
    return Buffer(
        arrays=[tokens],
        array_numbers=np.zeros_like(rows),
        starts=lengths_to_offsets(lengths)[:-1],
        lengths=lengths,
        docs=rows,
        pieces=entries.pieces,
        metadata=metadata,
    )


@dataclass(frozen=True)
class _ContentsRetriever:
    """Wraps a retriever, to give it the items' `contents` where their ids cannot be decoded."""

    retriever: Retriever
    entries: Sequence[_Entry]

    def __getattr__(self, name: str) -> Any:
        """Forward the wrapped retriever's threshold and other optional attributes."""
        return getattr(self.retriever, name)

    def index(self, fragments: Fragments) -> Search:
        """Index the entries' texts if the ids have none and every entry has one, or else the ids."""
        assert fragments.docs is not None
        entries = [self.entries[doc] for doc in fragments.docs]
        have_texts = all(isinstance(entry.get("contents"), str) for entry in entries)
        if fragments.pieces is None and have_texts:
            texts = map(_estimate_remaining_text, entries)
            fragments = Fragments.from_texts(texts, metadata=fragments.metadata, ids=fragments.ids)
        # `docs` are places in this buffer, which a retriever would take for positions in a corpus.
        return self.retriever.index(replace(fragments, docs=None))


def _estimate_remaining_text(entry: _Entry) -> str:
    """Return the end of the entry's text: about as large a share as is left of its tokens."""
    text: str = entry["contents"]
    all_tokens = len(entry["token"]) + 1
    characters = len(text) * len(entry.remaining) // all_tokens
    return text[-max(_MIN_TEXT_CHARACTERS, characters) :]
