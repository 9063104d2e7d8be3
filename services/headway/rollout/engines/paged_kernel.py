"""Decode attention over pages, as Triton kernels.

One launch reads the prompts, each once for a team of its answers, and one reads the answers' own pages. Both may cut
a chain into splits, so that a few long sequences still fill the GPU. A third merges the parts.
Letters name dimensions: S sequences, Q query heads, H key heads, D a head's size, N pages, P a page's tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headway.policy.head import LOG2_E
from headway.policy.tiles import HIDDEN, absorb, load_rows, padded, product, store_rows

_PROGRAMS_THAT_FILL_A_GPU = 1024


class Reads(NamedTuple):
    """What each row reads of one kind of chain."""

    readers_S: Tensor
    """How many rows, from this one on, read with it. Zero for a row that another reads for."""
    first_pages_S: Tensor
    """Where its chain begins in the list of pages."""
    lengths_S: Tensor
    distances_S: Tensor
    """How far before the query the chain's first token lies."""


def team_size(sharing: int) -> int:
    """How many answers read a prompt together, when `sharing` query heads have one key head."""
    return max(1, min(16, 64 // sharing))


def write_pages(cache_2NHPD: Tensor, slots_T: Tensor, key_THD: Tensor, value_THD: Tensor) -> None:
    heads, page, size = cache_2NHPD.shape[2:]
    given = key_THD.contiguous(), value_THD.contiguous(), slots_T
    _write[(len(slots_T),)](*given, *cache_2NHPD, heads, page, size, padded(heads), padded(size))


def paged_attention(
    query_SQD: Tensor, cache_2NHPD: Tensor, pages: Tensor, prompts: Reads, own: Reads, scale: float, window: int | None
) -> Tensor:
    (rows, query_heads, size), (heads, page) = query_SQD.shape, cache_2NHPD.shape[2:4]
    sharing = query_heads // heads
    splits = [min(8, max(1, _PROGRAMS_THAT_FILL_A_GPU // (heads * reads))) for reads in (-(-rows // 8), rows)]
    parts = query_SQD.new_empty((rows, query_heads, sum(splits), size), dtype=torch.float32)
    log_totals, query_SQD = parts.new_empty(parts.shape[:3]), query_SQD.contiguous()
    shape = {"Q": query_heads, "H": heads, "P": page, "D": size, "WIDTH": padded(size), "WINDOW": window or 0}
    for reads, readers, count, first in ((prompts, team_size(sharing), splits[0], 0), (own, 1, splits[1], splits[0])):
        given = query_SQD, *cache_2NHPD, pages, *reads, parts, log_totals, first, sum(splits), scale * LOG2_E
        _read[rows, heads, count](*given, **shape, ROWS=padded(readers * sharing), num_stages=2)
    attended_SQD = torch.empty_like(query_SQD)
    _merge[(rows * query_heads,)](parts, log_totals, attended_SQD, sum(splits), size, padded(size), num_warps=1)
    return attended_SQD


@triton.jit
def _write(
    key: tl.tensor, value: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor, H: tl.constexpr,
    P: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, heads = tl.program_id(0), tl.arange(0, HEADS)
    slot, real = tl.load(slots + token), heads < H
    rows = (slot // P * H + heads) * P + slot % P
    store_rows(keys, rows, real, load_rows(key, token * H + heads, real, D, WIDTH), D, WIDTH)
    store_rows(values, rows, real, load_rows(value, token * H + heads, real, D, WIDTH), D, WIDTH)


@triton.jit(do_not_specialize=["first_part", "all_parts"])
def _read(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, pages: tl.tensor, readers: tl.tensor, first_pages: tl.tensor,
    lengths: tl.tensor, distances: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, first_part: tl.tensor,
    all_parts: tl.tensor, scale: tl.tensor, Q: tl.constexpr, H: tl.constexpr, P: tl.constexpr, D: tl.constexpr,
    WIDTH: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A team's answers have the same length, so one mask serves all their queries."""
    leader, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(readers + leader)
    if count > 0:
        member, sharer = tl.arange(0, ROWS) // (Q // H), tl.arange(0, ROWS) % (Q // H)
        rows, real = (leader + member) * Q + head * (Q // H) + sharer, member < count
        query_tile = load_rows(query, rows, real, D, WIDTH)
        chain, length, oldest = pages + tl.load(first_pages + leader), tl.load(lengths + leader), 0
        if WINDOW:
            oldest = tl.maximum(0, tl.load(distances + leader) - WINDOW + 1)
        top, total = tl.full([ROWS], HIDDEN, tl.float32), tl.zeros([ROWS], tl.float32)
        summed = tl.zeros([ROWS, WIDTH], tl.float32)
        for place in range(oldest // P + split, tl.cdiv(length, P), tl.num_programs(2)):
            tokens = place * P + tl.arange(0, P)
            key_rows = (tl.load(chain + place) * H + head) * P + tl.arange(0, P)
            seen = (tokens >= oldest) & (tokens < length)
            scores = product(query_tile, tl.trans(load_rows(keys, key_rows, seen, D, WIDTH))) * scale
            scores = tl.where(seen[None, :], scores, HIDDEN)
            top, total, summed = absorb(scores, load_rows(values, key_rows, seen, D, WIDTH), top, total, summed)
        # A split that saw nothing is left with a hidden score, so it gets no weight in the merge.
        total, part = tl.maximum(total, 1.0), rows * all_parts + first_part + split
        store_rows(parts, part, real, summed / total[:, None], D, WIDTH)
        tl.store(log_totals + part, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["all_parts"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    attended: tl.tensor,
    all_parts: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    own, real = row * all_parts + tl.arange(0, 16), tl.arange(0, 16) < all_parts
    scores = tl.load(log_totals + own, real, HIDDEN)
    weights = tl.exp2(scores - tl.max(scores, 0))
    merged = tl.sum(weights[:, None] * load_rows(parts, own, real, D, WIDTH), 0) / tl.sum(weights, 0)
    tl.store(attended + row * D + columns, merged, columns < D)
