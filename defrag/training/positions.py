"""A place in an input that is packed on the fly, named by content and not by a plan or a path.

On-the-fly states of releases 0.1 and 0.2. Their position is a list: a block, a row, and a count
of the chunks of a plan. All else they hold is one digest of files, settings and tokenizer.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from defrag.documents.buffer import Buffer
from defrag.documents.store import Store
from defrag.read.files import COMPRESSED_SUFFIXES
from defrag.read.inputs import Head
from defrag.read.packed import PackedSource
from defrag.read.records import Rows
from defrag.read.sources import Source
from defrag.read.table_files import Arrow, Parquet
from defrag.read.text_files import TextFiles
from defrag.run.job import Setup, describe_settings
from defrag.support.arrays import Array, changes, offsets_of, ranges
from defrag.support.files import digest_of
from defrag.training.ranks import State

_PROBES, _PROBE_BYTES = 32, 1 << 20  # all that is read of a corpus at each start, on each rank


class Position(NamedTuple):
    #: Where the buffer starts: a block among this worker's, and a row of that.
    block: int = 0
    row: int = 0
    #: How many chunks of its plan were served, and which fragments those held.
    chunks: int = 0
    served: str = ""
    #: Digests of its records, and of their tokens.
    records: str = ""
    tokens: str = ""


def corpus_digest(sources: Sequence[Source]) -> str:
    """Of every file's size, and of evenly spread stretches: in a small corpus, all of it."""
    files, digest = [file for source in sources for file in source.files], xxhash.xxh3_64()
    probed = files[:: len(files) // _PROBES + 1]
    for file in probed:
        with file.open_raw() as raw:
            last, count = max(file.size - _PROBE_BYTES, 0), _PROBES // len(probed)
            probes = min(count, -(-file.size // _PROBE_BYTES))
            for number in range(probes):
                raw.seek(last * number // max(probes - 1, 1))
                digest.update(raw.read(_PROBE_BYTES))
    return digest_of([list(map(_outline, sources)), digest.hexdigest()])


def _outline(source: Source) -> object:
    if isinstance(source, PackedSource):  # a removal keeps the job, so a state outlasts it
        return source.folders[0].layout["job"]
    return [file.size for file in source.files] or source.fingerprint()


def records_digest(parts: Sequence[Rows], in_full: bool) -> str:
    """Tells whether a position still leads to the same records, whatever their tokens are.

    Those of files are known by their places and sizes, since they may spell the files' paths.
    """
    marks = [
        rows.records if in_full else (len(rows.lines), int(rows.lines[0]), int(rows.size))
        for rows in parts
    ]
    return digest_of(str(marks))


def tokens_digest(buffer: Buffer) -> str:
    arrays = buffer.lengths, *buffer.arrays
    return digest_of([xxhash.xxh3_64_hexdigest(array.tobytes()) for array in arrays])


class Served:
    """Names the tokens of a buffer that the first chunks of a plan hold, with those it leaves out.

    The documents lie end to end, in pieces of at most a chunk. The name has a bit for each piece,
    and the places where a piece is served only in part, which most strategies never have.
    """

    def __init__(self, lengths: Array, chunk_size: int, plan: Array) -> None:
        starts = offsets_of(lengths)[plan["doc"]] + plan["start"]
        pieces, ends = _piece_starts(lengths, chunk_size), starts + plan["length"]
        self._cuts = np.unique(np.concatenate([pieces, starts, ends[ends < lengths.sum()]]))
        self._starts_piece = np.isin(self._cuts, pieces)
        first, stop = np.searchsorted(self._cuts, starts), np.searchsorted(self._cuts, ends)
        self._chunk = np.full(len(self._cuts), -1)
        self._chunk[ranges(first, stop - first)] = np.repeat(plan["chunk"], stop - first)

    def name(self, chunks: int) -> str:
        is_served = self._chunk < chunks
        is_named = self._starts_piece | changes(is_served)
        gaps = np.diff(self._cuts[is_named & ~self._starts_piece], prepend=0).astype("<i8")
        # Bytes of like rank go together, which compresses better.
        parts = np.packbits(is_served[is_named]), gaps.view(np.uint8).reshape(-1, 8).T
        return " ".join(base64.b64encode(zlib.compress(p.tobytes(), 1)).decode() for p in parts)


def unserved(lengths: Array, chunk_size: int, name: str) -> tuple[Array, Array, Array]:
    """The document, start and length of each stretch that a name of `Served` leaves."""
    parts = (zlib.decompress(base64.b64decode(part)) for part in name.split())
    bits, gaps = (np.frombuffer(part, np.uint8) for part in parts)
    inner_cuts = gaps.reshape(8, -1).T.copy().view("<i8").cumsum()
    cuts, offsets = np.union1d(_piece_starts(lengths, chunk_size), inner_cuts), offsets_of(lengths)
    is_served, docs = np.unpackbits(bits, count=len(cuts)), offsets.searchsorted(cuts, "right") - 1
    opens = changes(docs, is_served)
    sizes, is_left = np.diff(cuts[opens], append=offsets[-1]), is_served[opens] == 0
    return docs[opens][is_left], (cuts - offsets[docs])[opens][is_left], sizes[is_left]


def _piece_starts(lengths: Array, chunk_size: int) -> Array:
    counts = -(-lengths // chunk_size)
    within = ranges(np.zeros(len(lengths), np.int64), counts) * chunk_size
    return np.asarray(np.repeat(offsets_of(lengths)[:-1], counts) + within)


# The options that the digest covers even when unset, and what it covers of the tokenizer.
_ALWAYS_STATED = (
    "format include exclude newline_marker token_dtype split subset limit text_field id_field eos "
    "bos chat_template allow_control_tokens buffer_size drop_last embedding_model embedding_tokens "
    "embeddings related_by within seed exact threshold pad_id"
)
_OF_TOKENIZER = "name xxh3_128 vocabulary vocab_size eos_id bos_id chat"


def earlier_position(state: State, setup: Setup, sources: Sequence[Source]) -> Position | None:
    """As much of it as still holds: with no chunks if the plan is another, and None if the input
    cannot be told to be the same, or is now cut into other blocks."""
    (block, row, chunks), packer = state["position"], setup.packer
    chosen, always = describe_settings(setup.settings), _ALWAYS_STATED.split()
    stated = {name: value for name, value in chosen.items() if value or name in always}
    stated["allow_control_tokens"] = bool(stated["allow_control_tokens"])
    identity: dict[str, Any] = dict(setup.tokenizer.identity())
    tokenizer = {name: identity[name] for name in _OF_TOKENIZER.split()}
    files = [source.fingerprint() for source in sources]
    has_new_plans = bool(setup.settings.options["within"] or packer.strategy.retrieves)
    has_new_blocks = any(map(_has_new_blocks, sources))
    # Release 0.2 added a 2 to the digest for each thing that it did otherwise than 0.1.
    revisions = [2] * (has_new_plans + has_new_blocks)
    shares_otherwise = state["workers"] > 1 and packer.tying.clustering
    for bos_id in (tokenizer["bos_id"], None):  # documents then had a BOS only on request
        parts = [files, stated | {"bos": bos_id is not None}, tokenizer | {"bos_id": bos_id}]
        if state["data"] == digest_of(parts + revisions):
            is_same_plan = bos_id == tokenizer["bos_id"] and not packer.strategy.retrieves
            return Position(block, row, chunks if is_same_plan else 0)
        if state["data"] == digest_of(parts) and not (has_new_blocks or shares_otherwise):
            return Position(block, row)
    return None


def is_tokenized_as_before(store: Store) -> bool:
    """Such a state cannot check its tokens, and its release read chat and markers otherwise."""
    summaries = (store.block(position).summary for position in range(len(store.index)))
    return not any(
        own["fitted_to"] or own["notices"] or own["ledger"]["examples_with_control_tokens"]
        for own in summaries
    )


def _has_new_blocks(source: Source) -> bool:
    inner = source.source if isinstance(source, Head) else source
    if isinstance(inner, TextFiles):
        return any(file.name.lower().endswith(COMPRESSED_SUFFIXES) for file in inner.files)
    return isinstance(inner, Parquet | Arrow)
