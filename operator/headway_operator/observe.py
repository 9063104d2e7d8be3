"""What a pod says about its run, in a few fields."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from headway.runtime.last_words import LastWords
from headway_operator.names import ATTEMPT, CONTAINER, ROLE, Json

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
# The kubelet goes back and forth between these.
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str


@dataclass(frozen=True)
class Exit:
    status: int
    at: datetime
    words: LastWords

    @classmethod
    def latest_of(cls, container: Json) -> Self | None:
        ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
        if not ended or not ended.get("finishedAt"):
            return None
        words = LastWords.decode(ended.get("message", ""))
        if ended.get("reason") == "OOMKilled":
            words = replace(words, cause="it ran out of memory (OOMKilled)")
        elif ended["exitCode"] > 128 or not words.cause:  # Killed, so the log's last lines are not the cause.
            words = replace(words, cause=f"it ended with status {ended['exitCode']}")
        return cls(ended["exitCode"], datetime.fromisoformat(ended["finishedAt"]), words)


@dataclass(frozen=True)
class Pod:
    name: str
    role: str
    attempt: str
    created: datetime
    address: str | None = None
    scheduled: bool = False
    started: bool = False
    ready: bool = False
    leaving: bool = False
    """It has been told to stop."""
    over: bool = False
    """It holds no resources any more, as after an eviction."""
    restarts: int = 0
    eviction: str | None = None
    """Why the kubelet ended or rejected it."""
    exit: Exit | None = None
    problem: Problem | None = None
    """What keeps it from starting."""

    @property
    def deaths(self) -> int:
        return self.restarts + bool(self.eviction)

    @classmethod
    def of(cls, pod: Json) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        conditions = {each["type"]: each for each in status.get("conditions", [])}
        containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
        main: Json = next((each for each in containers if each["name"] == CONTAINER), {})
        ended, evicted = Exit.latest_of(main), status.get("phase") == "Failed" and "reason" in status
        return cls(
            name=metadata["name"],
            role=metadata.get("labels", {}).get(ROLE, ""),
            attempt=metadata.get("labels", {}).get(ATTEMPT, ""),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            address=status.get("podIP") if "running" in main.get("state", {}) else None,
            scheduled="nodeName" in pod["spec"],
            started="running" in main.get("state", {}) or ended is not None,
            ready=main.get("ready", False),
            leaving="deletionTimestamp" in metadata,
            over=status.get("phase") in ("Succeeded", "Failed"),
            restarts=main.get("restartCount", 0),
            eviction=f"{status['reason']}: {status.get('message', '')}" if evicted else None,
            exit=ended,
            problem=_problem(conditions.get("PodScheduled", {}), containers),
        )


def _problem(scheduled: Json, containers: list[Json]) -> Problem | None:
    if scheduled.get("status") == "False":
        return Problem(scheduled.get("reason", "Unschedulable"), scheduled.get("message", ""))
    for container in containers:
        waiting = container.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _ORDINARY_WAITS:
            return Problem("ImagePullFailed" if reason in _PULL_FAILURES else reason, waiting.get("message", reason))
        if container["name"] != CONTAINER and (ended := Exit.latest_of(container)) and reason == "CrashLoopBackOff":
            return Problem("ContainerFailed", f"the container {container['name']} keeps dying: {ended.words.cause}")
    return None


def refusal_of_pods(deployment: Json) -> Problem | None:
    """A quota or a Pod Security Standard refuses the pod, not the Deployment, so this is the only trace."""
    for condition in deployment.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return Problem("PodRefused", condition.get("message", ""))
    return None
