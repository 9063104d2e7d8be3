from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from headway.runtime.last_words import LastWords
from headway.wire.live_pb2 import Progress
from headway_operator.decide import decide, refuse
from headway_operator.names import ROLES, RunRef
from headway_operator.observe import Exit, Pod, Problem
from headway_operator.seen import Seen, Tally, earlier_trainer
from headway_operator.status import Status
from headway_operator.story import story
from tests.support.specs import make_spec

START = datetime(2030, 1, 1, tzinfo=UTC)


def pods(attempt=1, **changes):
    ready = {role: Pod(role, role, str(attempt), START, "10.0.0.1", True, True, True) for role in ROLES}
    return [replace(pod, **changes.get(role, {})) for role, pod in ready.items()]


def ended(status, cause="", **progress):
    return Exit(status, START, LastWords(cause, Progress(**progress)))


class Run:
    def __init__(self, **settings):
        self.settings, self.generation, self.status, self.told = {"steps": 10} | settings, 1, Status(), []
        self.look()

    def edit(self, **settings):
        self.settings, self.generation = self.settings | settings, self.generation + 1

    def look(self, seconds=0, image="old", **seen):
        seen = Seen(self.generation, START + timedelta(seconds=seconds), **seen)
        before, spec = self.status, make_spec(**self.settings)
        self.status = decide(RunRef("team", "run", "uid"), spec, before, seen, image)
        self.told += [event.reason for event in story(before, self.status)]
        assert {each.observed_generation for each in self.status.conditions} == {self.generation}
        assert Status.model_validate(self.status.model_dump(mode="json", exclude_none=True)) == self.status
        return self.status


def test_a_run_goes_through_its_phases_and_a_second_look_changes_nothing():
    run = Run()
    assert run.status.phase == "Pending"
    assert run.look(pods=pods(trainer={"ready": False})).message == "Waiting for trainer"
    progress = Progress(step=3, reward=1 / 3, checkpoint_step=2, checkpoint="c")
    running = run.look(5, pods=pods(), progress=progress)
    assert (running.phase, running.step, running.reward, running.last_checkpoint.step) == ("Running", 3, 0.3333, 2)
    assert run.look(50, "new", pods=pods(), progress=progress) == running
    success = ended(0, step=10, checkpoint_step=10, checkpoint="d", succeeded=True)
    done = run.look(60, pods=pods(), trainer_exit=success)
    assert done.condition("Succeeded").status == "True" and done.step == 10
    assert run.look(99).completion_time == done.completion_time
    assert run.told == ["Created", "Checkpointed", "Running", "Checkpointed", "Succeeded"]


def test_more_steps_start_a_finished_run_again_and_its_old_success_does_not_end_it():
    run, success = Run(), ended(0, step=10, checkpoint_step=10, checkpoint="c", succeeded=True)
    run.edit(steps=12)
    assert run.look(pods=pods(), trainer_exit=success, progress=Progress(step=12)).phase == "Running"
    run.edit(steps=10)
    assert run.look(pods=pods(), trainer_exit=success).phase == "Succeeded"
    run.edit(steps=12)
    status = run.look(image="new", pods=pods(), trainer_exit=success)
    assert (status.phase, status.attempt, status.image, status.completion_time) == ("Pending", 2, "new", None)
    assert earlier_trainer(status, pods()) and not earlier_trainer(status, pods(trainer={"over": True}))


def test_a_suspended_run_reports_the_step_that_its_trainer_saved_on_the_way_out():
    run = Run(deadlineSeconds=100)
    run.look(pods=pods(), progress=Progress(step=4))
    run.edit(suspend=True)
    assert run.look(pods=pods(trainer={"leaving": True})).phase == "Suspending"
    status = run.look(500, trainer_exit=ended(0, step=5, checkpoint_step=5, checkpoint="c"))
    assert (status.phase, status.step, status.last_checkpoint.step) == ("Suspended", 5, 5)
    run.edit(suspend=False)
    assert run.look(1000).phase == run.look(1099).phase == "Pending"
    assert run.look(1100).failure.reason == "DeadlineExceeded"


@pytest.mark.parametrize(
    ("role", "change", "step", "deaths", "reason"),
    [
        ("controller", {"exit": ended(3, "why")}, 5, 1, "RunFailed"),
        ("reward", {"exit": ended(2, "why")}, 0, 1, "BadInput"),
        ("trainer", {"exit": ended(137, "why")}, 5, 4, "CrashLoop"),
        ("trainer", {"exit": ended(137, "why")}, 5, 3, None),
        ("rollout", {"exit": ended(2, "the hub is away")}, 5, 1, None),
        ("trainer", {"exit": ended(3, "superseded"), "leaving": True}, 5, 0, None),
        ("trainer", {"exit": ended(3, "of an earlier attempt"), "attempt": "0"}, 5, 0, None),
    ],
)
def test_which_exits_fail_a_run(role, change, step, deaths, reason):
    run = Run()
    status = run.look(pods=pods(**{role: change}), progress=Progress(step=step), deaths={role: deaths})
    assert (status.failure and status.failure.reason) == reason
    if reason:
        assert status.failure.cause.endswith("why") and run.look(pods=pods()).phase == "Failed"


def test_only_a_role_with_no_ready_pod_runs_into_the_startup_deadline():
    stuck = {"started": False, "ready": False, "problem": Problem("Unschedulable", "no GPU")}
    run = Run(startupSeconds=100, rollout={"replicas": 2})
    one_short = [*pods(), pods(rollout=stuck)[ROLES.index("rollout")]]
    status = run.look(500, pods=one_short)
    assert (status.phase, status.message, status.condition("Ready").status) == ("Running", "rollout: no GPU", "False")
    assert run.look(600, pods=pods(trainer=stuck)).phase == run.look(699, pods=pods(trainer=stuck)).phase == "Pending"
    failure = run.look(700, pods=pods(trainer=stuck)).failure
    assert failure.reason == "Unschedulable" and failure.cause.endswith("trainer: no GPU")


def test_a_trainer_that_never_gets_ready_does_not_keep_the_pods_for_ever():
    run = Run(startupSeconds=100)
    assert run.look(99, pods=pods(trainer={"ready": False})).phase == "Starting"
    assert run.look(100, pods=pods(trainer={"ready": False})).failure.reason == "StartupTimedOut"


def test_tidying_a_failed_run_up_does_not_start_it_and_mending_it_does():
    run = Run(deadlineSeconds=5, image="mistyped")
    run.look(5)
    run.edit(ttlSecondsAfterFinished=0, storage={"deleteWithRun": True}, rollout={"replicas": 2})
    assert run.look(6).phase == "Failed"
    run.edit(deadlineSeconds=50)
    assert run.look(7).phase == "Pending"
    run.edit(image=None)
    assert run.look(8, image="new").image == "old"


def test_a_spec_that_an_operator_could_not_read_runs_under_one_that_can():
    run = Run()
    run.status = refuse(run.status, Seen(1, START), "unreadable")
    assert run.status.failure.reason == "InvalidSpec" and run.look().phase == "Pending"


def test_one_dying_replica_does_not_fail_a_run_with_sound_ones():
    dying = replace(pods()[ROLES.index("rollout")], name="dying", ready=False, exit=ended(137, "why"))
    status = Run(rollout={"replicas": 2}).look(pods=[*pods(), dying], deaths={"dying": 9})
    assert status.phase == "Running" and status.last_restart.startswith("dying died")


def test_a_trainer_that_is_evicted_again_and_again_fails_the_run_unless_it_gets_further():
    def outcome(progress_of):
        run, tally, evicted = Run(), Tally(), []
        for number in range(5):
            now = [*pods(trainer={"started": False, "ready": False}), *evicted]
            run.look(pods=now, deaths=tally.deaths(run.status, now, progress_of(number)))
            evicted.append(replace(now[0], name=f"old-{number}", over=True, eviction="Evicted: low on disk"))
        return run.status.failure

    assert outcome(lambda _: None).cause == "trainer died 4 times without a new step: Evicted: low on disk"
    assert outcome(lambda number: Progress(step=number)) is None


def test_a_ready_trainer_that_does_not_answer_is_reported():
    run, tally = Run(), Tally()
    for _ in range(12):
        tally.deaths(run.status, pods(), None)
    assert run.look(pods=pods(), unreachable=tally.unreachable).condition("Ready").reason == "Unreachable"


def test_a_run_whose_image_is_too_old_for_the_new_pods_saves_and_resumes_on_the_new_one():
    run = Run()
    run.look(pods=pods(), progress=Progress(step=3, notice="a checkpoint is damaged"))
    assert run.status.notice and "Notice" in run.told
    run.status = run.status.model_copy(update={"pod_contract": None})
    upgraded = run.look(9, "new", pods=pods())
    assert (upgraded.attempt, upgraded.image, upgraded.step) == (2, "new", 3) and earlier_trainer(upgraded, pods())
    assert run.look(20, "newer", pods=pods(2)).image == "new"
