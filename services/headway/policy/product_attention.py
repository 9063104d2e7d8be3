"""Masked attention as plain matrix products, for an x86 CPU that computes in bfloat16.

torch's fused kernel multiplies through MKL, which gains nothing from the format on most cores; a product by itself goes
to oneDNN. Letters name dimensions: H heads, L queries, S keys, D a head's size.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headway.policy.onednn import can_pack

_MOST_SCORES = 1 << 25
"""Products hold all of a call's scores at once, and the fused kernel only a few."""


def masked_attention(query_1HLD: Tensor, key_1HSD: Tensor, value_1HSD: Tensor, mask_LS: Tensor, scale: float) -> Tensor:
    """On any device, by the faster way. Neither keeps scores for the backward pass."""
    if key_1HSD.dtype != torch.bfloat16 or not can_pack(key_1HSD) or key_1HSD.shape[1] * mask_LS.numel() > _MOST_SCORES:
        return scaled_dot_product_attention(query_1HLD, key_1HSD, value_1HSD, mask_LS, scale=scale)
    attended: Tensor = _Attention.apply(query_1HLD[0], key_1HSD[0], value_1HSD[0], mask_LS, scale)  # type: ignore[no-untyped-call]
    return attended[None]


def _weights(query_HLD: Tensor, key_HSD: Tensor, mask_LS: Tensor, top_HL1: Tensor, scale: float) -> Tensor:
    """Qwen2's scores run to thousands, which bfloat16 would round by several units. So the top comes off first."""
    return (mask_LS - top_HL1).baddbmm_(query_HLD, key_HSD.mT, alpha=scale).softmax(-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        top = torch.baddbmm(mask, query, key.mT, alpha=scale).amax(-1, keepdim=True)
        ctx.save_for_backward(query, key, value, mask, top)
        ctx.scale = scale
        return _weights(query, key, mask, top, scale) @ value

    @staticmethod
    def backward(ctx: Any, by_result: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, top = ctx.saved_tensors
        weights = _weights(query, key, mask, top, ctx.scale)
        by_scores = torch._softmax_backward_data(by_result @ value.mT, weights, -1, weights.dtype)
        by_query, by_key = (by_scores @ key).mul_(ctx.scale), (by_scores.mT @ query).mul_(ctx.scale)
        return by_query, by_key, weights.mT @ by_result, None, None
