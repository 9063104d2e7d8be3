import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from headway.errors import BadInputError, RunFailedError
from headway.runtime.storage import presence
from headway.runtime.storage.presence import MARK, present
from headway.runtime.storage.run import RunStorage
from headway.trainer.succession import has_work_left, wait_for_turn
from tests.support.runs import wait_until
from tests.support.specs import make_service
from tests.support.stored import claimed, commit


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(presence, "_BEAT_SECONDS", 0.4)


def begun(folder, **settings):
    storage = wait_for_turn(make_service(folder, **settings))
    storage.claim("this")
    return storage


def finish(folder, outcome, cause=None):
    commit(storage := claimed(folder), 2, metrics={"reward": 0.5, "staleness": None})
    storage.write_result(outcome, cause, "this")


def work_is_left(folder, run_id="this", steps=2):
    return has_work_left(make_service(folder, run_id, steps=steps), RunStorage(folder))


def test_a_restart_after_success_reports_it_again_unless_there_are_more_steps(tmp_path):
    finish(tmp_path, "succeeded")
    assert not has_work_left(again := make_service(tmp_path, steps=2), RunStorage(tmp_path))
    assert (again.progress.succeeded, again.progress.step, again.progress.reward) == (True, 2, 0.5)
    assert work_is_left(tmp_path, steps=3) and work_is_left(tmp_path, "another")


def test_a_restart_after_failure_fails_again_and_a_new_attempt_does_not(tmp_path):
    finish(tmp_path, "failed", "the cause")
    with pytest.raises(RunFailedError, match="the cause"):
        work_is_left(tmp_path)
    assert work_is_left(tmp_path, "the next attempt")


@pytest.mark.parametrize(("run", "leaving"), [("this", True), ("another", False)])
def test_a_trainer_that_died_on_another_host_is_not_waited_for_long(tmp_path, run, leaving):
    begun(tmp_path).store.write(MARK, json.dumps({"run": run, "leaving": leaving, "host": "far", "pid": 1}).encode())
    wait_for_turn(make_service(tmp_path))
    assert not (tmp_path / MARK).exists()


def test_a_trainer_waits_for_the_one_before_to_save(tmp_path):
    first, leaving = begun(tmp_path), threading.Event()
    with ThreadPoolExecutor() as beside, present(str(tmp_path), first.history, "this", leaving.is_set):
        leaving.set()
        wait_until(lambda: (tmp_path / MARK).exists())
        second = beside.submit(wait_for_turn, make_service(tmp_path))
        time.sleep(2)
        commit(first, 2)
        assert not second.done()
    assert second.result().head.step == 2


def test_a_second_run_is_refused_while_the_first_is_at_work_even_before_its_first_checkpoint(tmp_path):
    first = begun(tmp_path)
    with present(str(tmp_path), first.history, "this", lambda: False):
        wait_until(lambda: (tmp_path / MARK).exists())
        identity = (tmp_path / "run.json").read_text()
        with pytest.raises(BadInputError, match="another run is using"):
            wait_for_turn(make_service(tmp_path, "another", seed=1))
        assert (tmp_path / "run.json").read_text() == identity
        commit(first, 1)
        wait_for_turn(make_service(tmp_path))  # Its own successor may fence it off.


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"model": {"name": "other"}}, "model"),
        ({"seed": 1}, "seed"),
        ({"algorithm": {"learningRate": 1}}, "algorithm.learningRate"),
        ({"startFrom": "/runs/other"}, "startFrom"),
    ],
)
def test_a_change_that_the_checkpoints_depend_on_is_refused_by_name(tmp_path, change, field):
    commit(begun(tmp_path, startFrom="/runs/old"), 1)
    with pytest.raises(BadInputError, match=f"another {field}, so") as refusal:
        wait_for_turn(make_service(tmp_path, **change))
    assert field == "model" or f"`startFrom: {tmp_path}`" in str(refusal.value)
    others = {"steps": 5000, "rollout": {"replicas": 3}, "adaptiveAsync": {"maxVersionGap": 1}}
    for settings in (others, {"startFrom": "/moved/old/"}):
        wait_for_turn(make_service(tmp_path, **settings))
