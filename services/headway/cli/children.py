"""The processes of a local run, and whether each still answers."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import redis

from headway.runtime.environment import DEFAULT_ENVIRONMENT
from headway.runtime.last_words import LastWords
from headway.runtime.processes import ProcessGroup
from headway.runtime.redis_server import ping
from headway.spec.models import Spec


class Child:
    """A process that can be started again, with its output in a log file. It is killed if it falls silent."""

    def __init__(self, name: str, command: Sequence[str], group: ProcessGroup, logs: Path, spec: Spec) -> None:
        self.name = name
        self.log = logs / f"{name}.log"
        self.deaths = 0
        """Since the run last got further than it had been."""
        self.restart_at: float | None = None
        self.is_ready = False
        self.process: subprocess.Popen[bytes]
        self._command = command
        self._group = group
        self._spec = spec
        self._killed_for = ""

    def start(self) -> None:
        self.restart_at, self.is_ready, self._killed_for = None, False, ""
        with self.log.open("ab") as log:
            self.process = self._group.start(self._command, stdout=log, stderr=log, env=self._prepare())
        threading.Thread(target=self._watch, args=[self.process], daemon=True).start()

    def cause(self) -> str:
        """Why it ended."""
        if self.process.returncode == -9:
            return self._killed_for or "it was killed by signal 9, which often means that the machine ran out of memory"
        return f"it ended with status {self.process.returncode}"

    def _prepare(self) -> Mapping[str, str]:
        """Return its environment."""
        return os.environ

    def ask(self, seconds: float) -> bool | None:
        """Whether it is ready. None if it does not answer."""
        raise NotImplementedError

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        silent = loading = 0.0
        while process.poll() is None:
            # Loading a library can keep a service from answering for a while.
            limit = self._spec.silence_seconds if self.is_ready else max(30, self._spec.patience_seconds)
            began = time.monotonic()
            time.sleep(0.5 if self.is_ready else 0.1)
            answer = self.ask(limit / 4)
            spent = min(time.monotonic() - began, limit / 3)  # The whole machine may have been paused.
            if process.poll() is not None:
                return
            self.is_ready |= bool(answer)
            silent, loading = silent + spent if answer is None else 0, 0 if self.is_ready else loading + spent
            if silent > limit:
                self._killed_for = f"it was stuck, and answered no health check for {limit:.0f} s"
                process.kill()
            elif loading > self._spec.startup_seconds:
                self._killed_for = f"it was not ready after {self._spec.startup_seconds} s (startupSeconds)"
                process.send_signal(signal.SIGUSR1)  # For its stacks.
                time.sleep(1)
                process.kill()


class RedisChild(Child):
    def __init__(self, command: Sequence[str], url: str, group: ProcessGroup, logs: Path, spec: Spec) -> None:
        super().__init__("redis", command, group, logs, spec)
        self._url = url

    def ask(self, seconds: float) -> bool | None:
        try:
            ping(self._url, seconds)
        except redis.RedisError:
            return None
        return True


class ServiceChild(Child):
    def __init__(
        self, name: str, wiring: Mapping[str, str], group: ProcessGroup, logs: Path, scratch: Path, spec: Spec
    ) -> None:
        # -P keeps the working directory off the path: a user's random.py there must not replace Python's.
        command = [sys.executable, "-P", "-m", "headway", "service", name.partition("-")[0]]
        super().__init__(name, command, group, logs, spec)
        self.port = 0
        self._wiring = wiring
        self._termination_log = scratch / f"{name}.cause"

    def last_words(self) -> LastWords:
        return LastWords.decode(self._termination_log.read_text(encoding="utf-8"))

    def cause(self) -> str:
        return self.last_words().cause or super().cause()

    def _prepare(self) -> Mapping[str, str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._termination_log.write_text("\n")  # Its words then have a place even on a full disk.
        own = {"HEADWAY_HTTP": f"127.0.0.1:{self.port}", "HEADWAY_TERMINATION_LOG": str(self._termination_log)}
        return {**DEFAULT_ENVIRONMENT, **os.environ, **self._wiring, **own}

    def ask(self, seconds: float) -> bool | None:
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)) as connection:
                connection.request("GET", "/readyz")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return None
