"""The output head, a stretch of the vocabulary at a time, so that only the logits are ever held whole.

Episodes that begin alike share places, and each place is computed once. Letters name dimensions: K trained tokens,
U the places that predict them, P the different pairs of a place and a token, E the hidden size, V the vocabulary,
C a stretch of it.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.policy.hardware import Hardware
from headway.policy.onednn import times_transposed
from headway.policy.pack import Pack

_STRETCH = {"cpu": 2048, "cuda": 16384}
LOG2_E = math.log2(math.e)
"""On a CPU, exp2 takes two thirds of the time of exp."""


class Scores(NamedTuple):
    logprobs_K: Tensor
    entropy_K: Tensor


def in_float32(logits: Tensor) -> Tensor:
    """A copy to work in. Arithmetic between two formats would make one more, unseen."""
    return logits.to(torch.float32, copy=True)


def score_logits(logits_KV: Tensor, targets_K: Tensor, temperature: float) -> Scores:
    logprobs_KV = (logits_KV.float() / temperature).log_softmax(-1)
    # A model may rule a token out with a logit of minus infinity, and zero times that is NaN.
    entropy_K = -torch.linalg.vecdot(logprobs_KV.exp(), logprobs_KV.clamp(min=-1e4))
    return Scores(logprobs_KV.gather(1, targets_K[:, None]).squeeze(1), entropy_K)


@dataclass(frozen=True)
class _Stretch:
    tokens: slice
    pairs: slice
    """The pairs whose token is in it."""


def chunked_head(
    hidden_TE: Tensor, weight_VE: Tensor, pack: Pack, temperature: float, hardware: Hardware, recompute: bool
) -> Scores:
    """As `score_logits` of the product. With `recompute`, the backward pass makes the logits again."""
    places_U, rows_K = np.unique(pack.sources_K, return_inverse=True)
    codes_P, pairs_K = np.unique(pack.targets_K * len(places_U) + rows_K, return_inverse=True)
    tokens_P, rows_P = np.divmod(codes_P, len(places_U))
    size = _STRETCH[hardware.device.type]
    stretches = [
        _Stretch(slice(start, start + size), slice(*np.searchsorted(tokens_P, [start, start + size]).tolist()))
        for start in range(0, len(weight_VE), size)
    ]
    hidden_UE = hidden_TE.index_select(0, hardware.upload(places_U))
    pairs_2P = hardware.upload(np.stack([rows_P, tokens_P % size]))
    logprobs_P, entropy_U = _Head.apply(hidden_UE, weight_VE, pairs_2P, stretches, temperature, hardware, recompute)  # type: ignore[no-untyped-call]
    return Scores(
        logprobs_P.index_select(0, hardware.upload(pairs_K)), entropy_U.index_select(0, hardware.upload(rows_K))
    )


def _summary(logits_UC: Tensor, sharpness: Tensor) -> Tensor:
    """For each row, to base 2: its highest logit, and the sums of its weights and weighted logits, relative to that."""
    top_U1 = logits_UC.amax(1, keepdim=True).float()
    lowered_UC = in_float32(logits_UC).sub_(top_U1).mul_(sharpness)
    weights_UC = lowered_UC.exp2()
    return torch.stack([top_U1.squeeze(1) * sharpness, weights_UC.sum(1), lowered_UC.mul_(weights_UC).sum(1)])


def _pushed(logits: Tensor, sharpness: Tensor, log_total: Tensor, push: Tensor, slope: Tensor | None) -> Tensor:
    """The gradient by a logit, but for the pull on a sampled token."""
    log2_probabilities = in_float32(logits).mul_(sharpness).sub_(log_total)
    push = push if slope is None else push + slope * log2_probabilities
    return log2_probabilities.exp2_().mul_(-push)


def _pushed_stretch(logits_UC: Tensor, *factors: Any) -> Tensor:
    return _pushed(logits_UC, *factors).to(logits_UC.dtype)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_UE: Tensor,
        weight_VE: Tensor,
        pairs_2P: Tensor,
        stretches: list[_Stretch],
        temperature: float,
        hardware: Hardware,
        recompute: bool,
    ) -> tuple[Tensor, Tensor]:
        hidden, weight = hidden_UE.to(hardware.dtype), weight_VE.to(hardware.dtype)
        sharpness = hidden.new_full((), LOG2_E / temperature, dtype=torch.float32)
        summaries, chosen, kept = [], [], []
        for stretch in stretches:
            logits_UC = times_transposed(hidden, weight[stretch.tokens])
            summaries.append(hardware.compiled(_summary)(logits_UC, sharpness))
            chosen.append(logits_UC[tuple(pairs_2P[:, stretch.pairs])])
            kept += [] if recompute else [logits_UC]
        tops, totals, weighted = torch.stack(summaries, 1)
        log_total_U = tops.amax(0) + (totals * (tops - tops.amax(0)).exp2()).sum(0).log2()
        lifts = tops - log_total_U
        entropy_U = (lifts.exp2() * (weighted + totals * lifts)).sum(0) / -LOG2_E
        chosen_P = torch.cat(chosen).float()
        ctx.save_for_backward(hidden, weight, pairs_2P, sharpness, chosen_P, log_total_U, entropy_U, *kept)
        ctx.set_materialize_grads(False)
        ctx.stretches, ctx.temperature, ctx.hardware = stretches, temperature, hardware
        return (chosen_P * sharpness - log_total_U[pairs_2P[0]]) / LOG2_E, entropy_U

    @staticmethod
    def backward(ctx: Any, by_logprob_P: Tensor | None, by_entropy_U: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, pairs_2P, sharpness, chosen_P, log_total_U, entropy_U, *kept = ctx.saved_tensors
        # By a logit, a logprob changes by [is the token] - p, and the entropy by -p * (log p + entropy).
        pull_P: Tensor = torch.zeros_like(chosen_P) if by_logprob_P is None else by_logprob_P / ctx.temperature
        push_U, slope_U = torch.zeros_like(entropy_U).index_add_(0, pairs_2P[0], pull_P), None
        if by_entropy_U is not None:
            push_U += by_entropy_U * entropy_U / ctx.temperature
            slope_U = by_entropy_U / (ctx.temperature * LOG2_E)

        def factors(rows: Any) -> list[Any]:
            return [sharpness, *(None if each is None else each[rows] for each in (log_total_U, push_U, slope_U))]

        # For a token that is nearly certain, pull and push nearly cancel, so they meet before any rounding.
        by_chosen_P = (pull_P + _pushed(chosen_P, *factors(pairs_2P[0]))).to(weight.dtype)
        by_hidden, by_weight = torch.zeros_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        for index, stretch in enumerate(ctx.stretches):
            weight_CE = weight[stretch.tokens]
            logits_UC = kept[index] if kept else times_transposed(hidden, weight_CE)
            by_logits_UC = ctx.hardware.compiled(_pushed_stretch)(logits_UC, *factors((slice(None), None)))
            by_logits_UC[tuple(pairs_2P[:, stretch.pairs])] = by_chosen_P[stretch.pairs]
            by_hidden += times_transposed(by_logits_UC, weight_CE.T)
            torch.mm(by_logits_UC.T, hidden, out=by_weight[stretch.tokens])
        return by_hidden, by_weight, None, None, None, None, None
