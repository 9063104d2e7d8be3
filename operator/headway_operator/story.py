"""The Events that a change of status deserves."""

from collections.abc import Iterator
from typing import NamedTuple

from headway_operator.status import Status

_ORDINARY_WAITS = ("Pending", "Starting", "Running", "Scaling")


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def story(before: Status, after: Status) -> Iterator[Event]:
    if after.attempt != before.attempt:
        if after.attempt == 1:
            yield Event("Normal", "Created", f"Starting the pods, from the image {after.image}")
        else:
            yield Event("Normal", "Resumed", f"Resuming after step {_saved(after)}, with the image {after.image}")
    elif after.is_active and after.observed_generation != before.observed_generation:
        yield Event("Normal", "Updated", f"Applying generation {after.observed_generation} of the spec")

    ready, was_ready = after.condition("Ready"), before.condition("Ready")
    is_new = ready and (not was_ready or was_ready.reason != ready.reason)
    if after.is_active and ready and is_new and ready.reason not in _ORDINARY_WAITS:
        yield Event("Warning", ready.reason, ready.message)
    if after.last_restart and after.last_restart != before.last_restart and after.is_active:
        yield Event("Warning", "Restarted", after.last_restart)
    if after.notice and after.notice != before.notice:
        yield Event("Warning", "Notice", after.notice)
    if _saved(after) > _saved(before):
        yield Event("Normal", "Checkpointed", f"Step {_saved(after)} is saved")

    if after.phase != before.phase:
        if after.phase == "Running":
            yield Event("Normal", "Running", "Every role has a ready pod")
        elif after.phase and not after.is_active:
            yield Event("Warning" if after.phase == "Failed" else "Normal", after.phase, after.message or "")


def _saved(status: Status) -> int:
    return status.last_checkpoint.step if status.last_checkpoint else 0
