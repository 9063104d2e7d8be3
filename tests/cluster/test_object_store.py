"""A local run whose folder is in a real MinIO. It is here because `make test-cluster` installs that."""

import json
import os
import random
import signal
import time

import pytest

from headway.runtime.storage.origin import find_origin
from headway.runtime.storage.run import RunStorage
from headway.runtime.storage.store import StorageError, Store
from tests.support.minio import Minio
from tests.support.runs import assert_each_step_and_draw_once, headway, lines, running, wait_until
from tests.support.specs import GATED, write_run
from tests.support.stored import claimed, commit

URL = "s3://bucket/runs/a run"


def test_a_run_outlasts_a_second_run_a_minute_without_its_store_and_a_kill(tmp_path, tiny_model, monkeypatch):
    rewards = GATED.replace('(here / "out" / "metrics.jsonl")', 'next(here.glob("first/runs/*/metrics.jsonl"))')
    run = write_run(tmp_path, tiny_model(), rewards=rewards, steps=60, checkpoint={"everySteps": 5})
    first, second, empty, minio = (*(tmp_path / name for name in ("first", "second", "empty")), Minio(tmp_path / "s3"))
    for folder in (first, second, empty):
        folder.mkdir()
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)

    def trained():
        return [line for log in first.glob("runs/*/metrics.jsonl") for line in lines(log)]

    (tmp_path / "hold_at").write_text("11")
    with minio, running(run, "--output", URL, cwd=first) as launcher:
        wait_until(lambda: RunStorage(URL).head.step == 10)
        refused = headway("run", run, "--output", URL, cwd=second)
        assert refused.returncode == 2 and f"another run is using {URL}" in refused.stderr

        minio.process.send_signal(signal.SIGSTOP)  # First it hangs, and then it is gone.
        (tmp_path / "hold_at").write_text("32")
        time.sleep(35)
        minio.__exit__()
        time.sleep(25)
        assert len(trained()) == 20, "it trains on while one save waits, and no further"
        minio.__enter__()
        wait_until(lambda: len(trained()) >= 32 and RunStorage(URL).head.step >= 30)
        os.killpg(launcher.pid, signal.SIGKILL)
        messages, before = launcher.communicate()[1], trained()
        assert f"{URL} does not answer" in messages and "Restarting" not in messages

        (tmp_path / "hold_at").write_text("1000")
        saved, resumed = RunStorage(URL).head.step, headway("run", run, "--output", URL, cwd=empty)
        assert resumed.returncode == 0 and resumed.stdout.startswith(f"step {saved + 1}/60"), resumed.stderr
        for file in Store("s3://bucket/runs").files_under("a run"):
            file.write_under(tmp_path / "copy")
    assert_each_step_and_draw_once(tmp_path / "copy", 60)
    assert lines(tmp_path / "copy/metrics.jsonl")[:saved] == before[:saved]
    assert json.loads((tmp_path / "copy/result.json").read_text())["outcome"] == "succeeded"
    assert len(list(tmp_path.glob("copy/checkpoints/*"))) == 2 and (tmp_path / "copy/model/model.safetensors").exists()


def test_a_file_of_many_parts_comes_back_whole_and_a_refusal_is_not_waited_out(tmp_path, monkeypatch):
    weights = random.Random(0).randbytes(40 << 20)
    with Minio(tmp_path / "s3") as minio:
        for name, value in minio.environment.items():
            monkeypatch.setenv(name, value)
        storage = claimed(URL, workspace=tmp_path)
        for step in (1, 2):
            commit(storage, step, weights, keep=1, keepModels=True)
        assert [file.name for file in storage.store.files_under("checkpoints/step-000001-owner-1")] == ["model/weights"]
        origin, folder = find_origin(f"{URL}/checkpoints/step-000001-owner-1")
        with origin.on_disk(folder, storage) as model:
            assert (model / "weights").read_bytes() == weights
        with pytest.raises(StorageError, match="bucket does not exist"):
            Store("s3://absent/run", patience_seconds=3600).check_usable()
