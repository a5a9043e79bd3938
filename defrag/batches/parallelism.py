"""This module finds out how a trainer spreads a batch over devices, and checks that isolation survives."""

import math
import sys
from typing import Any, NamedTuple

from defrag.support.errors import DefragError

# These attention implementations build a mask from restarting positions, in any number of rows.
_KERNELS_THAT_MASK_BY_POSITION = ("sdpa", "eager", "flex_attention")
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
#: The keys of a batch that flash attention's variable-length kernel takes.
VARLEN_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

_WHOLE_CHUNKS = 'attention="chunk", no window, and a row for each chunk'
_LAUNCH_ADVICE = (
    "Start training with torchrun or `accelerate launch`, or make only one GPU visible with "
    "CUDA_VISIBLE_DEVICES."
)


class Parallelism(NamedTuple):
    """How one batch is spread over several devices, and how the model keeps attention spans apart."""

    #: The number of GPUs among which nn.DataParallel splits the rows of every tensor.
    data_parallel_gpus: int = 1
    #: Whether ring attention splits each row along its tokens.
    is_context_parallel: bool = False
    #: Whether Ulysses splits each row along its tokens.
    is_sequence_parallel: bool = False
    #: The name of the model's attention implementation, or "" if it is not known.
    attention_kernel: str = ""
    #: Whether the model also has layers that are not attention, such as convolutions.
    is_hybrid_model: bool = False

    @classmethod
    def detect(cls, trainer: Any) -> "Parallelism":
        """Read the parallelism from a Trainer, or for None from accelerate's state in this process."""
        if trainer is None:
            # If accelerate was never imported, it is not in use.
            state_class = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
            config = getattr(state_class, "_shared_state", {}).get("parallelism_config")
            return cls(is_context_parallel=getattr(config, "cp_enabled", False))

        config = getattr(trainer.accelerator, "parallelism_config", None)
        model_config: Any = getattr(trainer.model, "config", None)
        if hasattr(model_config, "get_text_config"):
            model_config = model_config.get_text_config()
        layer_types = getattr(model_config, "layer_types", None) or ()
        return cls(
            data_parallel_gpus=_count_data_parallel_gpus(trainer),
            is_context_parallel=getattr(config, "cp_enabled", False),
            is_sequence_parallel=getattr(config, "sp_enabled", False),
            attention_kernel=getattr(model_config, "_attn_implementation", None) or "",
            is_hybrid_model=not _ATTENTION_LAYER_TYPES.issuperset(layer_types),
        )

    def check_rows_stay_whole(self, feature: str) -> None:
        """Raise DefragError if rows are split up. `feature` needs whole rows, and starts the message."""
        if self.is_context_parallel:
            raise DefragError(
                f"{feature} needs whole rows, but context parallelism splits each row among "
                "devices. Switch it off."
            )
        if self.is_sequence_parallel:
            raise DefragError(
                f"{feature} needs whole rows, but sequence parallelism splits each row among "
                "devices. Switch it off."
            )

    def check_batch_is_supported(
        self, *, needs_isolation: bool, is_padding_free: bool, rows_per_device: int
    ) -> None:
        """Raise DefragError if this parallelism cannot run such a batch correctly.

        `needs_isolation` says whether a row may have an attention boundary among its real tokens.
        """
        if self.is_context_parallel and needs_isolation:
            raise DefragError(
                "With context parallelism, each token sees all of its row, so attention would "
                f"leak between spans. Switch it off, or use {_WHOLE_CHUNKS}."
            )
        flash_isolates = self._flash_isolates_by_position(rows_per_device)
        if self.is_sequence_parallel and needs_isolation and not flash_isolates:
            raise DefragError(
                "With sequence parallelism, attention spans stay apart only under flash attention "
                f"with one row for each device. Choose those settings, or use {_WHOLE_CHUNKS}."
            )
        if self.data_parallel_gpus > 1 and is_padding_free:
            raise DefragError(
                "Trainer would use nn.DataParallel, which cannot split a padding-free batch among "
                f"GPUs. {_LAUNCH_ADVICE}"
            )

    def adapt_batch(
        self, batch: dict[str, Any], *, needs_isolation: bool, is_padding_free: bool
    ) -> dict[str, Any]:
        """Return the batch in a form that this parallelism runs correctly, or raise DefragError.

        nn.DataParallel and Ulysses cut up every tensor, which ruins `cu_seq_lens`. So those are left
        out, provided that the model can isolate the spans by their positions instead.
        """
        rows_per_device = math.ceil(len(batch["input_ids"]) / self.data_parallel_gpus)
        self.check_batch_is_supported(
            needs_isolation=needs_isolation,
            is_padding_free=is_padding_free,
            rows_per_device=rows_per_device,
        )
        cuts_up_tensors = self.data_parallel_gpus > 1 or self.is_sequence_parallel
        if "cu_seq_lens_q" not in batch or not cuts_up_tensors:
            return batch
        if needs_isolation and not self._model_isolates_by_position(rows_per_device):
            advice = _LAUNCH_ADVICE if self.data_parallel_gpus > 1 else f"Use {_WHOLE_CHUNKS}."
            raise DefragError(
                "This model keeps attention spans apart by cu_seq_lens, which Trainer would cut "
                f"up when it splits the batch among devices. {advice}"
            )
        return {key: value for key, value in batch.items() if key not in VARLEN_KEYS}

    def _model_isolates_by_position(self, rows_per_device: int) -> bool:
        """Return whether restarting position ids are enough for every layer to keep spans apart."""
        if self.is_hybrid_model:
            return False
        if self.attention_kernel in _KERNELS_THAT_MASK_BY_POSITION:
            return True
        return self._flash_isolates_by_position(rows_per_device)

    def _flash_isolates_by_position(self, rows_per_device: int) -> bool:
        """Return whether flash attention works `cu_seq_lens` out itself, as it does for a single row."""
        return "flash" in self.attention_kernel and rows_per_device == 1


def _count_data_parallel_gpus(trainer: Any) -> int:
    """Return the number of GPUs that Trainer gives nn.DataParallel, which it skips for quantized models."""
    is_4bit = getattr(trainer.model, "is_loaded_in_4bit", False)
    is_8bit = getattr(trainer.model, "is_loaded_in_8bit", False)
    if is_4bit or is_8bit:
        return 1
    return max(int(trainer.args.n_gpu), 1)
