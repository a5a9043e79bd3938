"""This module holds what is needed to open data that earlier releases stored.

    Release  What it stored differently
    0.1      Reports have no context statistics, and a set-aside entry has no id of its own.
    to 0.2   Manifests list no grouping constraints ("ties") and no hashes of removed documents.
             The position in the state of an `OnTheFlyStream` counts the chunks of a plan.
             Shards have no index.
    to 0.3   Folders have no content hashes, and manifests list no skipped files.
             Other rules chose an input's files, named its text files and found control tokens.

Data is recognised by its shape and not by its version, because `remove` and `shuffle` carry the old
shape into the folders that they write. For the same reason a manifest is never filled in: what it
lacks says how its documents were numbered, and its copies must go on saying so. `StoredFolder`
turns that into `FolderTraits` once, when it opens the folder.

The functions take plain values, so that any other module can import this one.
"""

import itertools
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from defrag.support.arrays import Array
from defrag.support.files import compute_digest

if TYPE_CHECKING:
    from defrag.documents.table import TokenStore


# Manifests


class FolderTraits(NamedTuple):
    """How a folder must be treated because of its age. The defaults are those of a new folder."""

    #: The options of each run that lists no grouping constraints. They name the constraints' fields,
    #: which the spans may not hold. A stream inherits none of these, since its saved states depend
    #: on the constraints.
    unlisted_constraints: Sequence[Mapping[str, Any]] = ()
    #: Whether the size of a block that is read from the folder counts only tokens, and not fields.
    #: Saved loader states count in blocks, so the blocks of a folder must never move.
    sizes_blocks_by_tokens_alone: bool = False
    #: Whether a packed input and its validation folder were numbered as two separate inputs.
    numbers_splits_separately: bool = False
    #: Whether documents were removed without keeping hashes by which to recognise them again.
    has_unknown_removals: bool = False
    #: Whether the report has no context statistics, which must then be measured from the spans.
    lacks_context_statistics: bool = False
    #: Whether the inputs were read by the rules of release 0.3, which `verify` must then follow.
    follows_earlier_rules: bool = False


def detect_folder_traits(
    manifest: Mapping[str, Any], runs: Sequence[Mapping[str, Any]]
) -> FolderTraits:
    """Return the traits of a folder with this manifest, which these runs of `pack` made."""
    unlisted_constraints = [run["settings"] for run in runs if "ties" not in run]
    has_removals = "removed" in manifest["ledger"]["tokens_left_out"]
    return FolderTraits(
        unlisted_constraints=unlisted_constraints,
        sizes_blocks_by_tokens_alone=len(unlisted_constraints) == len(runs),
        numbers_splits_separately="ties" not in manifest,
        has_unknown_removals=has_removals and "removed" not in manifest,
        lacks_context_statistics="context" not in manifest["report"],
        follows_earlier_rules="skipped_files" not in manifest,
    )


# The files that release 0.3 read from an input

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def mark_files_of_split(paths: Sequence[str], wanted: str | None, is_text: bool) -> list[bool]:
    """Return which of an input's files, given their paths below it, were read with this --split."""
    splits = [_infer_split(path) for path in paths]
    if wanted:
        for split, words in _SPLIT_WORDS.items():
            if wanted in words.split("|"):
                return [of_file == split for of_file in splits]
        pattern = re.compile(rf"(^|[-./=]){re.escape(wanted)}([-./]|_?\d)")
        return [bool(pattern.search(path)) for path in paths]
    if is_text or "train" not in splits:
        return [True] * len(paths)
    return [split in (None, "train") for split in splits]


def _infer_split(path: str) -> str | None:
    """Return the split of the innermost part that is a split's name, or else has one as a word."""
    parts = [part.removeprefix("split=") for part in reversed(path.lower().split("/"))]
    parts = [part for part in parts if "=" not in part]
    as_whole_name = r"^({})([-._]?\d|\.|$)"
    as_word = r"(^|[-._ \d])({})([-._ \d]|$)"
    for template, part in itertools.product((as_whole_name, as_word), parts):
        for split, words in _SPLIT_WORDS.items():
            if re.search(template.format(words), part):
                return split
    return None


# The other files of a folder

# The spans of shards that have no index are cached for the whole process, up to about this size.
_UNINDEXED_CACHE_BYTES = 512 << 20
_unindexed_spans_cache: OrderedDict[object, tuple[pa.Table, Array]] = OrderedDict()


def read_unindexed_spans(
    spans_checksum: str,
    chunk_numbers: range,
    row: int,
    read_all_spans: Callable[[], tuple[pa.Table, Array]],
) -> dict[str, list[Any]]:
    """Return the columns of one chunk's spans, for a shard that has no index.

    Such a shard's spans can only be read all at once, so they are cached. `read_all_spans` returns
    their table, and the row of that table at which each chunk starts.
    """
    # The checksum alone is no key: shards whose chunks were all emptied have equal spans files.
    key = (spans_checksum, chunk_numbers)
    cached = _unindexed_spans_cache.get(key)
    if cached is None:
        cached = read_all_spans()
        _unindexed_spans_cache[key] = cached
        max_cached_shards = 1 + _UNINDEXED_CACHE_BYTES // (1 + cached[0].nbytes)
        while len(_unindexed_spans_cache) > max_cached_shards:
            _unindexed_spans_cache.popitem(last=False)

    table, starts = cached
    return dict(table[starts[row] : starts[row + 1]].to_pydict())


def may_have_id_only_in_record(set_aside_entry: Mapping[str, Any]) -> bool:
    """Return whether the id of an entry of set-aside.jsonl must be looked for in its record."""
    return not set_aside_entry.get("id")


# The states that an `OnTheFlyStream` of release 0.1 or 0.2 saved

# The digest in such a state covers these options even when they are not set.
_DIGEST_OPTIONS = (
    "format", "include", "exclude", "newline_marker", "token_dtype", "split", "subset", "limit",
    "text_field", "id_field", "eos", "bos", "chat_template", "allow_control_tokens", "buffer_size",
    "drop_last", "embedding_model", "embedding_tokens", "embeddings", "related_by", "within", "seed",
    "exact", "threshold", "pad_id",
)  # fmt: skip
# It covers these keys of the tokenizer's identity.
_DIGEST_TOKENIZER_KEYS = (
    "name", "xxh3_128", "vocabulary", "vocab_size", "eos_id", "bos_id", "chat",
)  # fmt: skip


class StreamDescription(NamedTuple):
    """What `convert_stream_position` must know of the stream that is to resume."""

    #: The settings, as a manifest would list them.
    settings: Mapping[str, object]
    tokenizer_identity: Mapping[str, Any]
    source_fingerprints: list[str]
    uses_retriever: bool
    #: Whether documents are tied into sets or by links.
    has_clustering_fields: bool
    #: Whether a source is made of Parquet or Arrow files.
    reads_table_files: bool
    reads_compressed_text_files: bool
    #: Whether the input is an iterable that is told the epoch.
    input_has_epochs: bool


def is_earlier_stream_state(state: Mapping[str, Any]) -> bool:
    """Return whether release 0.1 or 0.2 saved this state.

    Its position is then a list of a block, a row, and a count of the chunks of a plan. All else that
    it knows of the input is one digest of the files, the settings and the tokenizer.
    """
    return isinstance(state.get("position"), list | tuple)


def convert_stream_position(
    state: Mapping[str, Any], stream: StreamDescription
) -> tuple[int, int, int] | None:
    """Return as much as still holds of a state's position: the block, the row and the chunks served.

    If today's plan of the buffer may differ from that release's, the result is the buffer's start. It
    is None if the input cannot be shown to be the same, or is cut into other blocks than it was then.
    """
    if state["epoch"] > 0 and stream.input_has_epochs:
        return None  # Those releases did not tell the input the epoch, so its order may differ.

    block, row, chunks_served = state["position"]
    options = _spell_options_for_digest(stream.settings)
    tokenizer = {name: stream.tokenizer_identity[name] for name in _DIGEST_TOKENIZER_KEYS}

    # Release 0.2 appended a 2 to the digest's parts for each thing that it did differently from 0.1.
    plans_changed = bool(options["within"] or stream.uses_retriever)
    blocks_changed = stream.reads_table_files or stream.reads_compressed_text_files
    revisions = [2 for has_changed in (plans_changed, blocks_changed) if has_changed]
    worker_shares_changed = state["workers"] > 1 and stream.has_clustering_fields

    # In those releases, documents had a BOS only on request. So try both with it and without.
    for bos_id in (tokenizer["bos_id"], None):
        parts = [
            stream.source_fingerprints,
            options | {"bos": bos_id is not None},
            tokenizer | {"bos_id": bos_id},
        ]
        if state["data"] == compute_digest(parts + revisions):
            has_same_plan = bos_id == tokenizer["bos_id"] and not stream.uses_retriever
            if has_same_plan:
                return block, row, chunks_served
            return block, row, 0
        is_from_0_1 = state["data"] == compute_digest(parts)
        if is_from_0_1 and not blocks_changed and not worker_shares_changed:
            return block, row, 0
    return None


def _spell_options_for_digest(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the options as the digests of releases 0.1 and 0.2 spelled them."""
    options = {name: value for name, value in settings.items() if value or name in _DIGEST_OPTIONS}
    options["allow_control_tokens"] = bool(options["allow_control_tokens"])
    return options


def can_resume_by_chunk_count(chunks_served: int, tokens_digest: str, store: "TokenStore") -> bool:
    """Return whether a position was converted, and its count of chunks holds for the new plan.

    Such a position has no digest of its tokens. Its release tokenized conversations and control
    tokens differently, so the count holds only if the buffer's `store` has none of those.
    """
    if tokens_digest or chunks_served == 0:
        return False
    for block_number in range(len(store.index)):
        summary = store.block(block_number).summary
        has_control_tokens = summary["ledger"]["examples_with_control_tokens"]
        if summary["fitted_to"] or summary["notices"] or has_control_tokens:
            return False
    return True
