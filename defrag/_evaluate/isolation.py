"""Check that a model keeps attention spans apart when positions restart."""

from typing import Any

from .._core.errors import DefragError, require

_SPAN = 12
_TOLERANCE = 0.1  # of the change that full attention to the neighbour would make


def check_isolation(model: Any, *, mask: bool = False) -> None:
    """Raise DefragError unless a transformers causal model isolates packed attention spans.

    It is given restarting `position_ids` and no cache, and with `mask` a 4D mask too, as the
    collator would give them. A span's logits must then be those that it has alone.
    """
    torch = require("torch", "torch")
    embeddings = model.get_input_embeddings().weight
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(len(embeddings), (1, 2 * _SPAN), generator=generator).to(embeddings.device)
    places = torch.arange(2 * _SPAN, device=ids.device)
    packed = {"position_ids": (places % _SPAN)[None]}
    if mask:
        sees = (places[:, None] >= places) & (places[:, None] // _SPAN == places // _SPAN)
        blocked = torch.finfo(embeddings.dtype).min
        packed["attention_mask"] = torch.where(sees, 0, blocked).to(embeddings.dtype)[None, None]

    def second_span(input_ids: Any, **inputs: Any) -> Any:
        return model(input_ids=input_ids, use_cache=False, **inputs).logits[0, -_SPAN:].float()

    name, was_training = type(model).__name__, model.training
    model.eval()
    try:
        with torch.no_grad():
            alone = second_span(ids[:, _SPAN:])
            exposed, isolated = second_span(ids), second_span(ids, **packed)
    except (TypeError, ValueError) as error:
        raise DefragError(f"{name} does not take packed attention spans: {error}") from error
    finally:
        model.train(was_training)
    if not (isolated - alone).abs().max() <= _TOLERANCE * (exposed - alone).abs().max():
        raise DefragError(
            f"{name} does not isolate attention spans: a span's logits depend on its neighbour. "
            "With this model, only attention across the whole chunk is what it seems."
        )
