"""The one definition of a run's status."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict

from headway.spec.section import Section

Phase = Literal["Pending", "Starting", "Running", "Suspending", "Suspended", "Succeeded", "Failed"]


class _Block(Section):
    # A later operator may have written fields that this one, after a rollback, does not know.
    model_config = ConfigDict(extra="ignore")


class Condition(_Block):
    type: str
    """`Applied`, `Running`, `Ready`, `Suspended`, `Succeeded` or `Failed`."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class LastCheckpoint(_Block):
    step: int
    """The steps that it holds."""
    path: str
    """Its folder, within the run folder."""


class Failure(_Block):
    reason: str
    """In one word."""
    cause: str
    """In full."""
    spec_digest: str
    """Of the spec that failed. A change to it starts the run again."""


class Status(_Block):
    phase: Phase | None = None
    """Where the run stands."""
    message: str | None = None
    """What the run is waiting for, or how it ended."""
    observed_generation: int | None = None
    """The generation of the spec that the operator has acted on."""
    conditions: list[Condition] | None = None
    """For `kubectl wait`."""
    attempt: int | None = None
    """How many times the run has been started or resumed."""
    image: str | None = None
    """The image in use."""
    default_image: str | None = None
    """The operator's default when the run last started or resumed. An upgrade does not change it."""
    pod_contract: int | None = None
    """What the run's pods need of their image. If an upgrade changes that, the run saves and resumes by itself."""
    step: int | None = None
    """Finished steps."""
    reward: float | None = None
    """The last step's mean reward."""
    staleness: float | None = None
    """The last measured staleness."""
    async_ratio: float | None = None
    """The last step's async ratio."""
    last_checkpoint: LastCheckpoint | None = None
    """What the run would resume from."""
    last_restart: str | None = None
    """The container that died last, and why."""
    notice: str | None = None
    """The trainer's last warning, such as that it has skipped a damaged checkpoint."""
    failure: Failure | None = None
    """Why the run failed."""
    claim_name: str | None = None
    """The claim that holds the run folder, unless that is at `storage.url`."""
    start_time: datetime | None = None
    """When the run was last started or resumed."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    rollout_replicas: int | None = None
    """The rollout pods that are ready."""
    rollout_selector: str | None = None
    """The label selector of the rollout pods."""

    @property
    def is_active(self) -> bool:
        return self.phase in ("Pending", "Starting", "Running")

    def condition(self, name: str) -> Condition | None:
        return next((each for each in self.conditions or () if each.type == name), None)
