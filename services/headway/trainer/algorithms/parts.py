"""What an algorithm is made of. K counts the trained tokens of one pack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headway.registry import Registry
from headway.spec import models

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of some whole episodes, one episode after another."""

    logprobs_K: Tensor
    entropy_K: Tensor
    sampled_logprobs_K: Tensor
    advantages_K: Tensor
    weights_K: Tensor
    """The correction for staleness. It carries no gradient."""
    episode_lengths: Sequence[int]
    step: int
    batch_tokens: int
    batch_episodes: int
    """These two count the whole batch. A loss that divides by them does not depend on how the batch is split."""


Estimator = Callable[[Sequence[Floats]], list[Floats]]
"""From the rewards of every group in the batch to their advantages. Episodes with no reward are not passed."""
Correction = Callable[["Tensor", models.Correction], "Tensor"]
"""From each token's probability ratio, trainer over sampler, to its weight."""


@dataclass(frozen=True)
class Loss:
    compute: Callable[[Tokens], Tensor]
    """These episodes' share of the batch's loss."""
    needs_advantage: bool
    """Whether an episode with no advantage adds nothing, so that its forward pass can be skipped."""


@dataclass(frozen=True)
class Preset:
    estimator: str
    loss: str


@dataclass(frozen=True)
class Algorithm:
    estimator: Estimator
    loss: Loss
    correction: Correction


ESTIMATORS: Registry[Estimator] = Registry("advantage estimator")
LOSSES: Registry[Loss] = Registry("loss")
CORRECTIONS: Registry[Correction] = Registry("correction")
PRESETS: Registry[Preset] = Registry("algorithm")


def build_algorithm(settings: models.Algorithm) -> Algorithm:
    preset = PRESETS[settings.name]
    return Algorithm(ESTIMATORS[preset.estimator], LOSSES[preset.loss], CORRECTIONS[settings.correction.name])
