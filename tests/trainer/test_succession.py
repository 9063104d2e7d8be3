import asyncio

import pytest

from headway.errors import BadInputError, RunFailedError
from headway.runtime.service import Service
from headway.runtime.storage import LEAVING, LOGS, RunStorage
from headway.trainer import succession
from headway.trainer.succession import has_work_left, take_turn
from tests.support.specs import make_spec


def service(folder, run_id="this", **settings):
    return Service("trainer", make_spec(**{"steps": 2} | settings), run_id, str(folder / "run"), "", "", "")


def finish(folder, outcome, cause=None):
    storage = RunStorage(folder / "run")
    storage.claim()
    (folder / "staged").mkdir()
    storage.commit(2, folder / "staged", dict.fromkeys(LOGS, '{"step": 2, "reward": 0.5, "staleness": null}\n'), keep=1)
    storage.write_result(outcome, cause, "this")


def test_a_restart_after_success_reports_it_again_unless_there_are_more_steps(tmp_path):
    finish(tmp_path, "succeeded")
    assert not has_work_left(again := service(tmp_path))
    assert (again.progress.succeeded, again.progress.step, again.progress.reward) == (True, 2, 0.5)
    assert has_work_left(service(tmp_path, steps=3)) and has_work_left(service(tmp_path, "another"))


def test_a_restart_after_failure_fails_again_and_a_new_attempt_does_not(tmp_path):
    finish(tmp_path, "failed", "the cause")
    with pytest.raises(RunFailedError, match="the cause"):
        has_work_left(service(tmp_path))
    assert has_work_left(service(tmp_path, "the next attempt"))


def test_a_trainer_that_died_while_saving_is_not_waited_for_long(tmp_path, monkeypatch):
    async def take():
        async with take_turn(service(tmp_path)):
            pass

    monkeypatch.setattr(succession, "_PATIENCE_SECONDS", 1)
    asyncio.run(take())
    RunStorage(tmp_path / "run").write_json(LEAVING, {"beat": 1})
    asyncio.run(take())
    assert not (tmp_path / "run" / LEAVING).exists()


def test_a_trainer_waits_for_the_one_before_and_refuses_another_runs_folder(tmp_path):
    async def take(**settings):
        async with take_turn(service(tmp_path, **settings)):
            pass

    async def overlap():
        async with take_turn(first := service(tmp_path)):
            first.stopping.set()
            while not (tmp_path / "run" / LEAVING).exists():
                await asyncio.sleep(0.01)
            second = asyncio.create_task(take())
            await asyncio.sleep(0.5)
            assert not second.done()
            finish(tmp_path, "stopped")
        await second

    asyncio.run(overlap())
    with pytest.raises(BadInputError, match="another seed"):
        asyncio.run(take(seed=1))
