"""What holds an active run up, and what ends it."""

from collections.abc import Sequence

from headway.errors import BadInputError, RunFailedError
from headway.spec.models import Spec
from headway_operator.names import GRPC_PORT
from headway_operator.observe import Pod, Problem
from headway_operator.seen import Seen, current_pods, earlier_trainer
from headway_operator.status import Status

_MOST_DEATHS_WITHOUT_A_STEP = 3


def obstacle(status: Status, seen: Seen, roles: Sequence[str]) -> Problem | None:
    """`roles` are those that lack a pod."""
    if old := earlier_trainer(status, seen.pods):
        return Problem("Pending", f"Waiting for {old.name} to save and exit")
    if seen.refusal:
        return seen.refusal
    for role in roles:
        of_pods = (pod.problem for pod in current_pods(status, seen.pods) if pod.role == role and pod.problem)
        if problem := next(of_pods, None) or seen.refused_pods.get(role):
            return Problem(problem.reason, f"{role}: {problem.message}")
    if seen.unreachable:
        blocked = (
            f"the operator cannot reach the trainer's port {GRPC_PORT}, so it sees no progress and passes on no edit"
        )
        return Problem("Unreachable", blocked)
    return None


def last_death(status: Status, seen: Seen) -> str | None:
    deaths = [
        (pod.exit.at if pod.exit else pod.created, pod.name, cause)
        for pod in seen.pods
        if pod.attempt == str(status.attempt) and not pod.leaving and (cause := _cause_of_death(pod))
    ]
    return "{1} died at {0:%Y-%m-%dT%H:%M:%SZ}: {2}".format(*max(deaths)) if deaths else None


def failure(spec: Spec, status: Status, seen: Seen, waiting: Problem | None) -> Problem | None:
    if problem := _said_by_a_service(status, seen) or _crash_loop(status, seen):
        return problem
    started = status.start_time or seen.now
    if spec.deadline_seconds and (seen.now - started).total_seconds() >= spec.deadline_seconds:
        return Problem("DeadlineExceeded", f"the run did not finish in {spec.deadline_seconds} s (deadlineSeconds)")
    before = status.condition("Running")
    if status.phase != "Running" and waiting and before and before.status == "False":
        waited = seen.now - max(before.last_transition_time, started)
        if waited.total_seconds() >= spec.startup_seconds:
            reason = "StartupTimedOut" if waiting.reason in ("Pending", "Starting") else waiting.reason
            return Problem(reason, f"not running after {spec.startup_seconds} s (startupSeconds). {waiting.message}")
    return None


def _said_by_a_service(status: Status, seen: Seen) -> Problem | None:
    for pod in current_pods(status, seen.pods):
        if pod.exit and pod.exit.status == RunFailedError.exit_status and pod.role != "redis":
            return Problem("RunFailed", pod.exit.words.cause)
        # Once the input has served for a step, it is more likely that a hub or a server is away for a moment.
        if pod.exit and pod.exit.status == BadInputError.exit_status and not status.step:
            return Problem("BadInput", pod.exit.words.cause)
    return None


def _crash_loop(status: Status, seen: Seen) -> Problem | None:
    """An evicted pod is replaced by one with a clean record, so deaths are counted by role."""
    for role in sorted({pod.role for pod in seen.pods}):
        pods = [pod for pod in seen.pods if pod.role == role and pod.attempt == str(status.attempt) and not pod.leaving]
        if any(pod.ready and not seen.deaths.get(pod.name) for pod in pods):
            continue  # One bad node must not end a run that has sound replicas.
        dying = [pod for pod in pods if _cause_of_death(pod) and seen.deaths.get(pod.name)]
        evictions = sum(bool(pod.eviction) for pod in dying)
        deaths = max([evictions, *(seen.deaths[pod.name] for pod in dying)])
        if deaths > _MOST_DEATHS_WITHOUT_A_STEP:
            cause = _cause_of_death(max(dying, key=lambda pod: (seen.deaths[pod.name], pod.created)))
            return Problem("CrashLoop", f"{role} died {deaths} times without a new step: {cause}")
    return None


def _cause_of_death(pod: Pod) -> str | None:
    return pod.eviction or (pod.exit.words.cause if pod.exit and pod.exit.status else None)
