from itertools import pairwise

import pytest
from support import tiny_model


@pytest.fixture
def flash_model(monkeypatch):
    """Return a model on transformers' flash-attention path, with its two GPU kernels written in torch."""
    import torch
    from transformers import modeling_flash_attention_utils as flash

    def dense(q, k, v, causal, softmax_scale=None):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=causal, scale=softmax_scale).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, softmax_scale=None):
        parts = (slice(a, b) for a, b in pairwise(cu_seqlens_q.tolist()))
        return torch.cat(
            [dense(q[None, p], k[None, p], v[None, p], causal, softmax_scale)[0] for p in parts]
        )

    kernels = dense, varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    model = tiny_model()
    model.config._attn_implementation = "flash_attention_2"
    return model
