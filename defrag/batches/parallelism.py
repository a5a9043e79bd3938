"""How a trainer spreads one batch over several devices, and which batches keep their isolation then.

transformers tells neither a dataset nor a collator. But the stack shows the Trainer that is
calling, also in a loader worker that was forked there.
"""

import inspect
import sys
import traceback
from typing import Any, NamedTuple

from defrag.support.errors import DefragError

#: Those that build a mask from restarting positions, in any number of rows.
_MASKING = ("sdpa", "eager", "flex_attention")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
#: They run inside a Trainer, but make batches for the bare model.
_BYSTANDERS = ("transformers.trainer_callback", "defrag.training._isolation")
_VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_WHOLE_CHUNKS = 'attention="chunk", no window, and a row for each chunk'
_LAUNCH = "start with torchrun or `accelerate launch`, or show one GPU with CUDA_VISIBLE_DEVICES"


def calling_trainer() -> Any:
    """None if there is none, or if it is still being made."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (module := frame.f_globals.get("__name__")) in _BYSTANDERS:
            break
        if module == "transformers.trainer" and hasattr(own := frame.f_locals.get("self"), "state"):
            return own
    return None


class Parallelism(NamedTuple):
    #: Those among which nn.DataParallel parts the rows of every tensor.
    gpus: int = 1
    #: Whether rows are parted along their tokens: by ring attention, or by Ulysses.
    is_context: bool = False
    is_sequence: bool = False
    #: The model's attention implementation, and whether it has layers of another kind.
    kernel: str = ""
    is_hybrid: bool = False

    @classmethod
    def of(cls, trainer: Any) -> "Parallelism":
        """Without a trainer, what accelerate knows in this process."""
        if trainer is None:
            state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
            given = getattr(state, "_shared_state", {}).get("parallelism_config")
            return cls(is_context=getattr(given, "cp_enabled", False))
        given, model = getattr(trainer.accelerator, "parallelism_config", None), trainer.model
        is_quantized = any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        return cls(
            1 if is_quantized else max(trainer.args.n_gpu, 1),
            getattr(given, "cp_enabled", False),
            getattr(given, "sp_enabled", False),
            getattr(config, "_attn_implementation", None) or "",
            not _ATTENTION_LAYERS.issuperset(getattr(config, "layer_types", None) or ()),
        )

    def refuse_parted_rows(self, what: str) -> None:
        if self.is_context or self.is_sequence:
            kind = "context" if self.is_context else "sequence"
            raise DefragError(f"{what} needs whole rows, which {kind} parallelism parts")

    def refuse(self, is_parted: bool, is_padding_free: bool, rows: int) -> None:
        """`is_parted`: whether attention must stop within a row. Each device gets so many `rows`."""
        if self.is_context and is_parted:
            problem = "context parallelism lets each token see all of its row, so spans would leak"
            raise DefragError(f"{problem}: switch it off, or use {_WHOLE_CHUNKS}")
        if self.is_sequence and is_parted and not self._goes_by_positions(rows):
            problem = "sequence parallelism isolates spans only with flash attention and one row"
            raise DefragError(f"{problem} a device: choose those, or use {_WHOLE_CHUNKS}")
        if self.gpus > 1 and is_padding_free:
            problem = "Trainer would use nn.DataParallel, which cannot part a padding-free batch"
            raise DefragError(f"{problem}: {_LAUNCH}")

    def fitted(
        self, batch: dict[str, Any], is_parted: bool, is_padding_free: bool
    ) -> dict[str, Any]:
        """Without `cu_seq_lens` where they would be cut up, if positions can take their place."""
        rows = -(-len(batch["input_ids"]) // self.gpus)
        self.refuse(is_parted, is_padding_free, rows)
        if "cu_seq_lens_q" not in batch or (self.gpus == 1 and not self.is_sequence):
            return batch
        is_isolated = self.kernel in _MASKING or self._goes_by_positions(rows)
        if is_parted and (self.is_hybrid or not is_isolated):
            problem = "this model isolates spans by cu_seq_lens, which Trainer would cut up"
            raise DefragError(f"{problem}: {_LAUNCH if self.gpus > 1 else f'use {_WHOLE_CHUNKS}'}")
        return {key: value for key, value in batch.items() if key not in _VARLEN}

    def _goes_by_positions(self, rows: int) -> bool:
        """Flash attention works `cu_seq_lens` out itself, but only for a single row."""
        return "flash" in self.kernel and rows == 1
