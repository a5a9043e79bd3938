"""This module turns attention boundaries into the inputs by which transformers' models keep spans apart.

Those are `cu_seq_lens` for fused kernels, and 4D masks. transformers uses a 4D mask as it is, in every
layer, so the mask itself must hold a model's sliding window or chunked attention.
"""

import inspect
from typing import Any

import torch

from defrag.batches.layout import AttentionBoundaries
from defrag.support.errors import DefragError

#: One additive 4D mask for all layers, or one for each of the model's layer types.
LayerMasks = torch.Tensor | dict[str, torch.Tensor]

# For each type of layer whose attention is local, the attribute of the config that says how far it reaches.
_LOCAL_LAYER_SIZES = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


def build_varlen_inputs(boundaries: AttentionBoundaries, max_spans: int | None) -> dict[str, Any]:
    """Return the inputs by which flash attention's variable-length kernel keeps spans apart."""
    cu_seqlens = torch.from_numpy(boundaries.cu_seqlens(max_spans))
    max_length = int(boundaries.lengths.max())
    return {
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": max_length,
        "max_length_k": max_length,
    }


def build_attention_mask(
    boundaries: AttentionBoundaries, dtype: torch.dtype, *, is_causal: bool
) -> torch.Tensor:
    """Return a mask of shape (rows, 1, width, width): 0 where a token may attend, else very negative.

    It is additive because eager attention would add a boolean mask too, and so would leak.
    """
    span_numbers = torch.from_numpy(boundaries.span_numbers())
    is_hidden = span_numbers[:, None, :, None] != span_numbers[:, None, None, :]
    if is_causal:
        is_hidden |= torch.ones(is_hidden.shape[2:], dtype=torch.bool).triu(1)
    return _hide(torch.zeros(is_hidden.shape, dtype=dtype), is_hidden)


def has_4d_mask(batch: Any) -> bool:
    """Return whether a batch has a 4D attention mask, or one for each layer type."""
    mask = batch.get("attention_mask")
    return isinstance(mask, dict) or getattr(mask, "ndim", 0) == 4


def is_masked_language_model(model: Any) -> bool:
    """Return whether a model is, or wraps, one of transformers' masked language models."""
    return any(type(module).__name__.endswith("ForMaskedLM") for module in model.modules())


def find_model_config(model: Any) -> Any:
    """Return the configuration of a model or of the one that it wraps, or None if there is none."""
    return next((module.config for module in model.modules() if hasattr(module, "config")), None)


def is_causal_mask(mask: torch.Tensor) -> bool:
    """Return whether no token of a 4D mask attends to the token after it."""
    next_tokens = mask.diagonal(offset=1, dim1=-2, dim2=-1)
    is_visible = next_tokens if mask.dtype == torch.bool else next_tokens == 0
    return not is_visible.any()


def find_local_layers(config: Any, width: int) -> dict[str, int]:
    """Return the size of the window or chunk for each layer type that cannot see `width` tokens."""
    config = _get_text_config(config)
    sizes = {}
    for layer_type in _list_layer_types(config):
        size = getattr(config, _LOCAL_LAYER_SIZES.get(layer_type, ""), None)
        if size and size < width:
            sizes[layer_type] = size
    return sizes


def keep_local_attention(
    mask: torch.Tensor, positions: torch.Tensor | None, config: Any
) -> LayerMasks:
    """Return a 4D mask narrowed to what each layer of a model with this `config` sees of a lone span."""
    width = mask.shape[-1]
    sizes = find_local_layers(config, width)
    if not sizes:
        return mask
    masks = dict.fromkeys(_list_layer_types(_get_text_config(config)), mask)

    if "sliding_attention" in sizes:
        # A causal window counts the token itself. An encoder's reaches so many tokens to each side.
        first_hidden = sizes["sliding_attention"] + (0 if is_causal_mask(mask) else 1)
        is_far_ahead = mask.new_ones((width, width), dtype=torch.bool).triu(first_hidden)
        masks["sliding_attention"] = _hide(mask, is_far_ahead | is_far_ahead.T)
    if "chunked_attention" in sizes:
        if positions is None:
            raise DefragError(
                "The model has chunked attention, so a batch with a 4D mask needs position_ids "
                "too. Keep those that defrag's Collator makes."
            )
        chunks = positions // sizes["chunked_attention"]
        is_other_chunk = chunks[:, None, :, None] != chunks[:, None, None, :]
        masks["chunked_attention"] = _hide(mask, is_other_chunk)

    # Only models that mix several types of layer are sure to take a mask for each type.
    return masks if len(masks) > 1 else next(iter(masks.values()))


def _get_text_config(config: Any) -> Any:
    """Return the configuration of the language model, which a multimodal model keeps inside its own."""
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _list_layer_types(config: Any) -> list[str]:
    """Return a model's distinct layer types. One that lists none, as Mistral, has only one type."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types:
        return sorted(set(layer_types))
    for layer_type, attribute in _LOCAL_LAYER_SIZES.items():
        # A config keeps any key of its file, but the model reads only those that the class declares.
        if getattr(config, attribute, None) and _is_declared(type(config), attribute):
            return [layer_type]
    return ["full_attention"]


def _is_declared(config_class: type, attribute: str) -> bool:
    if hasattr(config_class, attribute):
        return True
    return attribute in inspect.signature(config_class).parameters


def _hide(mask: torch.Tensor, is_hidden: torch.Tensor) -> torch.Tensor:
    """Return a copy of an additive or a boolean mask that also forbids attention where `is_hidden`."""
    if mask.dtype == torch.bool:
        return mask & ~is_hidden
    return mask.masked_fill(is_hidden, torch.finfo(mask.dtype).min)
