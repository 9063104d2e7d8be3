"""A decode step on torch's own kernels, in a fixed number of tensor operations whatever the batch holds.

Each page is scored against the queries that read it, and the parts are merged by one softmax for each query. A prompt's
page is read once for its whole group. Letters name dimensions: S sequences, N pages, R a page's readers, H key heads,
G query heads for each key head, P a page's tokens, D a head's size.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from headway.policy.attention import attention_bias
from headway.policy.head import LOG2_E
from headway.policy.module import Policy
from headway.rollout.engines.paged import Team
from headway.rollout.engines.pages import Chain, CompactPool


class EagerStep:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.prompts, self.answers = CompactPool(64, policy.hardware.dtype), CompactPool(32, policy.hardware.dtype)

    def hidden_states(self, ids_S: Tensor, teams: Sequence[Team]) -> Tensor:
        rows = {chain: row for row, chain in enumerate(chain for _, answers in teams for chain in answers)}
        lasts = [(self.answers.last_slot(chain), chain.start + chain.length - 1) for chain in rows]
        slots_S, positions_S = torch.tensor(lasts, device=ids_S.device).T
        readings = [
            Reading(self.prompts, {prompt: [rows[each] for each in answers] for prompt, answers in teams}, positions_S),
            Reading(self.answers, {chain: [row] for chain, row in rows.items()}, positions_S),
        ]

        def attention(
            layer: int, query_SQD: Tensor, key_SHD: Tensor, value_SHD: Tensor, scale: float, window: int | None
        ) -> Tensor:
            self.answers.write(layer, slots_S, key_SHD, value_SHD)
            query_SHGD = query_SQD.unflatten(1, (key_SHD.shape[1], -1)).float() * (scale * LOG2_E)
            return _attend(readings, layer, query_SHGD, window).flatten(1, 2).to(value_SHD.dtype)

        return self._policy.hidden_states(ids_S, positions_S, attention)


class Reading:
    """Which rows of this decode step read which pages of one pool."""

    def __init__(self, pool: CompactPool, readers: Mapping[Chain, Sequence[int]], positions_S: Tensor) -> None:
        self.pool = pool
        device, size = positions_S.device, pool.page_tokens
        widest = max(map(len, readers.values()))
        filled = {chain: [*rows, *[-1] * (widest - len(rows))] for chain, rows in readers.items()}
        rows_NR = torch.tensor([filled[chain] for chain, _ in pool.owners], device=device)
        bounds = [(chain.start + place * size, chain.start + chain.length) for chain, place in pool.owners]
        first_N11, end_N11 = torch.tensor(bounds, device=device).T[..., None, None]
        key_positions_N1P = first_N11 + torch.arange(size, device=device)
        # A missing reader stands in as row 0, with every key hidden, so it adds nothing to that row.
        self.rows_NR = rows_NR.clamp(min=0)
        distance_NRP = positions_S[self.rows_NR, None] - key_positions_N1P
        self._distance_NRP = distance_NRP.masked_fill((rows_NR < 0)[..., None] | (key_positions_N1P >= end_N11), -1)
        self._biases: dict[int | None, Tensor] = {}

    def scores(self, layer: int, query_SHGD: Tensor, window: int | None) -> Tensor:
        """Shaped [N, H, R, G, P]."""
        if window not in self._biases:
            self._biases[window] = attention_bias(self._distance_NRP, window, torch.float32)[:, None, :, None]
        query_NHRGD = self.spread(query_SHGD)
        scores = query_NHRGD.flatten(2, 3) @ self.pool.read(layer)[0].transpose(2, 3)
        return scores.view(*query_NHRGD.shape[:4], -1).add_(self._biases[window])

    def spread(self, per_row_SH: Tensor) -> Tensor:
        """From [S, H, ...] to [N, H, R, ...]."""
        gathered = per_row_SH.index_select(0, self.rows_NR.flatten())
        return gathered.view(*self.rows_NR.shape, *per_row_SH.shape[1:]).transpose(1, 2)


def _by_reader(per_page_NHR: Tensor) -> Tensor:
    """From [N, H, R, ...] to [N * R, H, ...]."""
    return per_page_NHR.transpose(1, 2).flatten(0, 1)


def _attend(readings: Sequence[Reading], layer: int, query_SHGD: Tensor, window: int | None) -> Tensor:
    """The query is in float32, and already scaled, to base 2. The result has its shape."""
    all_scores = [reading.scores(layer, query_SHGD, window) for reading in readings]
    top_SHG = query_SHGD.new_full(query_SHGD.shape[:3], -torch.inf)
    for reading, scores in zip(readings, all_scores, strict=True):
        page_tops = _by_reader(scores.amax(-1))
        top_SHG.scatter_reduce_(0, reading.rows_NR.view(-1, 1, 1).expand_as(page_tops), page_tops, "amax")

    total_SHG, attended_SHGD = torch.zeros_like(top_SHG), torch.zeros_like(query_SHGD)
    for reading, scores in zip(readings, all_scores, strict=True):
        weights = scores.sub_(reading.spread(top_SHG)[..., None]).exp2_()
        values_NHPD, rows = reading.pool.read(layer)[1], reading.rows_NR.flatten()
        parts = (weights.flatten(2, 3).to(values_NHPD.dtype) @ values_NHPD).unflatten(2, weights.shape[2:4])
        total_SHG.index_add_(0, rows, _by_reader(weights.sum(-1)))
        attended_SHGD.index_add_(0, rows, _by_reader(parts).float())
    return attended_SHGD.div_(total_SHG[..., None])
