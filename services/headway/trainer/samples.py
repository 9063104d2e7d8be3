"""From a batch's groups and rewards to the episodes that the loss sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headway.episodes.group import Group
from headway.policy.pack import Track
from headway.trainer.algorithms.parts import Estimator, Floats


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    rewards: Floats
    """One for each episode. NaN leaves the episode out."""

    @property
    def kept(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.rewards))


@dataclass(frozen=True)
class Sample:
    track: Track
    advantage: float


def samples_of(batch: Sequence[ScoredGroup], estimator: Estimator) -> list[list[Sample]]:
    """For each group, its episodes that have a reward. A segment that several share is trained with the first."""
    all_advantages = estimator([scored.rewards[scored.kept] for scored in batch])
    groups = []
    for scored, advantages in zip(batch, all_advantages, strict=True):
        group, samples = scored.group, []
        taken: set[int] = set()
        for index, advantage in zip(scored.kept, advantages, strict=True):
            path = group.path(group.episodes[index])
            own = [group.segments[each] for each in path if each not in taken and group.segments[each].trained.any()]
            taken.update(path)
            if own:
                samples.append(Sample(Track([group.segments[each] for each in path], own), float(advantage)))
        groups.append(samples)
    return groups
