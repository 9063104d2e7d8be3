"""Faults for a live `headway run` with a tiny model, and a run that suffers a list of them."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack
from functools import partial

import psutil
import redis

from tests.support.runs import HEADWAY, assert_each_step_and_draw_once, headway, is_gone, lines, services, wait_until
from tests.support.specs import write_run

ROLES = {
    "trainer": "trainer",
    "controller": "controller",
    "rollout": "rollout-0",
    "reward": "reward-0",
    "redis": "redis",
}
STALL_SECONDS = 15
"""So a silent process is killed after five."""


class Victim:
    def __init__(self, folder, model, rng):
        self.rng, self.out, self.gap = rng, folder / "out", rng.randint(1, 5)
        self.file = write_run(
            folder,
            model,
            steps=10**6,
            stallSeconds=STALL_SECONDS,
            checkpoint={"everySteps": rng.choice([1, 3, 10]), "keep": rng.choice([1, 2])},
            adaptiveAsync={"maxVersionGap": self.gap, "minAsyncRatio": 1, "maxAsyncRatio": 1},
        )
        self.furthest, self._messages, self._stack = 0, folder / "messages", ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start(self):
        with self._messages.open("a") as messages:
            command = [*HEADWAY, "run", self.file, "--output", self.out]
            self.launcher = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=messages)
        self._stack.enter_context(self.launcher)
        self._stack.callback(self.launcher.kill)

    def process(self, role):
        return psutil.Process(services(self.out)[ROLES[role]]["pid"])

    def step(self):
        assert self.launcher.poll() is None, self._messages.read_text()
        if (log := self.out / "metrics.jsonl").exists():
            with log.open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - 2000))
                whole = file.read().split(b"\n")[1:-1]
            self.furthest = max([self.furthest, *(json.loads(line)["step"] for line in whole)])
        return self.furthest

    def recover(self):
        """Until it is further than it has been, by more than the groups that it had in hand could take it."""
        goal = self.step() + self.gap + 3
        wait_until(lambda: self.step() >= goal)

    def finish(self):
        """Stop it, and let it run to an end that leaves no draw in flight."""
        assert "Error" not in self._messages.read_text(), "a service crashed by itself"
        self.launcher.terminate()
        assert self.launcher.wait() == 143, self._messages.read_text()
        steps = json.loads((self.out / "result.json").read_text())["step"] + self.gap + 2
        done = headway("run", self.file, "--output", self.out, "--set", f"steps={steps}")
        assert done.returncode == 0, done.stderr
        assert_each_step_and_draw_once(self.out, steps)
        gap = max(line["version_gap_max"] for line in lines(self.out / "metrics.jsonl"))
        assert gap <= self.gap
        assert len(list((self.out / "checkpoints").iterdir())) <= 2 and not list(self.out.glob(".staging/*"))
        return f"{steps} steps, each draw once, largest gap {gap} of {self.gap}"


def signalled(role, number, run):
    (process := run.process(role)).send_signal(number)
    wait_until(lambda: run.step() and is_gone(process))


def two_at_once(run):
    for process in [run.process(role) for role in run.rng.sample(sorted(ROLES), 2)]:
        process.kill()


def emptied(run):
    with redis.Redis.from_url(run.process("controller").environ()["HEADWAY_REDIS"]) as client:
        client.flushall()


def killed_in_a_save(run):
    trainer = run.process("trainer")
    while run.step():
        time.sleep(run.rng.uniform(0, 0.01))
        trainer.suspend()
        wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED)
        if list(run.out.glob(".staging/*")):
            return trainer.kill()
        trainer.resume()


def launcher_killed(run):
    children = psutil.Process(run.launcher.pid).children(recursive=True)
    run.launcher.kill()
    wait_until(lambda: all(map(is_gone, children)), 10)
    run.start()


FAULTS = {
    **{
        (role, number.name): partial(signalled, role, number)
        for role in ROLES
        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
    },
    ("redis", "emptied"): emptied,
    ("trainer", "killed in a save"): killed_in_a_save,
    ("launcher", "SIGKILL"): launcher_killed,
    ("any two", "SIGKILL"): two_at_once,
}


def suffer(folder, model, faults, rng):
    """Return the seconds that it took to recover from each, and how the run ended."""
    seconds = []
    with Victim(folder, model, rng) as run:
        run.recover()
        for fault in faults:
            time.sleep(rng.uniform(0, 0.3))
            began = time.monotonic()
            FAULTS[fault](run)
            run.recover()
            seconds.append(time.monotonic() - began)
        return seconds, run.finish()
