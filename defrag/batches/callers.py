"""This module looks up the call stack for the trainer or the loader that is using a dataset or a collator.

transformers, accelerate, TRL and torchdata do not tell a dataset how it is being used. But the call
stack shows that, even in a loader worker that was forked from there, and so a user who sets nothing
can be protected. All of defrag's code that inspects the stack is here. It depends on names that those
libraries may change, and `tests/training/test_callers.py` fails when one does.
"""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

# Code in these modules runs inside a Trainer, but makes batches for the bare model.
_MODULES_THAT_BYPASS_TRAINER = ("transformers.trainer_callback", "defrag.training.isolation")


class TrlPreparation(NamedTuple):
    """What TRL's SFTTrainer is about to do to the rows of a data set."""

    #: The length to which rows are cut or packed, or None.
    max_length: int | None
    #: The strategy by which TRL packs the rows, or None if it does not pack them.
    packing_strategy: str | None


def find_calling_trainer() -> Any:
    """Return the transformers Trainer on the call stack, or None.

    A Trainer that is still being made does not count, and nor does one whose callback is calling.
    """
    for module, frame in _walk_stack():
        if module in _MODULES_THAT_BYPASS_TRAINER:
            return None
        if module == "transformers.trainer":
            trainer = frame.f_locals.get("self")
            if hasattr(trainer, "state"):
                return trainer
    return None


def find_calling_accelerate_loaders() -> list[dict[str, Any]]:
    """Return the attributes of each of accelerate's loaders and wrappers on the stack, innermost first.

    accelerate, and so Trainer, does not tell a dataset that it shares the samples out among the ranks.
    On several ranks, it does not pass the epoch on either. These attributes show both.
    """
    loaders = []
    for module, frame in _walk_stack():
        if module == "accelerate.data_loader" and "self" in frame.f_locals:
            loaders.append(vars(frame.f_locals["self"]))
    return loaders


def find_calling_data_loader() -> Any:
    """Return the torch DataLoader inside the innermost of accelerate's loaders on the stack, or None."""
    for loader in find_calling_accelerate_loaders():
        if "base_dataloader" in loader:
            return loader["base_dataloader"]
    return None


def find_calling_fetcher() -> Any:
    """Return the part of a torch DataLoader that is reading a batch, and will collate it, or None."""
    for module, frame in _walk_stack():
        if module == "torch.utils.data._utils.fetch":
            return frame.f_locals["self"]
    return None


def keep_dispatched_batches_whole() -> None:
    """Stop a calling dispatcher of accelerate from slicing batches, if there is only one process.

    It is the default for a stream, and cuts every tensor to the number of rows, even `cu_seq_lens`.
    """
    for loader in find_calling_accelerate_loaders():
        if "slice_fn" in loader and loader["state"].num_processes == 1:
            loader["slice_fn"] = _keep_whole


def _keep_whole(batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch


def is_trainer_evaluating() -> bool:
    """Return whether the evaluation loop of a transformers Trainer is on the stack."""
    return any(
        module == "transformers.trainer" and frame.f_code.co_name == "evaluation_loop"
        for module, frame in _walk_stack()
    )


def is_loading_for_other_ranks() -> bool:
    """Return whether accelerate's dispatcher is calling, which loads all ranks' batches on the first."""
    states = [loader.get("state") for loader in find_calling_accelerate_loaders()]
    return any(state is not None and state.num_processes > 1 for state in states)


def find_calling_trl_preparation() -> TrlPreparation | None:
    """Return the settings of an SFTTrainer on the stack that is preparing a data set, or None."""
    for module, frame in _walk_stack():
        if module == "trl.trainer.sft_trainer" and frame.f_code.co_name == "_prepare_dataset":
            arguments = frame.f_locals["args"]
            strategy = arguments.packing_strategy if frame.f_locals["packing"] else None
            return TrlPreparation(arguments.max_length, strategy)
    return None


def is_called_by_stateful_loader() -> bool:
    """Return whether torchdata's StatefulDataLoader, or one of its workers, is on the stack."""
    return any(module.startswith("torchdata.stateful_dataloader.") for module, _ in _walk_stack())


def _walk_stack() -> Iterator[tuple[str, FrameType]]:
    """Yield each frame of the call stack with the name of its module, innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield frame.f_globals.get("__name__") or "", frame
