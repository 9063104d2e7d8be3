"""A run's next status, from its last one and what has been seen since. No I/O, and the time is an argument."""

from typing import Any

from headway.spec.models import Spec
from headway.wire.live_pb2 import Progress
from headway_operator.digests import digest, without_defaults
from headway_operator.names import RunRef
from headway_operator.observe import Problem
from headway_operator.pods import POD_CONTRACT, claim_of
from headway_operator.render import replicas_of
from headway_operator.seen import Seen, current_pods
from headway_operator.status import Condition, Failure, LastCheckpoint, Phase, Status
from headway_operator.trouble import failure, last_death, obstacle

# Changes that are no attempt to mend a failed run.
_NO_REMEDY: Any = {"ttl_seconds_after_finished": True, "storage": {"delete_with_run"}, "rollout": {"replicas"}}


def decide(run: RunRef, spec: Spec, status: Status, seen: Seen, default_image: str) -> Status:
    status = _with_progress(status, seen)
    last_words = seen.trainer_exit.words.progress if seen.trainer_exit else Progress()
    finished_at = status.step if status.phase == "Succeeded" else last_words.step if last_words.succeeded else 0
    if (finished_at or 0) >= spec.steps:
        status = _ended(status, "Succeeded", f"Finished {status.step} steps", seen)
    elif status.failure and status.failure.spec_digest == _digest(spec):
        pass
    elif spec.suspend:
        leaving = any(not pod.over for pod in seen.pods)
        message = "Saving, and freeing the pods" if leaving else f"Suspended after step {status.step or 0}"
        phase: Phase = "Suspending" if leaving else "Suspended"
        status = _changed(status, phase=phase, message=message, failure=None, completion_time=None)
    else:
        if not status.is_active or status.pod_contract != POD_CONTRACT:
            status, seen = _started(status, seen, default_image), Seen(seen.generation, seen.now, seen.pods)
        return _active(run, spec, _changed(status, image=spec.image or status.default_image), seen)
    return _described(run, spec, status, seen, Problem(status.phase or "", status.message or ""))


def refuse(status: Status, seen: Seen, cause: str) -> Status:
    """For a spec that the CRD let through and this operator cannot read."""
    if status.phase != "Succeeded":
        status = _failed(status, Problem("InvalidSpec", cause), seen, "")
    return _with_conditions(status, seen, Problem(status.phase or "", status.message or ""))


def _started(status: Status, seen: Seen, image: str) -> Status:
    return _changed(
        status,
        attempt=(status.attempt or 0) + 1,
        default_image=image,
        pod_contract=POD_CONTRACT,
        start_time=seen.now,
        completion_time=None,
        failure=None,
        last_restart=None,
        notice=None,
    )


def _active(run: RunRef, spec: Spec, status: Status, seen: Seen) -> Status:
    pods, replicas = current_pods(status, seen.pods), replicas_of(spec)
    unstarted = [role for role in replicas if not any(pod.started for pod in pods if pod.role == role)]
    ready = {role: sum(pod.ready for pod in pods if pod.role == role) for role in replicas}
    unready = [role for role, wanted in replicas.items() if ready[role] < wanted]
    phase: Phase = "Pending" if unstarted else "Running" if all(ready.values()) else "Starting"
    waiting = obstacle(status, seen, unstarted or unready)
    if not waiting and unready:
        waiting = Problem(phase if phase != "Running" else "Scaling", f"Waiting for {', '.join(unstarted or unready)}")

    status = _changed(status, last_restart=last_death(status, seen) or status.last_restart)
    status = _changed(status, phase=phase, message=waiting.message if waiting else None)
    if problem := failure(spec, status, seen, waiting):
        status, waiting = _failed(status, problem, seen, _digest(spec)), Problem("Failed", problem.message)
    return _described(run, spec, status, seen, waiting)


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
    notice = progress.notice or status.notice
    return _changed(status, step=progress.step, last_checkpoint=checkpoint, notice=notice, **figures)


def _failed(status: Status, problem: Problem, seen: Seen, spec_digest: str) -> Status:
    why = Failure.model_validate({"reason": problem.reason, "cause": problem.message, "specDigest": spec_digest})
    return _changed(_ended(status, "Failed", problem.message, seen), failure=why)


def _digest(spec: Spec) -> str:
    return digest(without_defaults(spec, exclude=_NO_REMEDY)).hex()[:16]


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
        "Running": (phase == "Running", waiting if waiting and phase != "Running" else plain),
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
