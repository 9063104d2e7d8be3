"""A quick share of `make chaos`, and the faults that need a run set up for them."""

import json
import os
import random
import shlex
import signal
import subprocess

import psutil
import pytest
import redis

from tests.chaos.faults import suffer
from tests.support.runs import (
    HEADWAY,
    assert_each_step_and_draw_once,
    lines,
    running,
    services,
    wait_for_step,
    wait_until,
)
from tests.support.specs import GATED, SYNCHRONOUS, write_run

# A service's model hangs when it finds a file with its role's name, which it takes away.
HANG = """
import pathlib, sys, time

if role := {"trainer", "rollout"}.intersection(sys.orig_argv):
    import torch

    def hang_if_told(*_):
        if (order := pathlib.Path(__file__).with_name(min(role))).exists():
            order.unlink()
            time.sleep(3600)

    torch.nn.modules.module.register_module_forward_pre_hook(hang_if_told)
"""


def test_a_run_survives_a_fault_of_each_role(tmp_path, tiny_model):
    """Also pitfall 15, for a replica that dies."""
    faults = [
        ("rollout", "SIGKILL"),
        ("reward", "SIGTERM"),
        ("controller", "SIGSTOP"),
        ("redis", "SIGSTOP"),
        ("trainer", "killed in a save"),
    ]
    suffer(tmp_path, tiny_model(), faults, random.Random(0))
    restarts = [line for line in (tmp_path / "messages").read_text().splitlines() if line.startswith("Restarting")]
    assert [line.split()[1] for line in restarts] == ["rollout-0:", "reward-0:", "controller:", "redis:", "trainer:"]
    assert "answered no health check" in restarts[2]


def test_a_stuck_stage_is_named_shows_its_stacks_and_is_restarted(tmp_path, tiny_model):
    """Pitfall 15, for a replica that hangs: the run is synchronous, so the batch cannot leave without its groups."""
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(HANG)
    run = write_run(tmp_path, tiny_model(), rewards=GATED, steps=9, stallSeconds=15, adaptiveAsync=SYNCHRONOUS)
    out, options = tmp_path / "out", ["--set=model.gpuKernels=false", "--set=checkpoint.everySteps=1"]
    (tmp_path / "hold_at").write_text("2")
    with running(run, "--output", out, *options, env=os.environ | {"PYTHONPATH": hooks}) as launcher:
        for role, reached in (("rollout", 2), ("trainer", 6)):
            wait_for_step(launcher, out, reached)
            (hooks / role).touch()
            (tmp_path / "hold_at").write_text(str(reached + 4))
        _, messages = launcher.communicate()
    assert launcher.returncode == 0, messages
    for name, stage in (("rollout-0", "generation"), ("trainer", "training step")):
        assert f"Restarting {name}: it was stuck in {stage}" in messages
        assert "in hang_if_told" in (out / "logs" / f"{name}.log").read_text()
    assert_each_step_and_draw_once(out, 9)


def test_a_paused_trainer_that_wakes_after_its_successor_commits_nothing_and_deletes_nothing(tmp_path, tiny_model):
    run = write_run(tmp_path, tiny_model(), rewards=GATED, steps=99, checkpoint={"everySteps": 20, "keep": 1})
    out = tmp_path / "out"

    def stored():
        files = (path for path in out.rglob("*") if path.is_file() and path.parent != out / "logs")
        return {path: path.read_bytes() for path in files}

    (tmp_path / "hold_at").write_text("22")
    with running(run, "--output", out) as launcher:
        wait_for_step(launcher, out, 22)
        wait_until(lambda: (out / "history/records/00000002.json").exists())
        old = psutil.Process(services(out)["trainer"]["pid"])
        launcher.send_signal(signal.SIGSTOP)  # Or it would kill the paused one.
        old.suspend()
        environment = old.environ() | {"HEADWAY_HTTP": "127.0.0.1:0", "HEADWAY_TERMINATION_LOG": os.devnull}
        (tmp_path / "hold_at").write_text("42")
        with subprocess.Popen(old.cmdline(), env=environment) as successor:
            try:
                wait_until(lambda: [path.name for path in out.glob("checkpoints/*")] == ["step-000040-owner-2"])
                successor.send_signal(signal.SIGSTOP)
                wait_until(lambda: psutil.Process(successor.pid).status() == psutil.STATUS_STOPPED)
                before = stored()
                old.terminate()  # It has steps that it has not saved, and now wants to.
                old.resume()
                wait_until(lambda: old.status() == psutil.STATUS_ZOMBIE)
                assert stored() == before
            finally:
                successor.kill()
    assert "another trainer has taken over" in (out / "logs" / "trainer.log").read_text()


def test_a_full_redis_fails_the_run_with_that_cause_after_a_checkpoint(tmp_path, tiny_model, redis_url):
    run, out = write_run(tmp_path, tiny_model(), steps=10**6, redis={"url": redis_url}), tmp_path / "out"
    with running(run, "--output", out, "--set=checkpoint.everySteps=1000000") as launcher:
        wait_for_step(launcher, out, 3)
        redis.Redis.from_url(redis_url).config_set("maxmemory", 1)
        _, messages = launcher.communicate()
    assert launcher.returncode == 1 and "Redis is full" in messages and "Restarting" not in messages
    assert json.loads((out / "result.json").read_text())["step"] == len(lines(out / "metrics.jsonl")) >= 3


def test_a_full_disk_fails_the_run_with_that_cause_and_it_resumes_once_there_is_room(tmp_path, tiny_model):
    run, disk = write_run(tmp_path, tiny_model(), steps=20, checkpoint={"everySteps": 1, "keep": 20}), tmp_path / "disk"
    disk.mkdir()
    train = shlex.join([*HEADWAY, "run", str(run), "--output", "disk/out"])
    script = f"""
        mount -t tmpfs -o size=2m none disk || exit 77
        {train} 2>full; echo $? >>full
        mount -o remount,size=50m disk && {train} >resumed && cp -r disk/out out
    """
    if subprocess.run("unshare --map-root-user --mount true", shell=True).returncode:
        pytest.skip("a small disk needs a mount namespace")
    done = subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", script], cwd=tmp_path)
    if done.returncode == 77:
        pytest.skip("a small disk needs a tmpfs")
    *messages, saved, status = (tmp_path / "full").read_text().splitlines()
    assert (done.returncode, status) == (0, "1") and "No space left on device" in messages[-1]
    assert (tmp_path / "resumed").read_text().startswith(f"step {int(saved.split()[1]) + 1}/20")
    assert_each_step_and_draw_once(tmp_path / "out", 20)
