"""Keys and values in pages of a fixed size.

Letters name dimensions: T tokens, N pages, H key heads, P a page's tokens, D a head's size.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headway.policy.tree import Indices


@dataclass(eq=False)
class Chain:
    """The pages that hold the tokens from position `start` on."""

    start: int
    length: int = 0
    pages: list[int] = field(default_factory=list)


class Pool(ABC):
    """A slot is a token's place in the pool, counted through all its pages."""

    page_tokens: int

    def room_for(self, tokens: int) -> int:
        return tokens + -tokens % self.page_tokens

    def extend(self, chain: Chain, tokens: int) -> None:
        chain.length += tokens
        while len(chain.pages) * self.page_tokens < chain.length:
            chain.pages.append(self._take_page(chain))

    def slots(self, chain: Chain) -> Indices:
        firsts_N1 = np.array(chain.pages, np.int64)[:, None] * self.page_tokens
        return (firsts_N1 + np.arange(self.page_tokens)).ravel()[: chain.length]

    def last_slot(self, chain: Chain) -> int:
        return chain.pages[-1] * self.page_tokens + (chain.length - 1) % self.page_tokens

    @abstractmethod
    def free(self, chains: list[Chain]) -> None: ...

    @abstractmethod
    def write(self, layer: int, slots_T: Tensor, key_THD: Tensor, value_THD: Tensor) -> None: ...

    @abstractmethod
    def _take_page(self, chain: Chain) -> int: ...


class CompactPool(Pool):
    """The pages in use are always the first ones, so attention can read them all as one tensor, with no gather.

    Keys are in float32, and so their scores: bfloat16 would round those of some models by several units.
    """

    def __init__(self, page_tokens: int, value_dtype: torch.dtype) -> None:
        self.page_tokens = page_tokens
        self._value_dtype = value_dtype
        self.owners: list[tuple[Chain, int]] = []
        """For each page in use, its chain and its place in that chain."""
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def free(self, chains: list[Chain]) -> None:
        """The last pages in use move into the holes."""
        freed = {page for chain in chains for page in chain.pages}
        used = len(self.owners) - len(freed)
        holes = [page for page in freed if page < used]
        movers = [page for page in range(used, len(self.owners)) if page not in freed]
        for hole, mover in zip(holes, movers, strict=True):
            chain, place = self.owners[hole] = self.owners[mover]
            chain.pages[place] = hole
        del self.owners[used:]
        if holes:
            tensors = [tensor for pair in self._layers.values() for tensor in pair]
            into, out_of = torch.tensor([holes, movers], device=tensors[0].device)
            for tensor in tensors:
                tensor.index_copy_(0, into, tensor.index_select(0, out_of))

    def write(self, layer: int, slots_T: Tensor, key_THD: Tensor, value_THD: Tensor) -> None:
        pages_T, offsets_T = slots_T // self.page_tokens, slots_T % self.page_tokens
        for stored_NHPD, new_THD in zip(self._with_room(layer, key_THD), (key_THD, value_THD), strict=True):
            stored_NHPD[pages_T, :, offsets_T] = new_THD.to(stored_NHPD.dtype)

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        keys_NHPD, values_NHPD = self._layers[layer]
        return keys_NHPD[: len(self.owners)], values_NHPD[: len(self.owners)]

    def _take_page(self, chain: Chain) -> int:
        self.owners.append((chain, len(chain.pages)))
        return len(self.owners) - 1

    def _with_room(self, layer: int, like_THD: Tensor) -> tuple[Tensor, Tensor]:
        old = self._layers.get(layer)
        if old is None or len(old[0]) < len(self.owners):
            # Zeros, because an unused slot still meets a weight of zero, and zero times NaN is NaN.
            pages, (_, heads, size) = len(self.owners) * 3 // 2, like_THD.shape
            self._layers[layer] = (
                like_THD.new_zeros(pages, heads, size, self.page_tokens, dtype=torch.float32).mT,  # As they are read.
                like_THD.new_zeros(pages, heads, self.page_tokens, size, dtype=self._value_dtype),
            )
            for grown, kept in zip(self._layers[layer], old or (), strict=False):
                grown[: len(kept)] = kept
        return self._layers[layer]
