"""GRPO: an answer's advantage is its reward's standard score within its group."""

from collections.abc import Sequence

import numpy as np

from headway.trainer.algorithms.parts import ESTIMATORS, PRESETS, Floats, Preset

PRESETS.register("grpo")(Preset(estimator="group_standard_score", loss="policy_gradient"))


@ESTIMATORS.register("group_standard_score")
def group_standard_score(groups: Sequence[Floats]) -> list[Floats]:
    # Equal rewards are tested for, because the mean of 0.2, 0.2 and 0.2 is not exactly 0.2.
    return [
        (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6) if np.ptp(rewards) else np.zeros_like(rewards)
        for rewards in groups
    ]
