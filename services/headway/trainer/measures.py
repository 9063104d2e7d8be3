"""What a step has to say about its batch. All of it falls out of the training pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.episodes.staleness import staleness
from headway.trainer.samples import ScoredGroup
from headway.wire.control_pb2 import Drift

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Observed:
    """For each token that had a forward pass."""

    log_ratio_K: Tensor
    entropy_K: Tensor
    masked_K: Tensor
    fresh_K: Tensor
    """Whether its whole episode was sampled by the weights that the step starts from."""

    @classmethod
    def joined(cls, parts: Sequence["Observed"]) -> "Observed":
        return cls(*(torch.cat(each).cpu() for each in zip(*(vars(part).values() for part in parts), strict=True)))


def measure(batch: Sequence[ScoredGroup], version: int, observed: Observed | None) -> tuple[Metrics, Drift | None]:
    gaps = version - np.concatenate([scored.group.sampled_versions() for scored in batch])
    rewards = np.concatenate([scored.rewards for scored in batch])
    metrics: Metrics = {
        "reward": float(np.nanmean(rewards)),
        "answer_tokens": len(gaps),
        "answer_length": len(gaps) / len(rewards),
        "version_gap_max": int(gaps.max()),
        "version_gap_mean": float(gaps.mean()),
        "equal_reward_share": float(np.mean([np.ptp(scored.rewards[scored.kept]) == 0 for scored in batch])),
        "cut_off_share": float(np.mean([not each.finished for scored in batch for each in scored.group.episodes])),
        "reward_error_share": float(np.isnan(rewards).mean()),
    }
    if observed is None or not observed.log_ratio_K.isfinite().all():
        return metrics | dict.fromkeys(
            ("staleness", "kl", "ratio_variance", "logprob_gap", "entropy", "masked_share")
        ), None
    log_ratio = observed.log_ratio_K.double()
    drift = Drift(
        kl=(log_ratio.expm1() - log_ratio).mean().item(),
        ratio_variance=log_ratio.exp().var(correction=0).item(),
        mean_gap=gaps.mean(),
    )
    return metrics | {
        "staleness": staleness(drift),
        "kl": drift.kl,
        "ratio_variance": drift.ratio_variance,
        "logprob_gap": log_ratio.abs().mean().item(),
        "entropy": observed.entropy_K.mean().item(),
        "masked_share": observed.masked_K.double().mean().item(),
    }, drift
