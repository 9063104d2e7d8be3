"""Sharing one machine's cores between the engine and the trainer.

Two processes that each run a thread for every core spend their time waiting at barriers, and a fixed split idles half
the machine whenever one of them waits. So each locks a file while it computes, and takes its share among the lockers.
"""

import asyncio
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
_LOOK_EVERY_SECONDS = 0.02
_THREAD = ThreadPoolExecutor(1, "compute")


async def compute(work: Callable[..., Result], *arguments: Any) -> Result:
    """Do it on the one thread of this process that may run torch's operations on the CPU, loading a model included.

    Each thread that does gets its own OpenMP workers. With more workers than cores, even idle ones, libgomp puts
    them to sleep after every operation, and a decode step takes over twice as long. An engine keeps the thread for as
    long as it runs, so in its process later work goes through the engine.
    """
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)


class CoreShare:
    def __init__(self, folder: Path | None = None) -> None:
        """With no folder, the process has the machine to itself."""
        self._cores = torch.get_num_threads()
        self._flag = folder / str(os.getpid()) if folder else None
        self._looked_at = 0.0

    @contextmanager
    def busy(self) -> Iterator[None]:
        if not self._flag:
            yield
            return
        with self._flag.open("w") as flag:
            fcntl.flock(flag, fcntl.LOCK_EX)
            self.adjust()
            yield

    def adjust(self) -> None:
        """Cheap enough to call between any two operations, from the thread that computes."""
        if not self._flag or time.monotonic() - self._looked_at < _LOOK_EVERY_SECONDS:
            return
        self._looked_at = time.monotonic()
        others = sum(_is_locked(flag) for flag in self._flag.parent.iterdir() if flag != self._flag)
        threads = max(1, self._cores // (1 + others))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


def _is_locked(path: Path) -> bool:
    with path.open() as flag:
        try:
            fcntl.flock(flag, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
