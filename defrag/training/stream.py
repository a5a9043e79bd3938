"""This module has what `PackedStream` and `OnTheFlyStream` share: steps, epochs and resumable state.

A pass is one iteration over a stream. It covers one epoch, or after resuming the rest of one. A
stream's saved state has these keys:

    data: A digest of the data and the settings on which the position depends.
    global_batch: The number of samples in one step, over all ranks.
    workers: The number of loader workers. Each worker has a state of its own.
    epoch: The epoch of the pass.
    position: Where the worker's next step starts, in a form that the subclass chooses.
    taken: How many samples of that step were already yielded. Between batches, this is 0 unless the
        process serves the batches of all ranks.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from defrag.batches.callers import keep_dispatched_batches_whole
from defrag.support.errors import DefragError, check_argument, log
from defrag.training.loader_check import protect_calling_loader
from defrag.training.ranks import (
    LoaderState,
    RankResolver,
    RankShare,
    ResumeRequest,
    SharedArray,
    SharedEpoch,
    get_worker,
    in_worker,
)
from defrag.training.samples import Sample, SpanLimits
from defrag.training.window import GrowingWindow, get_smallest_window


class StreamStep(NamedTuple):
    """This process's samples of one global batch."""

    samples: list[Sample]
    #: Returns the position after this step. That may be costly, and only a saved state needs it.
    compute_next_position: Callable[[], Any]


class ResumableStream(IterableDataset[Sample]):
    """A stream of steps. Each step has one global batch, of which each rank takes its share.

    A worker yields whole batches, and its state names the next one. Nothing in the state depends on
    the rank, so any rank's state resumes any number of ranks at the same global batch size.
    """

    _span_limits: SpanLimits

    def __init__(self, batch_size: int, rank: int | None, world_size: int | None) -> None:
        self._ranks = RankResolver(rank, world_size)
        self._batch_size: int = check_argument("batch_size", batch_size, kind=int, low=1)
        self._epoch = SharedEpoch()
        self._resume_request = ResumeRequest()
        # This flag is set while workers make the pass, so that this process cannot know the position.
        self._pass_runs_in_workers = SharedArray(1)
        # The state of the pass that this process is making. Its "position" may be a function that
        # gives the position.
        self._pass_state: LoaderState | None = None
        # The state that a StatefulDataLoader gave this worker for its next pass.
        self._worker_state: LoaderState | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Each epoch has its own order.

        Args:
            epoch: The epoch's number, from 0.
        """
        protect_calling_loader(self)  # A Trainer's loader sets the epoch before it starts.
        keep_dispatched_batches_whole()
        if epoch != self._epoch.number:
            self._resume_request.clear_step()
        self._epoch.set(epoch)
        leaves_current_pass = self._pass_state is not None and self._pass_state["epoch"] != epoch
        if leaves_current_pass or self._pass_runs_in_workers.values[0]:
            self._end_pass()

    def max_spans(self, batch_size: int, window: GrowingWindow | int | None = None) -> int:
        """Return a `max_spans` for the collator that no batch of this stream exceeds.

        Args:
            batch_size: The number of samples that are collated together.
            window: The attention window that training will apply, whose cuts add spans.
        """
        return self._span_limits.compute_safe_max_spans(batch_size, get_smallest_window(window))

    def state_dict(self) -> LoaderState:
        """Return a state from which `load_state_dict` goes on with the next batch."""
        if self._pass_runs_in_workers.values[0] and not in_worker():
            raise DefragError(
                "With loader workers, a stream cannot know which of its batches were trained on. "
                "Use torchdata's StatefulDataLoader, and save the state of that loader instead."
            )
        state = self._pass_state or self._make_next_pass_state(self._ranks.resolve())
        if state["taken"] % self._batch_size != 0:
            raise DefragError(
                "The stream is in the middle of a batch, and its state can only be saved between "
                f"batches. The loader's batch_size must be {self._batch_size}, like the stream's."
            )
        position = state["position"]
        if callable(position):
            position = position()
        return state | {"position": position}

    def load_state_dict(self, state: LoaderState) -> None:
        """Make the next pass go on from a saved state.

        Args:
            state: A result of `state_dict` on any rank, for the same data and global batch size.
        """
        share = self._ranks.resolve()
        self._adapt_saved_state(state, share)  # A state that does not fit fails now, and not later.
        if in_worker():
            self._worker_state = dict(state)
        else:
            self._resume_request.submit(share.rank, state=state)
            self._end_pass()

    def __iter__(self) -> Iterator[Sample]:
        # This is not a generator, because the state must be settled before a sample is asked for.
        share = self._ranks.resolve()
        state = self._make_next_pass_state(share)
        self._pass_state = state
        self._resume_request.consume(share.rank)
        self._worker_state = None
        if state["epoch"] > self._epoch.number:  # A resumed run must not fall back to epoch 0.
            self._epoch.set(state["epoch"])
        self._epoch.is_newly_set = False
        self._pass_runs_in_workers.values[0] = in_worker()
        rank_is_assumed = self._ranks.find_configured_share() is None
        return self._generate_samples(state, share, rank_is_assumed=rank_is_assumed)

    def _generate_samples(
        self, state: LoaderState, share: RankShare, *, rank_is_assumed: bool
    ) -> Iterator[Sample]:
        """Yield the samples of one pass, and keep `state` pointing just past the last one yielded.

        `rank_is_assumed` says that the pass began without any rank or world size being configured.
        """
        data_digest = self._compute_data_digest(share)
        for step in self._generate_steps(dict(state), share):
            if rank_is_assumed and self._ranks.find_configured_share() not in (None, share):
                raise DefragError(
                    "The process group started after this pass over the stream began, so the pass "
                    "has the wrong rank. To avoid that, start it first, and then iterate."
                )
            for sample in step.samples[state["taken"] :]:
                state["taken"] += 1
                if state["taken"] == len(step.samples):
                    state["taken"] = 0
                    state["position"] = step.compute_next_position
                    state["data"] = data_digest  # It may have been that of an older release.
                sample.span_limits = self._span_limits
                yield sample

    def _end_pass(self) -> None:
        """Forget the current pass, so that `state_dict` describes the start of the next."""
        self._pass_state = None
        self._pass_runs_in_workers.values[0] = False

    def _make_next_pass_state(self, share: RankShare) -> LoaderState:
        """Return the state at which the next pass starts: a loaded one, or a step of the set epoch."""
        if self._worker_state:
            step = 0
            saved_state: LoaderState | None = self._worker_state
        else:
            step, saved_state = self._resume_request.peek(share.rank)

        if saved_state:
            is_superseded = self._epoch.is_newly_set and self._epoch.number > saved_state["epoch"]
            if not is_superseded:
                return self._adapt_saved_state(saved_state, share)
            warn_of_superseded_state(self._epoch.number, saved_state["epoch"])
        return {
            "data": self._compute_data_digest(share),
            "global_batch": self._batch_size * share.world_size,
            "workers": get_worker().worker_count,
            "epoch": self._epoch.number,
            "position": self._make_start_position(step),
            "taken": 0,
        }

    def _adapt_saved_state(self, saved_state: LoaderState, share: RankShare) -> LoaderState:
        """Return a copy of a saved state for this worker, or raise DefragError if it does not fit."""
        state = dict(saved_state)
        if not share.serves_all_ranks:
            state["taken"] = 0

        worker_count = get_worker().worker_count
        if state.get("workers") == 1 and worker_count > 1:
            position = self._split_position_among_workers(state)
            if position is not None:
                state["workers"] = worker_count
                state["position"] = position

        data_digest = self._get_expected_data_digest(state, share)
        global_batch = self._batch_size * share.world_size
        _check_saved_value("digest of the data or settings", state.get("data"), data_digest)
        _check_saved_value("global batch size", state.get("global_batch"), global_batch)
        _check_saved_value("number of loader workers", state.get("workers"), worker_count)
        return state

    def _get_expected_data_digest(self, state: LoaderState, share: RankShare) -> str:
        """Return the digest that this saved state must have under "data" to be accepted."""
        return self._compute_data_digest(share)

    def _compute_data_digest(self, share: RankShare) -> str:
        """Return a digest of the data and the settings on which a position depends."""
        raise NotImplementedError

    def _make_start_position(self, step: int) -> Any:
        """Return this worker's position once `step` steps of an epoch are done."""
        raise NotImplementedError

    def _split_position_among_workers(self, state: LoaderState) -> Any:
        """Return this worker's position for a state that one process saved, or None if there is none."""
        raise NotImplementedError

    def _generate_steps(self, state: LoaderState, share: RankShare) -> Iterator[StreamStep]:
        """Yield this worker's steps, from the state's position to the end of its epoch."""
        raise NotImplementedError


def warn_of_superseded_state(epoch: int, saved_epoch: int) -> None:
    """Log that a later epoch was set, and so a loaded state's epoch is not returned to."""
    log.warning(
        "The call set_epoch(%s) takes the place of a saved state from epoch %s, so that state is "
        "not resumed.",
        epoch,
        saved_epoch,
    )


def _check_saved_value(description: str, saved: object, expected: object) -> None:
    if saved != expected:
        raise DefragError(
            f"This state was saved with another {description}: {saved}, not {expected}. Resume "
            "with the same setup, or do not load the state."
        )
