"""Attention within a tree, on torch's own kernels: the row is cut into blocks, and each reads only what it can see.

Letters name dimensions: T tokens, Q query heads, H key heads, D a head's size, L a block's tokens, S those it sees.
"""

import numpy as np
import torch
from torch import Tensor

from headway.policy.attention import Attention, attention_bias
from headway.policy.hardware import Hardware
from headway.policy.product_attention import masked_attention
from headway.policy.tree import Tree

_LEAST_BLOCK = {"cpu": 96, "cuda": 512}
CONTEXT_COPIES = 6
"""A block keeps a copy of its context, so it is made long enough for that to come to this many keys a token."""
_KEYS_IN_STEPS_OF = 32
"""oneDNN builds a kernel for each new shape, and CUDA's would copy a mask whose rows are not aligned."""


def tree_attention(tree: Tree, hardware: Hardware) -> Attention:
    if hardware.kernels:
        from headway.policy.tree_kernel import KernelAttention  # Only a GPU's torch comes with Triton.

        return KernelAttention(tree, hardware)
    return BlockAttention(tree, hardware)


class BlockAttention:
    def __init__(self, tree: Tree, hardware: Hardware) -> None:
        self._blocks, seen, start = [], [], 0
        while start < len(tree):
            context = tree.ancestors(start)
            stop = min(len(tree), start + max(_LEAST_BLOCK[hardware.device.type], len(context) // CONTEXT_COPIES))
            self._blocks.append(range(start, stop))
            filling = np.zeros(-(len(context) + stop - start) % _KEYS_IN_STEPS_OF, np.int64)
            seen.append(np.concatenate([context, np.arange(start, stop), filling]))
            start = stop
        self._seen, self._seen_counts = hardware.upload(np.concatenate(seen)), [len(each) for each in seen]
        self._positions_T, self._ends_T = hardware.upload(np.stack([tree.positions_T, tree.ends_T]))
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(
        self, layer: int, query_TQD: Tensor, key_THD: Tensor, value_THD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        heads, sharing = key_THD.shape[1], query_TQD.shape[1] // key_THD.shape[1]
        if window not in self._masks:
            parts = zip(self._blocks, self._seen.split(self._seen_counts), strict=True)
            self._masks[window] = [self._mask(block, seen, window, sharing, key_THD.dtype) for block, seen in parts]
        # The heads that share a key head stand as more queries, because not every kernel takes both a mask and GQA.
        folded = query_TQD.unflatten(1, (heads, sharing)).transpose(1, 2).flatten(0, 1)
        # One split has one backward pass; a slice for each block would fill a whole row of zeros for each.
        queries = _by_head(folded).split([len(block) * sharing for block in self._blocks], 2)
        keys, values = (
            _by_head(each.index_select(0, self._seen)).split(self._seen_counts, 2) for each in (key_THD, value_THD)
        )
        attended = [
            masked_attention(*block, scale).squeeze(0).transpose(0, 1)
            for block in zip(queries, keys, values, self._masks[window], strict=True)
        ]
        return torch.unflatten(torch.cat(attended), 0, (-1, sharing)).transpose(1, 2).flatten(1, 2)

    def _mask(self, block: range, seen_S: Tensor, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        places_L1 = torch.arange(block.start * sharing, block.stop * sharing, device=seen_S.device)[:, None] // sharing
        distance_LS = self._positions_T[places_L1] - self._positions_T[seen_S]
        distance_LS.masked_fill_((places_L1 < seen_S) | (places_L1 >= self._ends_T[seen_S]), -1)
        distance_LS[:, 1:].masked_fill_(seen_S[1:] == 0, -1)  # Places rise, so a later zero is filling.
        return attention_bias(distance_LS, window, dtype)


def _by_head(per_token: Tensor) -> Tensor:
    return per_token.transpose(0, 1).unsqueeze(0)
