"""This module packs while training: raw records go in and chunks come out, one buffer at a time.

Each buffer is tokenized, planned and gathered in memory, by the same code that `pack` uses.
`defrag.training.inputs` cuts the input into buffers, and `defrag.training.positions` describes the
progress for saved states.
"""

import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

from defrag import earlier_releases
from defrag.documents.buffer import KEPT, Buffer
from defrag.folder.reader import StoredFolder, check_splits_not_mixed
from defrag.folder.shards import Chunks
from defrag.folder.write import gather_in_batches
from defrag.inheritance import inherit_constraints
from defrag.options import StreamOptions
from defrag.pipeline import Components, build_components
from defrag.plan.planner import Packer
from defrag.plan.spans import join_plans
from defrag.read.inputs import (
    Inputs,
    as_paths,
    check_options_apply,
    find_sources,
    open_packed_inputs,
)
from defrag.read.records import check_no_absent_fields, find_absent_fields
from defrag.read.sources import Source
from defrag.recognition import check_once_that_they_can_be_combined
from defrag.settings import Settings, document_options_and_result
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, log
from defrag.support.files import compute_digest
from defrag.tokenize.tokenizer import TokenizerSource, load_tokenizer
from defrag.training.inputs import (
    DEFAULT_BUFFER_RECORDS,
    BufferReader,
    IterableInput,
    RecordBuffer,
    WarningLog,
)
from defrag.training.positions import (
    ServedTokens,
    StreamPosition,
    TokenRanges,
    compute_corpus_digest,
    compute_records_digest,
    compute_tokens_digest,
    decode_unserved_ranges,
    describe_stream,
)
from defrag.training.ranks import (
    LoaderState,
    RankShare,
    agree_on_value,
    get_worker,
    has_process_group,
)
from defrag.training.samples import SpanLimits, make_padding_sample, make_sample
from defrag.training.stream import ResumableStream, StreamStep

# These options decide which documents a buffer has. A saved state outlasts a change of any other.
_OPTIONS_THAT_DECIDE_BUFFERS = (
    "format",
    "encoding",
    "newline_marker",
    "token_dtype",
    "limit",
    "text_field",
    "text_template",
    "seed",
    "buffer_size",
    "keep_together",
)
# This counts the streams that this process has made with each digest of settings.
_streams_made = Counter[str]()


class _PackedChunk(NamedTuple):
    """A chunk that is ready to be served, as one row of the chunks that were gathered with it."""

    chunks: Chunks
    row: int
    #: Returns the stream's position once this chunk has been served.
    compute_next_position: Callable[[], dict[str, Any]]


class _RemainingInput(NamedTuple):
    """The buffers that a pass still has to serve."""

    buffers: Iterator[RecordBuffer]
    #: How far a saved state had come in the first of them, or None to serve all of it.
    saved_position: StreamPosition | None = None


class OnTheFlyStream(ResumableStream):
    """A streaming dataset that packs files, or any iterable, while they are being trained on.

    The DataLoader's workers divide the input among themselves. Every rank packs the same records and
    takes its part of each batch, which keeps the ranks in step but repeats the work. With many ranks,
    run `pack` beforehand instead.
    """

    @document_options_and_result
    def __init__(
        self,
        inputs: Inputs,
        *,
        tokenizer: TokenizerSource | None = None,
        chunk_size: int,
        batch_size: int,
        rank: int | None = None,
        world_size: int | None = None,
        max_repeats: Literal[1] | None = None,
        **options: Unpack[StreamOptions],
    ) -> None:
        """Open the input and load the tokenizer. Nothing is packed before the first sample is asked for.

        Args:
            inputs: What `pack` takes: paths, packed folders, or an iterable of records or texts.
            tokenizer: The tokenizer's name or path, or the tokenizer itself. A packed folder has its own.
            chunk_size: The number of tokens in a chunk.
            batch_size: The loader's batch size, on one rank.
            rank: The data-parallel rank of this process. By default it comes from torch.distributed,
                or else from the launcher's RANK.
            world_size: The number of data-parallel ranks. Give it together with `rank`, or give neither.
            max_repeats: Pass 1 to allow a packed folder that repeats documents to meet the shares of
                its mix. The stream serves each document once in an epoch, so those shares are lost.
        """
        settings = Settings.from_options(
            chunk_size, {"buffer_size": DEFAULT_BUFFER_RECORDS, **options}
        )
        settings.reject_whole_corpus_options("a stream")
        self._packed_folders = open_packed_inputs(inputs)
        paths = as_paths(inputs)
        has_unpacked_inputs = len(self._packed_folders) < len(paths or ())
        _check_packed_inputs(self._packed_folders, has_unpacked_inputs, max_repeats)
        self._parts = _load_components(settings, tokenizer, self._packed_folders)
        self._settings = (
            self._parts.packer.settings
        )  # These include what the packed folders pass on.

        self._iterable: IterableInput | None = None
        if paths is None:
            limit = self._settings.options["limit"]
            self._iterable = IterableInput(
                inputs, limit, self._parts.block_tokenizer.required_fields
            )
        super().__init__(batch_size, rank, world_size)
        self._sources = [] if paths is None else self._find_sources(inputs)
        check_options_apply(self._settings, inputs, self._sources)
        self._reader = BufferReader(
            self._settings,
            self._sources,
            self._iterable,
            self._epoch,
            workers_take_whole_buffers=self._workers_take_whole_buffers(),
        )
        self._check_required_fields()

        max_fragments = self._settings.options["max_spans"]
        if self._settings.options["strategy"] == "pad":
            max_fragments = 1
        self._span_limits = SpanLimits(chunk_size, max_fragments)
        self._warnings = WarningLog()
        self._settings_digest = self._compute_settings_digest(chunk_size)
        self._input_identity = self._identify_input()
        # All ranks make their streams in the same order, so this names the same stream on each.
        _streams_made[self._settings_digest] += 1
        self._name = f"defrag/{self._settings_digest}/{_streams_made[self._settings_digest]}"
        self._was_compared_across_ranks = False
        self._check_same_input_on_all_ranks(self._ranks.resolve())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Each epoch orders and groups the documents differently.

        Args:
            epoch: The epoch's number, from 0. It is passed on to an input that has `set_epoch` too.
        """
        self._check_same_input_on_all_ranks(self._ranks.resolve())
        super().set_epoch(epoch)

    # Opening and checking the input

    def _find_sources(self, inputs: Inputs) -> list[Source]:
        """List the input's files, with a scratch folder that is removed together with this stream."""
        scratch = tempfile.mkdtemp(prefix="defrag-")
        # Unlike weakref.finalize, this never runs in a forked worker.
        Finalize(self, shutil.rmtree, [scratch], exitpriority=0)
        return find_sources(
            inputs, self._parts.tokenizer.make_read_context(self._settings), Path(scratch)
        )

    def _workers_take_whole_buffers(self) -> bool:
        """Return whether workers take turns by buffers, as they must if sets or links cross blocks."""
        if self._iterable is not None and self._iterable.splits_among_workers:
            return False
        return bool(self._parts.packer.constraints.clustering_fields)

    def _check_required_fields(self) -> None:
        """Raise DefragError if an option names a field in which no record has a value.

        An iterable without a length may be endless or readable only once, so it is checked later.
        """
        required_fields = self._parts.block_tokenizer.required_fields
        if not required_fields:
            return
        if self._iterable is not None and not self._iterable.has_length:
            return
        blocks = (read_block() for read_block in self._reader.read_blocks(epoch=0))
        check_no_absent_fields(
            find_absent_fields(required_fields, blocks), bool(self._packed_folders)
        )

    def _check_same_input_on_all_ranks(self, share: RankShare) -> None:
        """Raise DefragError if the ranks have different inputs.

        Each rank serves only its own part of what it plans, so the other parts would then be lost.
        """
        if share.world_size <= 1:
            return
        inputs_differ = self._iterable is not None and self._iterable.is_split_by_rank
        if has_process_group() and not self._was_compared_across_ranks:
            self._was_compared_across_ranks = True
            if not self._matches_other_ranks():
                inputs_differ = True
        if inputs_differ:
            raise DefragError(
                "The ranks have different inputs, but the stream divides its input among the "
                "ranks itself, and so needs the same on each. Seed any shuffle of the input, and "
                "do not split it by rank. To keep your own split, pass rank=0, world_size=1."
            )

    def _matches_other_ranks(self) -> bool:
        """Return whether this worker's input is that of the same worker on the first rank that asked."""
        if self._iterable is None:
            digest = str(self._input_identity)
            is_repeatable = True
        else:
            # Read twice, to notice an input that is used up or shuffled anew by being read.
            digest = self._iterable.compute_first_block_digest()
            is_repeatable = self._iterable.compute_first_block_digest() == digest
        first_digest = agree_on_value(f"{self._name}/{tuple(get_worker())}", digest)
        return is_repeatable and digest == first_digest

    # Saved states

    def _identify_input(self) -> object:
        """Return a value that stands for the input's content, as far as that is known before a pass."""
        if self._iterable is not None:
            return self._iterable.identify()
        return compute_corpus_digest(self._sources)

    def _compute_settings_digest(self, chunk_size: int) -> str:
        """Return a digest of the settings without which a saved position would mean something else."""
        options = dict[str, Any](self._settings.options)
        set_options = {
            name: options[name] for name in _OPTIONS_THAT_DECIDE_BUFFERS if options[name]
        }
        vocabulary = self._parts.tokenizer.vocabulary.digest
        worker_sharing: object = self._workers_take_whole_buffers()
        if not self._parts.packer.constraints.clustering_fields:
            worker_sharing = []  # Saved states spell it so where there are neither sets nor links.
        return compute_digest([set_options, chunk_size, vocabulary, worker_sharing])

    def _compute_data_digest(self, share: RankShare) -> str:
        return compute_digest([self._input_identity, self._settings_digest])

    def _get_expected_data_digest(self, state: LoaderState, share: RankShare) -> str:
        """Return the digest that a saved state must have. One from an older release always passes.

        Such a state cannot tell a copy of its corpus from another corpus, so it is never refused.
        """
        if earlier_releases.is_earlier_stream_state(state):
            older_digest: str = state["data"]
            return older_digest
        return self._compute_data_digest(share)

    def _make_start_position(self, step: int) -> dict[str, Any]:
        """Return the start of an epoch. This stream cannot skip steps, so `step` is always 0."""
        return StreamPosition()._asdict()

    def _split_position_among_workers(self, state: LoaderState) -> dict[str, Any] | None:
        """Return the epoch's start if the state lies there. No later position suits other workers."""
        start = self._make_start_position(step=0)
        if state["position"] == start:
            return start
        return None

    def _find_remaining_input(self, state: LoaderState) -> _RemainingInput:
        """Return what is left of the state's epoch, having checked that its buffer is still the same."""
        epoch = state["epoch"]
        if earlier_releases.is_earlier_stream_state(state):
            return self._find_remaining_input_of_earlier_state(state)
        position = StreamPosition(**state["position"])
        if position == StreamPosition():
            return _RemainingInput(self._reader.read_buffers(epoch))

        buffers = self._reader.read_buffers(epoch, position)
        first_buffer = next(buffers, RecordBuffer(position.block, position.row))
        if self._compute_records_digest(first_buffer) == position.records:
            return _RemainingInput(itertools.chain([first_buffer], buffers), position)
        if self._iterable is not None:
            raise DefragError(
                "This state was saved with other data: the items differ, or their order does. Use "
                "the same input or, to start the epoch again, do not load the state."
            )
        # The files were already recognised by their content, so it is their reader that has changed.
        return self._restart_epoch(epoch, position)

    def _find_remaining_input_of_earlier_state(self, state: LoaderState) -> _RemainingInput:
        """Return what is left of the epoch of a state whose position must first be converted."""
        epoch = state["epoch"]
        stored_position = StreamPosition(*state["position"])
        if stored_position == StreamPosition():
            return _RemainingInput(self._reader.read_buffers(epoch))
        has_epochs = self._iterable is not None and self._iterable.has_epochs
        stream = describe_stream(self._parts, self._sources, input_has_epochs=has_epochs)
        converted = earlier_releases.convert_stream_position(state, stream)
        if converted is None:
            return self._restart_epoch(epoch, stored_position)
        position = StreamPosition(*converted)
        return _RemainingInput(self._reader.read_buffers(epoch, position), position)

    def _restart_epoch(self, epoch: int, lost_position: StreamPosition) -> _RemainingInput:
        """Return the whole epoch, with a warning that a saved position could not be found again."""
        log.warning(
            "The saved state's position in the input cannot be found, so its epoch starts again. "
            "Up to about %d documents may be served twice.",
            self._reader.estimate_records_through(epoch, lost_position),
        )
        return _RemainingInput(self._reader.read_buffers(epoch))

    def _compute_records_digest(self, records: RecordBuffer) -> str:
        return compute_records_digest(records.parts, by_content=self._iterable is not None)

    # Packing

    def _generate_steps(self, state: LoaderState, share: RankShare) -> Iterator[StreamStep]:
        """Group this worker's chunks into global batches, and yield this rank's samples of each."""
        self._check_same_input_on_all_ranks(share)
        kept_fields = [
            field.name for field in self._parts.block_tokenizer.fields if field.use == KEPT
        ]
        chunks = self._generate_chunks(state)
        while global_batch := list(itertools.islice(chunks, state["global_batch"])):
            for folder in self._packed_folders:
                folder.check_not_replaced()
            samples = []
            for index in share.list_sample_indices(self._batch_size):
                if index < len(global_batch):
                    sample = make_sample(global_batch[index].chunks, global_batch[index].row)
                else:
                    sample = make_padding_sample(
                        self._settings.chunk_size,
                        self._parts.chunk_format.pad_id,
                        has_targets=global_batch[0].chunks.target_bits is not None,
                        kept_fields=kept_fields,
                    )
                sample["epoch"] = state["epoch"]
                samples.append(sample)
            yield StreamStep(samples, global_batch[-1].compute_next_position)

    def _generate_chunks(self, state: LoaderState) -> Iterator[_PackedChunk]:
        """Yield this worker's chunks, from the state's position to the end of its epoch."""
        buffers, saved_position = self._find_remaining_input(state)
        for records in buffers:
            yield from self._pack_buffer(records, state["epoch"], saved_position)
            saved_position = None  # It lies in the first buffer.

    def _pack_buffer(
        self, records: RecordBuffer, epoch: int, saved_position: StreamPosition | None
    ) -> Iterator[_PackedChunk]:
        """Tokenize and plan one buffer, and yield its chunks, except what `saved_position` has served."""
        store, buffer = self._parts.block_tokenizer.tokenize_in_memory(records.parts, None)
        if len(buffer) == 0:
            return
        buffer_start = StreamPosition(
            records.first_block,
            records.first_row,
            records=self._compute_records_digest(records),
            tokens=compute_tokens_digest(buffer),
        )
        packer = self._make_packer(records, epoch)
        plan = packer.plan_all(buffer, 1, is_later_pass=epoch > 0)
        for note in packer.describe_ineffective_constraints(buffer):
            self._warnings.warn_once(f"This applies to one buffer of the stream: {note}")

        if saved_position is None:
            first_chunk = 0
        elif earlier_releases.can_resume_by_chunk_count(
            saved_position.chunks, saved_position.tokens, store
        ):
            first_chunk = saved_position.chunks
        else:
            plan, first_chunk = _resume_plan(
                packer, buffer, plan, saved_position, buffer_start.tokens
            )

        served_tokens = ServedTokens(buffer.lengths, packer.chunk_size, plan)
        plan["doc"] = buffer.docs[plan["doc"]]  # Rows of the buffer become documents of the store.
        for chunks in gather_in_batches(store, plan, first_chunk, self._parts.chunk_format):
            for row, chunk_number in enumerate(chunks.numbers.tolist()):
                position = partial(_make_position, buffer_start, served_tokens, chunk_number + 1)
                yield _PackedChunk(chunks, row, position)

    def _make_packer(self, records: RecordBuffer, epoch: int) -> Packer:
        """Return a packer that plans these records as one buffer, with a seed that all ranks share."""
        seed_parts = [
            self._settings.options["seed"],
            epoch,
            list(get_worker()),
            records.first_block,
            records.first_row,
        ]
        seed = int(compute_digest(seed_parts)[:8], 16)
        return Packer(self._settings.with_options(seed=seed, buffer_size=None))


def _check_packed_inputs(
    folders: list[StoredFolder], has_unpacked_inputs: bool, max_repeats: int | None
) -> None:
    """Stop if a stream would train on what these folders keep out, or would change their shares."""
    if max_repeats not in (None, 1):
        raise DefragError(
            "A stream does not repeat documents, so max_repeats can only be 1. To repeat them, "
            "use `pack`."
        )
    check_splits_not_mixed(folders, has_other_inputs=has_unpacked_inputs)
    check_once_that_they_can_be_combined(folders)
    for folder in folders:
        is_screened = folder.excludes_texts or folder.evaluation_sets
        if has_unpacked_inputs and is_screened:
            raise DefragError(
                f"{folder.path} keeps held-out, removed or contaminated texts out of training, and "
                "a stream cannot screen the other inputs for them. Add those with `defrag pack`."
            )
        if folder.has_repeats and max_repeats is None:
            raise DefragError(
                f"{folder.path} repeats some documents to meet its shares, and this stream would "
                "serve each once. Use PackedStream to keep the shares, or pass max_repeats=1."
            )


def _load_components(
    settings: Settings, tokenizer: TokenizerSource | None, packed_folders: list[StoredFolder]
) -> Components:
    """Load the tokenizer and the packer, with the grouping constraints that packed inputs pass on."""
    constraints = [fields for folder in packed_folders for fields in folder.constraints]
    inherited = inherit_constraints(settings, packed_folders, constraints)
    packer = Packer(inherited.settings)
    loaded_tokenizer = load_tokenizer(tokenizer, inherited.settings.options, packed_folders)
    return build_components(inherited, packer, loaded_tokenizer)


def _resume_plan(
    packer: Packer, buffer: Buffer, plan: Array, saved: StreamPosition, tokens_digest: str
) -> tuple[Array, int]:
    """Return a plan with all that a saved position has not served, and how many of its chunks to skip.

    `plan` is today's plan of the whole buffer, and `tokens_digest` is the digest of today's tokens.
    """
    if saved.tokens != tokens_digest:
        log.warning(
            "The saved state's chunks cannot be made again, so its buffer starts again. Up to %d "
            "documents may be served twice.",
            len(buffer),
        )
        return plan, 0
    if saved.served == ServedTokens(buffer.lengths, packer.chunk_size, plan).encode(saved.chunks):
        return plan, saved.chunks
    # The planner has changed, so plan anew just the tokens that are left.
    unserved = decode_unserved_ranges(buffer.lengths, packer.chunk_size, saved.served)
    return _plan_token_ranges(packer, buffer, unserved), 0


def _plan_token_ranges(packer: Packer, buffer: Buffer, token_ranges: TokenRanges) -> Array:
    """Plan each range as if it were a document, and return spans that refer to the original documents."""
    docs, starts, lengths = token_ranges
    if len(docs) == 0:
        return join_plans([])
    ranges_as_docs = replace(
        buffer.take(docs), starts=buffer.starts[docs] + starts, lengths=lengths
    )
    plan = packer.plan_all(ranges_as_docs, 1)
    plan["start"] += starts[plan["doc"]]
    plan["doc"] = docs[plan["doc"]]
    return plan


def _make_position(
    buffer_start: StreamPosition, served_tokens: ServedTokens, chunks_served: int
) -> dict[str, Any]:
    """Return the position for a saved state, once so many chunks of a buffer have been served."""
    served = served_tokens.encode(chunks_served)
    return buffer_start._replace(chunks=chunks_served, served=served)._asdict()
