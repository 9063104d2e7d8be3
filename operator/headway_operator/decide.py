"""A run's next status, from its last one and what has been seen since. No I/O, and the time is an argument."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from headway.errors import BadInputError, RunFailedError
from headway.spec.models import Spec
from headway.wire.live_pb2 import Progress
from headway_operator.names import RunRef
from headway_operator.observe import Exit, Pod, Problem
from headway_operator.pods import claim_of
from headway_operator.render import replicas_of
from headway_operator.status import Condition, Failure, LastCheckpoint, Phase, Status

_MOST_RESTARTS_WITHOUT_A_STEP = 3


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
    trainer_exit: Exit | None = None
    """The latest one of this attempt, though its pod may be gone."""
    deaths: Mapping[str, int] = field(default_factory=dict)
    """For each pod, its restarts since the run last got further than it had been."""


def decide(run: RunRef, spec: Spec, status: Status, seen: Seen, default_image: str) -> Status:
    status = _with_progress(status, seen)
    last_words = seen.trainer_exit.words.progress if seen.trainer_exit else Progress()
    done = last_words.succeeded or status.phase == "Succeeded"
    if done and (status.step or 0) >= spec.steps:
        status = _ended(status, "Succeeded", f"Finished {status.step} steps", seen)
    elif status.phase == "Failed" and status.observed_generation == seen.generation:
        pass
    elif spec.suspend:
        leaving = any(not pod.over for pod in seen.pods)
        message = "Saving, and freeing the pods" if leaving else f"Suspended after step {status.step or 0}"
        phase: Phase = "Suspending" if leaving else "Suspended"
        status = _changed(status, phase=phase, message=message, failure=None, completion_time=None)
    else:
        if not status.is_active:
            status, seen = _started(status, seen, default_image), Seen(seen.generation, seen.now, seen.pods)
        return _active(run, spec, _changed(status, image=spec.image or status.image), seen)
    return _described(run, spec, status, seen, Problem(status.phase or "", status.message or ""))


def refuse(status: Status, seen: Seen, cause: str) -> Status:
    """For a spec that the CRD let through and this operator cannot read."""
    return _with_conditions(_failed(status, Problem("InvalidSpec", cause), seen), seen, Problem("Failed", cause))


def earlier_trainer(status: Status, pods: Sequence[Pod]) -> Pod | None:
    """One of an earlier attempt, which may still be saving. No pod is made until it is gone."""
    earlier = (pod for pod in pods if pod.role == "trainer" and pod.attempt != str(status.attempt) and not pod.over)
    return next(earlier, None)


def current_pods(status: Status, pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.attempt == str(status.attempt) and not pod.leaving and not pod.over]


def _started(status: Status, seen: Seen, image: str) -> Status:
    return _changed(
        status,
        attempt=(status.attempt or 0) + 1,
        image=image,
        start_time=seen.now,
        completion_time=None,
        failure=None,
        last_restart=None,
    )


def _active(run: RunRef, spec: Spec, status: Status, seen: Seen) -> Status:
    pods, replicas = current_pods(status, seen.pods), replicas_of(spec)
    unstarted = [role for role in replicas if not any(pod.started for pod in pods if pod.role == role)]
    ready = {role: sum(pod.ready for pod in pods if pod.role == role) for role in replicas}
    unready = [role for role, wanted in replicas.items() if ready[role] < wanted]
    phase: Phase = "Pending" if unstarted else "Running" if all(ready.values()) else "Starting"
    waiting = _obstacle(status, seen, unstarted or unready)
    if not waiting and unready:
        waiting = Problem(phase if phase != "Running" else "Scaling", f"Waiting for {', '.join(unstarted or unready)}")

    if died := [(pod.exit.at, pod.name, pod.exit.words.cause) for pod in pods if pod.exit and pod.exit.status]:
        at, name, cause = max(died)
        status = _changed(status, last_restart=f"{name} died at {at:%Y-%m-%dT%H:%M:%SZ}: {cause}")
    status = _changed(status, phase=phase, message=waiting.message if waiting else None)
    if failure := _failure(spec, status, seen, pods, waiting):
        status, waiting = _failed(status, failure, seen), Problem("Failed", failure.message)
    return _described(run, spec, status, seen, waiting)


def _obstacle(status: Status, seen: Seen, roles: Sequence[str]) -> Problem | None:
    if old := earlier_trainer(status, seen.pods):
        return Problem("Pending", f"Waiting for {old.name} to save and exit")
    if seen.refusal:
        return seen.refusal
    for role in roles:
        of_pods = (pod.problem for pod in current_pods(status, seen.pods) if pod.role == role and pod.problem)
        if problem := next(of_pods, None) or seen.refused_pods.get(role):
            return Problem(problem.reason, f"{role}: {problem.message}")
    return None


def _failure(spec: Spec, status: Status, seen: Seen, pods: Sequence[Pod], waiting: Problem | None) -> Problem | None:
    for pod in pods:
        if not pod.exit or not pod.exit.status:
            continue
        cause, deaths = pod.exit.words.cause, seen.deaths.get(pod.name, 0)
        if pod.exit.status == RunFailedError.exit_status and pod.role in ("trainer", "controller"):
            return Problem("RunFailed", cause)
        # Once the input has served for a step, it is more likely that a hub or a server is away for a moment.
        if pod.exit.status == BadInputError.exit_status and not status.step:
            return Problem("BadInput", cause)
        if deaths > _MOST_RESTARTS_WITHOUT_A_STEP:
            return Problem("CrashLoop", f"{pod.role} died {deaths} times without a new step: {cause}")

    started = status.start_time or seen.now
    if spec.deadline_seconds and (seen.now - started).total_seconds() >= spec.deadline_seconds:
        return Problem("DeadlineExceeded", f"the run did not finish in {spec.deadline_seconds} s (deadlineSeconds)")
    before = status.condition("PodsStarted")
    if status.phase == "Pending" and waiting and before and before.status == "False":
        waited = seen.now - max(before.last_transition_time, started)
        if waited.total_seconds() >= spec.pending_seconds:
            reason = "PodsNotStarted" if waiting.reason == "Pending" else waiting.reason
            return Problem(
                reason, f"pods did not start in {spec.pending_seconds} s (pendingSeconds). {waiting.message}"
            )
    return None


def _with_progress(status: Status, seen: Seen) -> Status:
    progress = seen.progress
    if seen.trainer_exit:
        words = seen.trainer_exit.words.progress
        gone = not any(pod.role == "trainer" and not pod.over for pod in seen.pods)
        saved = status.last_checkpoint.step if status.last_checkpoint else 0
        if (words.succeeded or gone) and words.checkpoint_step >= saved and not progress:
            progress = words
    if not progress:
        return status
    figures = {
        name: round(getattr(progress, name), 4) + 0.0
        for name in ("reward", "staleness", "async_ratio")
        if progress.HasField(name)
    }
    checkpoint = (
        LastCheckpoint(step=progress.checkpoint_step, path=progress.checkpoint) if progress.checkpoint else None
    )
    return _changed(status, step=progress.step, last_checkpoint=checkpoint, **figures)


def _failed(status: Status, problem: Problem, seen: Seen) -> Status:
    failure = Failure(reason=problem.reason, cause=problem.message)
    return _changed(_ended(status, "Failed", problem.message, seen), failure=failure)


def _ended(status: Status, phase: Phase, message: str, seen: Seen) -> Status:
    return _changed(
        status, phase=phase, message=message, failure=None, completion_time=status.completion_time or seen.now
    )


def _described(run: RunRef, spec: Spec, status: Status, seen: Seen, waiting: Problem | None) -> Status:
    status = _changed(
        status,
        claim_name=claim_of(run, spec),
        rollout_replicas=sum(pod.ready and pod.role == "rollout" for pod in current_pods(status, seen.pods)),
        rollout_selector=",".join(f"{key}={value}" for key, value in run.selector("rollout").items()),
    )
    return _with_conditions(status, seen, waiting)


def _with_conditions(status: Status, seen: Seen, waiting: Problem | None) -> Status:
    phase = status.phase or ""
    plain = Problem(phase, "")
    ended = Problem(status.failure.reason if status.failure else phase, status.message or "")
    facts = {
        "Applied": (not seen.refusal, seen.refusal or Problem("Applied", "")),
        "PodsStarted": (phase in ("Starting", "Running"), waiting if phase == "Pending" and waiting else plain),
        "Ready": (not waiting, waiting or plain),
        **{name: (phase == name, ended if phase == name else plain) for name in ("Suspended", "Succeeded", "Failed")},
    }
    conditions = []
    for name, (holds, why) in facts.items():
        before = status.condition(name)
        since = before.last_transition_time if before and before.status == str(holds) else seen.now
        fields = {"type": name, "status": str(holds), "reason": why.reason, "message": why.message}
        stamps = {"observedGeneration": seen.generation, "lastTransitionTime": since}
        conditions.append(Condition.model_validate(fields | stamps))
    return _changed(status, conditions=conditions, observed_generation=seen.generation)


def _changed(status: Status, **fields: Any) -> Status:
    return status.model_copy(update=fields)
