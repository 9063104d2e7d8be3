"""The output head, a few rows at a time, so that the logits of a whole pack never exist.

Letters name dimensions: K trained tokens, E the hidden size, V the vocabulary.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CHUNK_ROWS = {"cpu": 256, "cuda": 1024}


class Scores(NamedTuple):
    logprobs_K: Tensor
    entropy_K: Tensor


def log_distribution(logits: Tensor, temperature: float | Tensor) -> Tensor:
    """The distribution that tokens are sampled from and trained under."""
    unscaled = isinstance(temperature, float) and temperature == 1
    return (logits if unscaled else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def score_logits(logits_KV: Tensor, targets_K: Tensor, temperature: float) -> Scores:
    logprobs_KV = log_distribution(logits_KV, temperature)
    # A model may rule a token out with a logit of minus infinity, and zero times that is NaN.
    entropy_K = -torch.linalg.vecdot(logprobs_KV.exp(), logprobs_KV.clamp(min=-1e4))
    return Scores(logprobs_KV.gather(1, targets_K[:, None]).squeeze(1), entropy_K)


def chunked_head(
    hidden_KE: Tensor, weight_VE: Tensor, targets_K: Tensor, temperature: float, dtype: torch.dtype
) -> Scores:
    """The same as `score_logits(hidden @ weight.T, ...)`, with the products computed in `dtype`."""
    return Scores(*_ChunkedHead.apply(hidden_KE, weight_VE, targets_K, temperature, dtype))  # type: ignore[no-untyped-call]


def _chunks(hidden_KE: Tensor) -> Iterator[slice]:
    rows = _CHUNK_ROWS[hidden_KE.device.type]
    return (slice(start, start + rows) for start in range(0, len(hidden_KE), rows))


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_KE: Tensor, weight_VE: Tensor, targets_K: Tensor, temperature: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        hidden, weight = hidden_KE.to(dtype), weight_VE.to(dtype)
        parts = []
        for rows in _chunks(hidden):
            logprobs = log_distribution(hidden[rows] @ weight.T, temperature)
            chosen = logprobs.gather(1, targets_K[rows, None]).squeeze(1)
            parts.append((chosen, -logprobs.exp().mul_(logprobs).sum(1)))
        logprobs_K, entropy_K = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, targets_K, entropy_K)
        ctx.set_materialize_grads(False)
        ctx.temperature = temperature
        return logprobs_K, entropy_K

    @staticmethod
    def backward(ctx: Any, by_logprob_K: Tensor | None, by_entropy_K: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets_K, entropy_K = ctx.saved_tensors
        by_logprob_K = torch.zeros_like(entropy_K) if by_logprob_K is None else by_logprob_K
        by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows in _chunks(hidden):
            logprobs = log_distribution(hidden[rows] @ weight.T, ctx.temperature)
            # By a logit, a logprob changes by [is the target] - p, and the entropy by -p * (log p + entropy).
            pull = by_logprob_K[rows, None] / ctx.temperature
            push = pull
            if by_entropy_K is not None:
                push = pull + by_entropy_K[rows, None] / ctx.temperature * (logprobs + entropy_K[rows, None])
            by_logits = logprobs.exp_().mul_(-push).scatter_add_(1, targets_K[rows, None], pull).to(weight.dtype)
            by_hidden[rows] = by_logits @ weight
            if weight.dtype == by_weight.dtype:
                by_weight.addmm_(by_logits.T, hidden[rows])
            else:
                by_weight += by_logits.T @ hidden[rows]
        return by_hidden, by_weight, None, None, None
