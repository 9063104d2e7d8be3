"""What one look at a run shows, and the little that has to be remembered between looks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from headway.wire.live_pb2 import Progress
from headway_operator.observe import Exit, Pod, Problem
from headway_operator.status import Status

_MOST_UNANSWERED = 10


@dataclass(frozen=True)
class Seen:
    generation: int
    now: datetime
    pods: Sequence[Pod] = ()
    refusal: Problem | None = None
    """Of one of the run's objects, by the API server."""
    refused_pods: Mapping[str, Problem] = field(default_factory=dict)
    """By role."""
    progress: Progress | None = None
    """The trainer's answer just now."""
    unreachable: bool = False
    """The trainer is ready, and yet has long not answered."""
    trainer_exit: Exit | None = None
    """The latest one of this attempt, though its pod may be gone."""
    deaths: Mapping[str, int] = field(default_factory=dict)
    """For each pod, since the run last got further than it had been."""


class Tally:
    """It starts again from nothing when the operator does, which only gives a run a few more tries."""

    def __init__(self) -> None:
        self._furthest_step = 0
        self._deaths_then: dict[str, int] = {}
        self._unanswered = 0
        self._has_looked = False

    @property
    def unreachable(self) -> bool:
        return self._unanswered > _MOST_UNANSWERED

    def deaths(self, status: Status, pods: Sequence[Pod], progress: Progress | None) -> dict[str, int]:
        silent = not progress and any(pod.role == "trainer" and pod.ready for pod in current_pods(status, pods))
        self._unanswered = self._unanswered + 1 if silent else 0
        step = progress.step if progress else 0
        afresh = step > self._furthest_step or self.unreachable or not self._has_looked
        self._furthest_step, self._has_looked = max(step, self._furthest_step), True

        def then(pod: Pod) -> int:
            # While a role has no pod, the others may die of waiting for it.
            excused = afresh or (status.phase == "Pending" and not pod.eviction)
            return pod.deaths if excused else self._deaths_then.get(pod.name, 0)

        self._deaths_then = {pod.name: then(pod) for pod in pods}
        return {pod.name: pod.deaths - self._deaths_then[pod.name] for pod in pods}


def earlier_trainer(status: Status, pods: Sequence[Pod]) -> Pod | None:
    """One of an earlier attempt, which may still be saving. No pod is made until it is gone."""
    earlier = (pod for pod in pods if pod.role == "trainer" and pod.attempt != str(status.attempt) and not pod.over)
    return next(earlier, None)


def current_pods(status: Status, pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.attempt == str(status.attempt) and not pod.leaving and not pod.over]
