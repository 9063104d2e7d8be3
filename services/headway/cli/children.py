"""The processes of a local run."""

import http.client
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from headway.runtime.environment import DEFAULT_ENVIRONMENT
from headway.runtime.last_words import LastWords
from headway.runtime.processes import ProcessGroup


class Child:
    """A process that can be started again, with its output in a log file."""

    def __init__(self, name: str, command: Sequence[str], group: ProcessGroup, logs: Path) -> None:
        self.name = name
        self.log = logs / f"{name}.log"
        self.deaths = 0
        """Since the run last got further than it had been."""
        self.process: subprocess.Popen[bytes]
        self._command = command
        self._group = group

    def start(self) -> None:
        self._spawn(os.environ)

    def cause(self) -> str:
        """Why it ended."""
        if self.process.returncode == -9:
            return "it was killed by signal 9, which often means that the machine ran out of memory"
        return f"it ended with status {self.process.returncode}"

    def _spawn(self, environment: Mapping[str, str]) -> None:
        with self.log.open("ab") as log:
            self.process = self._group.start(self._command, stdout=log, stderr=log, env=environment)


class ServiceChild(Child):
    def __init__(
        self, name: str, role: str, wiring: Mapping[str, str], group: ProcessGroup, logs: Path, scratch: Path
    ) -> None:
        # -P keeps the working directory off the path: a user's random.py there must not replace Python's.
        super().__init__(name, [sys.executable, "-P", "-m", "headway", "service", role], group, logs)
        self.port = 0
        self._wiring = wiring
        self._termination_log = scratch / f"{name}.cause"
        self._ready = False

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._ready = False
        self._termination_log.unlink(missing_ok=True)
        own = {"HEADWAY_HTTP": f"127.0.0.1:{self.port}", "HEADWAY_TERMINATION_LOG": str(self._termination_log)}
        self._spawn({**DEFAULT_ENVIRONMENT, **os.environ, **self._wiring, **own})

    def cause(self) -> str:
        written = self._termination_log.read_text(encoding="utf-8") if self._termination_log.exists() else ""
        return LastWords.decode(written).cause or super().cause()

    def is_ready(self) -> bool:
        if not self._ready:
            try:
                with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=0.2)) as connection:
                    connection.request("GET", "/readyz")
                    self._ready = connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):  # It is not listening yet, or is busy loading.
                return False
        return self._ready
