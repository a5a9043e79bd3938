"""On-the-fly states of releases 0.1 and 0.2. Their position is a list: a block, a row, and a count
of the chunks of a plan. All else they hold is one digest of files, settings and tokenizer."""

from collections.abc import Sequence
from typing import Any

from .._read.decoding import COMPRESSED_SUFFIXES
from .._read.formats.tables import Arrow, Parquet
from .._read.formats.texts import TextFiles
from .._read.inputs import Head
from .._read.source import Source
from .._run.job import Setup, describe_settings
from .._support.files import digest_of
from .._tokenize.store import Store
from ._passes import State
from ._positions import Position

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
