"""Keys and values in pages of a fixed size.

Letters name dimensions: T tokens, N pages, H key heads, P a page's tokens, D a head's size.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class Chain:
    """The pages that hold the tokens from position `start` on."""

    start: int
    length: int = 0
    pages: list[int] = field(default_factory=list)


class PagePool:
    """The pages in use are always the first ones, so attention can read them all as one tensor, with no gather."""

    def __init__(self, page_tokens: int, dtype: torch.dtype) -> None:
        self.page_tokens = page_tokens
        self.dtype = dtype
        self.owners: list[tuple[Chain, int]] = []
        """For each page in use, its chain and its place in that chain."""
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, chain: Chain, tokens: int) -> list[int]:
        """Make room for more tokens, and return their slots."""
        size, before = self.page_tokens, chain.length
        chain.length += tokens
        while len(chain.pages) * size < chain.length:
            self.owners.append((chain, len(chain.pages)))
            chain.pages.append(len(self.owners) - 1)
        return [chain.pages[token // size] * size + token % size for token in range(before, chain.length)]

    def free(self, chains: list[Chain]) -> None:
        """Free the chains' pages, and move the last pages in use into the holes."""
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

    def write(self, layer: int, slots_T: Tensor, key_HTD: Tensor, value_HTD: Tensor) -> None:
        pages_T, offsets_T = slots_T // self.page_tokens, slots_T % self.page_tokens
        for stored_NHPD, new_HTD in zip(self._with_room(layer, key_HTD), (key_HTD, value_HTD), strict=True):
            stored_NHPD[pages_T, :, offsets_T] = new_HTD.transpose(0, 1).to(self.dtype)

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        keys_NHPD, values_NHPD = self._layers[layer]
        return keys_NHPD[: len(self.owners)], values_NHPD[: len(self.owners)]

    def _with_room(self, layer: int, like_HTD: Tensor) -> tuple[Tensor, Tensor]:
        old = self._layers.get(layer)
        if old is None or len(old[0]) < len(self.owners):
            # Zeros, because an unused slot still meets a weight of zero, and zero times NaN is NaN.
            shape = (len(self.owners) * 3 // 2, like_HTD.shape[0], self.page_tokens, like_HTD.shape[2])
            self._layers[layer] = (
                like_HTD.new_zeros(shape, dtype=self.dtype),
                like_HTD.new_zeros(shape, dtype=self.dtype),
            )
            for grown, kept in zip(self._layers[layer], old or (), strict=False):
                grown[: len(kept)] = kept
        return self._layers[layer]
