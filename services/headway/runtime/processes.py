"""Child processes that cannot outlive their parent, however it ends."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The keeper leads the process group and waits on a pipe that only the parent can write to. When the parent closes
# the pipe or dies, the keeper removes the scratch folder and kills the group. This needs no prctl, which macOS lacks.
_KEEPER = 'trap "" HUP INT TERM; read -r _; [ -z "$1" ] || rm -rf -- "$1"; kill -s KILL 0'


class ProcessGroup:
    """Its members, and whatever they start, are also out of reach of the terminal's Ctrl-C."""

    def __init__(self, scratch: Path | None = None) -> None:
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "headway-keeper", str(scratch or "")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str | os.PathLike[str]], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=self._keeper.pid, **options)
        self._members = [member for member in self._members if member.poll() is None] + [process]
        return process

    def close(self) -> None:
        self._keeper.communicate()
        for member in self._members:
            member.kill()
            member.wait()
