"""Our attention, plugged into transformers' models.

A forward pass brings its own attention as the keyword `headway_attention`, which the model hands down to each layer.
Letters name dimensions: T tokens, Q query heads, H key heads, D a head's size.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "headway"


class Attention(Protocol):
    def __call__(
        self, layer: int, query_TQD: Tensor, key_THD: Tensor, value_THD: Tensor, scale: float, window: int | None, /
    ) -> Tensor:
        """Return the attended values, in the shape of the query."""


@dataclass(frozen=True)
class Sealed:
    """Handed a function, the compiler would compile each layer again for each kind of attention."""

    attention: Attention


# A compiled layer stops here and goes on afterwards, so it knows neither its number nor the pass, and all share it.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _plug(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    headway_attention: Sealed,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    # Under autocast, rotary embeddings leave queries and keys in float32.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    return headway_attention.attention(layer, query, key, value, scaling, sliding_window).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _plug)


def attention_bias(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to the score of a key that lies `distance` tokens before its query."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)
