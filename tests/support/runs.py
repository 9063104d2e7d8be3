"""Driving `headway run` as a user does."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

HEADWAY = [sys.executable, "-m", "headway"]


def headway(*arguments, **options):
    return subprocess.run([*HEADWAY, *map(str, arguments)], capture_output=True, text=True, **options)


@contextmanager
def running(*arguments, **options):
    """In a process group of its own, as under a shell."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*HEADWAY, "run", *map(str, arguments)], process_group=0, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.05)


def wait_for_step(process, output, step):
    wait_until(lambda: process.poll() is not None or len(lines(output / "metrics.jsonl")) >= step)
    assert process.poll() is None, process.communicate()


def services(output):
    return json.loads((output / "services.json").read_text())


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_each_step_and_draw_once(output, steps, batch=4, under_way=0):
    """`under_way` draws may be missing: those in hand when the run was stopped or cut short."""
    assert [line["step"] for line in lines(output / "metrics.jsonl")] == list(range(1, steps + 1))
    groups = lines(output / "groups.jsonl")
    draws = {group["draw"] for group in groups}
    assert len(draws) == len(groups) and draws <= set(range(len(groups) + under_way))
    trained = [group["step"] for group in groups if group["outcome"] == "trained"]
    assert trained == [step for step in range(1, steps + 1) for _ in range(batch)]
