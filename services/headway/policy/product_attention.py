"""Masked attention as plain matrix products, for a CPU that has bfloat16.

torch's fused kernel multiplies through MKL, which gains nothing from the format on most cores; a product by itself goes
to oneDNN. Letters name dimensions: H heads, L queries, S keys, D a head's size.
"""

from typing import Any

import torch
from torch import Tensor


def product_attention(query_1HLD: Tensor, key_1HSD: Tensor, value_1HSD: Tensor, mask_LS: Tensor, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, and like it, keeping no scores for the backward pass."""
    attended: Tensor = _Attention.apply(query_1HLD[0], key_1HSD[0], value_1HSD[0], mask_LS, scale)  # type: ignore[no-untyped-call]
    return attended[None]


def _weights(query_HLD: Tensor, key_HSD: Tensor, mask_LS: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(mask_LS, query_HLD, key_HSD.mT, alpha=scale).softmax(-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        return _weights(query, key, mask, scale) @ value

    @staticmethod
    def backward(ctx: Any, by_result: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        weights = _weights(query, key, mask, ctx.scale)
        by_scores = torch._softmax_backward_data(by_result @ value.mT, weights, -1, weights.dtype)
        by_query, by_key = (by_scores @ key).mul_(ctx.scale), (by_scores.mT @ query).mul_(ctx.scale)
        return by_query, by_key, weights.mT @ by_result, None, None
