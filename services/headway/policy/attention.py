"""Our attention, plugged into transformers' models.

A forward pass brings its own attention as the keyword `headway_attention`, which the model hands down to each layer.
Letters name dimensions: T tokens, Q query heads, H key heads, D a head's size.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from headway.policy.pack import Span

IMPLEMENTATION = "headway"


class Attention(Protocol):
    def __call__(
        self, layer: int, query_QTD: Tensor, key_HTD: Tensor, value_HTD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Return the attended values, shaped [T, Q, D]."""


def _plug(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    headway_attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    # Under autocast, rotary embeddings leave queries and keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    attended = headway_attention(layer, query.squeeze(0), key.squeeze(0), value.squeeze(0), scaling, sliding_window)
    return attended.unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _plug)


class TreeAttention:
    """Attention within a pack. Each span reads only its own context, so the cost is that of the real pairs."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(
        self, layer: int, query_QTD: Tensor, key_HTD: Tensor, value_HTD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # One split has one backward pass; a slice for each span would fill a whole row of zeros for each.
        lengths = [span.length for span in self._spans]
        queries, keys, values = (row.unsqueeze(0).split(lengths, dim=2) for row in (query_QTD, key_HTD, value_HTD))
        attended = []
        for index, span in enumerate(self._spans):
            if span.length:
                seen = (*span.context, index)
                key, value = (torch.cat([parts[each] for each in seen], dim=2) for parts in (keys, values))
                attended.append(self._attend(queries[index], key, value, scale, window).squeeze(0).transpose(0, 1))
        return torch.cat(attended)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        length, seen = query.shape[2], key.shape[2]
        context = seen - length
        if context <= length and (window is None or window >= seen):
            # Blank queries for a short context cost less than a mask, which would grow with the square of the span.
            query = pad(query, (0, 0, context, 0)) if context else query
            attended = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
            return attended[:, :, context:]
        # The heads that share a key head are laid end to end, because not every kernel takes both a mask and GQA.
        sharing = query.shape[1] // key.shape[1]
        if (length, seen, window) not in self._masks:
            positions = torch.arange(seen, device=query.device)
            mask = attention_bias(positions[-length:, None] - positions, window, query.dtype)
            # CUDA's kernel would copy a mask whose rows are not aligned, and keep a copy for every layer.
            self._masks[length, seen, window] = pad(mask, (0, -seen % 16)).repeat(sharing, 1)[:, :seen]
        folded = query.reshape(1, key.shape[1], sharing * length, -1)
        attended = scaled_dot_product_attention(folded, key, value, self._masks[length, seen, window], scale=scale)
        return attended.reshape(query.shape)


def attention_bias(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to the score of a key that lies `distance` tokens before its query."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)
