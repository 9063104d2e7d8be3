"""Attention within a tree as Triton kernels: one launch forward and two back, over the tiles that are seen at all.

Letters name dimensions: T tokens, Q query heads, H key heads, D a head's size.
"""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.policy.hardware import Hardware
from headway.policy.tiles import HIDDEN, absorb, load_rows, padded, product, store_rows, tokens_in_a_tile
from headway.policy.tree import Tree

_LOG2_E = tl.constexpr(math.log2(math.e))


class KernelAttention:
    def __init__(self, tree: Tree, hardware: Hardware) -> None:
        self._tree = tree
        self._hardware = hardware
        self._positions, self._ends = (
            hardware.upload(each.astype(np.int32)) for each in (tree.positions_T, tree.ends_T)
        )
        self._tiles: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, layer: int, query_TQD: Tensor, key_THD: Tensor, value_THD: Tensor, scale: float, window: int | None
    ) -> Tensor:
        (tokens, query_heads, size), key_heads = query_TQD.shape, key_THD.shape[1]
        tile = tokens_in_a_tile(size, query_TQD.itemsize)
        if tile not in self._tiles:
            self._tiles[tile] = self._tiles_seen(tile)
        layout = {"positions": self._positions, "ends": self._ends, "tokens": tokens, "scale": scale}
        layout |= {"Q": query_heads, "H": key_heads, "D": size, "WIDTH": padded(size), "TILE": tile}
        layout |= {"WINDOW": window or 0, "num_stages": 2}
        inputs = (each.contiguous() for each in (query_TQD, key_THD, value_THD))
        attended: Tensor = _Attend.apply(*inputs, self._tiles[tile], layout)  # type: ignore[no-untyped-call]
        return attended

    def _tiles_seen(self, tile: int) -> tuple[Tensor, Tensor]:
        """The key tiles that each query tile sees, one list after another, and the bounds of those lists."""
        starts = np.arange(0, len(self._tree), tile)
        seen = np.tril(np.maximum.reduceat(self._tree.ends_T, starts) > starts[:, None])
        lists, bounds = np.nonzero(seen)[1], np.append(0, seen.sum(1).cumsum())
        return self._hardware.upload(lists.astype(np.int32)), self._hardware.upload(bounds.astype(np.int32))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: tuple[Tensor, Tensor], layout: dict[str, Any]
    ) -> Tensor:
        attended, log_totals = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.tiles, ctx.layout, ctx.count = tiles, layout, len(tiles[1]) - 1
        _forward[ctx.count, layout["Q"]](query, key, value, attended, log_totals, *tiles, **layout)
        ctx.save_for_backward(query, key, value, attended, log_totals)
        return attended

    @staticmethod
    def backward(ctx: Any, by_attended: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, attended, log_totals = ctx.saved_tensors
        by_query, by_key, by_value, means = map(torch.empty_like, (query, key, value, log_totals))
        given = query, key, value, by_attended.contiguous(), log_totals, means
        _back_to_queries[ctx.count, ctx.layout["Q"]](*given, attended, by_query, *ctx.tiles, **ctx.layout)
        _back_to_keys[ctx.count, ctx.layout["H"]](*given, by_key, by_value, **ctx.layout)
        return by_query, by_key, by_value, None, None


@triton.jit
def _masked(
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """One of `queries` and `keys` is a row of places, and the other a column."""
    seen = (keys <= queries) & (queries < tl.load(ends + keys, keys < tokens, 0))
    if WINDOW:
        seen &= tl.load(positions + queries, queries < tokens, 0) - tl.load(positions + keys, keys < tokens, 0) < WINDOW
    return tl.where(seen, scores * _LOG2_E, HIDDEN)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, attended: tl.tensor, log_totals: tl.tensor, lists: tl.tensor,
    bounds: tl.tensor, positions: tl.tensor, ends: tl.tensor, tokens: tl.tensor, scale: tl.tensor, Q: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    tile, head = tl.program_id(0), tl.program_id(1)
    queries = tile * TILE + tl.arange(0, TILE)
    rows, real = queries * Q + head, queries < tokens
    query_tile = load_rows(query, rows, real, D, WIDTH)
    top, total = tl.full([TILE], HIDDEN, tl.float32), tl.zeros([TILE], tl.float32)
    summed = tl.zeros([TILE, WIDTH], tl.float32)
    for entry in range(tl.load(bounds + tile), tl.load(bounds + tile + 1)):
        keys = tl.load(lists + entry) * TILE + tl.arange(0, TILE)
        key_rows = keys * H + head // (Q // H)
        scores = product(query_tile, tl.trans(load_rows(key, key_rows, keys < tokens, D, WIDTH))) * scale
        scores = _masked(scores, queries[:, None], keys[None, :], positions, ends, tokens, WINDOW)
        top, total, summed = absorb(scores, load_rows(value, key_rows, keys < tokens, D, WIDTH), top, total, summed)
    store_rows(attended, rows, real, summed / total[:, None], D, WIDTH)
    tl.store(log_totals + rows, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["tokens"])
def _back_to_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, by_attended: tl.tensor, log_totals: tl.tensor, means: tl.tensor,
    attended: tl.tensor, by_query: tl.tensor, lists: tl.tensor, bounds: tl.tensor, positions: tl.tensor,
    ends: tl.tensor, tokens: tl.tensor, scale: tl.tensor, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """It also leaves `means`: for each query, the weighted mean of the gradient by its weights."""
    tile, head = tl.program_id(0), tl.program_id(1)
    queries = tile * TILE + tl.arange(0, TILE)
    rows, real = queries * Q + head, queries < tokens
    query_tile, by_tile = load_rows(query, rows, real, D, WIDTH), load_rows(by_attended, rows, real, D, WIDTH)
    mean = tl.sum(by_tile.to(tl.float32) * load_rows(attended, rows, real, D, WIDTH).to(tl.float32), 1)
    tl.store(means + rows, mean, real)
    log_total, summed = tl.load(log_totals + rows, real, 0.0), tl.zeros([TILE, WIDTH], tl.float32)
    for entry in range(tl.load(bounds + tile), tl.load(bounds + tile + 1)):
        keys = tl.load(lists + entry) * TILE + tl.arange(0, TILE)
        key_rows = keys * H + head // (Q // H)
        key_tile = load_rows(key, key_rows, keys < tokens, D, WIDTH)
        scores = product(query_tile, tl.trans(key_tile)) * scale
        scores = _masked(scores, queries[:, None], keys[None, :], positions, ends, tokens, WINDOW)
        by_weights = product(by_tile, tl.trans(load_rows(value, key_rows, keys < tokens, D, WIDTH)))
        summed += product(tl.exp2(scores - log_total[:, None]) * (by_weights - mean[:, None]), key_tile)
    store_rows(by_query, rows, real, summed * scale, D, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _back_to_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, by_attended: tl.tensor, log_totals: tl.tensor, means: tl.tensor,
    by_key: tl.tensor, by_value: tl.tensor, positions: tl.tensor, ends: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """The queries that see a tile of keys are one stretch of the row, so this needs no list."""
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    keys = first + tl.arange(0, TILE)
    key_rows, real = keys * H + head, keys < tokens
    key_tile, value_tile = load_rows(key, key_rows, real, D, WIDTH), load_rows(value, key_rows, real, D, WIDTH)
    for_keys, for_values = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    end = tl.max(tl.load(ends + keys, real, 0), 0)
    for sharer in range(Q // H):
        for start in range(first, end, TILE):
            queries = start + tl.arange(0, TILE)
            rows, asking = queries * Q + head * (Q // H) + sharer, queries < tokens
            query_tile = load_rows(query, rows, asking, D, WIDTH)
            by_tile = load_rows(by_attended, rows, asking, D, WIDTH)
            scores = product(key_tile, tl.trans(query_tile)) * scale
            scores = _masked(scores, queries[None, :], keys[:, None], positions, ends, tokens, WINDOW)
            weights = tl.exp2(scores - tl.load(log_totals + rows, asking, 0.0)[None, :])
            for_values += product(weights, by_tile)
            by_weights = product(value_tile, tl.trans(by_tile))
            for_keys += product(weights * (by_weights - tl.load(means + rows, asking, 0.0)[None, :]), query_tile)
    store_rows(by_key, key_rows, real, for_keys * scale, D, WIDTH)
    store_rows(by_value, key_rows, real, for_values, D, WIDTH)
