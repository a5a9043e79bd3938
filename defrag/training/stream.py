"""What the streams share: passes over an epoch in steps, and resumable state."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from defrag.support.errors import DefragError, checked_argument, log
from defrag.training.ranks import Epoch, Ranks, Resumption, Share, Shared, State, in_worker, worker
from defrag.training.samples import Bounds, Sample
from defrag.training.window import GrowingWindow, smallest

# A step's samples, and what gives the position after them, which only a saved state needs.
Step = tuple[list[Sample], Callable[[], Any]]


class Stream(IterableDataset[Sample]):
    """Each step has one global batch, of which each rank takes its share.

    A worker yields whole batches, and its state names the next. Nothing in it depends on the rank,
    so any rank's state resumes any number of ranks at the same global batch size.
    """

    _bounds: Bounds

    def __init__(self, batch_size: int, rank: int | None, world_size: int | None) -> None:
        self._ranks = Ranks(rank, world_size)
        self._batch_size: int = checked_argument("batch_size", batch_size, kind=int, low=1)
        self._epoch, self._resumption, self._is_behind_workers = Epoch(), Resumption(), Shared(1)
        #: Of the pass that this process makes, and the state that a loader gave this worker.
        self._state: State | None = None
        self._loaded: State | None = None

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch.number:
            self._resumption.step.values[0] = 0
        self._epoch.set(epoch)
        if self._is_behind_workers.values[0] or (self._state and self._state["epoch"] != epoch):
            self._end_pass()

    def max_spans(self, batch_size: int, window: GrowingWindow | int | None = None) -> int:
        """A `max_spans` for the collator that no batch of this size exceeds, under this window."""
        return self._bounds.enough(batch_size, smallest(window))

    def state_dict(self) -> State:
        if self._is_behind_workers.values[0] and not in_worker():
            problem = "a stream cannot know which of its workers' batches were trained on"
            raise DefragError(f"{problem}: save the state of torchdata's StatefulDataLoader")
        state = self._state or self._next_state(self._ranks.share())
        if state["taken"] % self._batch_size:
            advice = f"the loader's batch_size must be {self._batch_size}"
            raise DefragError(f"state is saved between batches: {advice}")
        return state | {"position": at() if callable(at := state["position"]) else at}

    def load_state_dict(self, state: State) -> None:
        self._fitted(state, share := self._ranks.share())
        if in_worker():
            self._loaded = dict(state)
        else:
            self._resumption.ask(share.rank, state=state)
            self._end_pass()

    def __iter__(self) -> Iterator[Sample]:
        # Not a generator itself: the state must be settled before the first sample is asked for.
        self._state = self._next_state(share := self._ranks.share())
        self._resumption.use(share.rank)
        if self._state["epoch"] > self._epoch.number:  # a resumed run does not fall back to epoch 0
            self._epoch.set(self._state["epoch"])
        self._loaded, self._epoch.is_new = None, False
        self._is_behind_workers.values[0] = in_worker()
        return self._samples(self._state, share, self._ranks.known())

    def _samples(self, state: State, share: Share, known: Share | None) -> Iterator[Sample]:
        identity = self._identity(share)
        for samples, after in self._steps(dict(state), share):
            if known is None and self._ranks.known() not in (None, share):
                raise DefragError("the process group started after this pass: start it first")
            for sample in samples[state["taken"] :]:
                state["taken"] = (state["taken"] + 1) % len(samples)
                if not state["taken"]:
                    state |= {"data": identity, "position": after}
                sample.bounds = self._bounds
                yield sample

    def _end_pass(self) -> None:
        self._state, self._is_behind_workers.values[0] = None, False

    def _next_state(self, share: Share) -> State:
        step, saved = (0, self._loaded) if self._loaded else self._resumption.pending(share.rank)
        if saved and self._epoch.is_new and (asked := self._epoch.number) > saved["epoch"]:
            note = (
                f"set_epoch({asked}) takes the place of a saved state from epoch {saved['epoch']}"
            )
            log.warning(note)
        elif saved:
            return self._fitted(saved, share)
        return {
            "data": self._identity(share),
            "global_batch": self._batch_size * share.world_size,
            "workers": worker()[1],
            "epoch": self._epoch.number,
            "position": self._start(step),
            "taken": 0,
        }

    def _fitted(self, state: State, share: Share) -> State:
        """A saved state as this worker's, or an error if it is another stream's."""
        state = state | ({} if share.is_dealt else {"taken": 0})
        is_spread = state.get("workers") == 1 < worker()[1]
        if is_spread and (start := self._for_worker(state)) is not None:
            state |= {"workers": worker()[1], "position": start}
        wanted = {
            "data": ("data or settings", self._identity_for(state, share)),
            "global_batch": ("global batch size", self._batch_size * share.world_size),
            "workers": ("number of loader workers", worker()[1]),
        }
        for key, (what, own) in wanted.items():
            if (saved := state.get(key)) != own:
                raise DefragError(f"this state was saved with another {what}: {saved}, not {own}")
        return state

    def _identity(self, share: Share) -> str:
        """A digest of the data and the settings on which a position depends."""
        raise NotImplementedError

    def _identity_for(self, state: State, share: Share) -> str:
        """The one that this saved state must have."""
        return self._identity(share)

    def _start(self, step: int) -> Any:
        """This worker's position when so many of an epoch's steps are done."""
        raise NotImplementedError

    def _for_worker(self, state: State) -> Any:
        """This worker's position by a state that was saved without workers, if there is one."""
        raise NotImplementedError

    def _steps(self, state: State, share: Share) -> Iterator[Step]:
        raise NotImplementedError
