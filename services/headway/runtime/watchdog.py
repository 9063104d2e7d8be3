"""Ending a service that is stuck, with its stacks in the log, so that it is started again."""

import asyncio
import faulthandler
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from headway.errors import FaultError

_TICK_SECONDS = 0.5


@dataclass(eq=False)
class _Stage:
    name: str
    progress: Callable[[], object]
    limit: float
    seen: object = None
    idle: float = 0


class Watchdog:
    """It counts its own ticks, and not the time, so a machine that was paused is not taken for a stuck one."""

    def __init__(self, patience_seconds: float) -> None:
        self._patience = patience_seconds
        self._stages: set[_Stage] = set()

    @contextmanager
    def stage(
        self, name: str, progress: Callable[[], object] = lambda: None, extra_seconds: float = 0
    ) -> Iterator[None]:
        """Within it, what `progress` gives must keep changing. Any thread may enter one."""
        self._stages.add(stage := _Stage(name, progress, self._patience + extra_seconds, progress()))
        try:
            yield
        finally:
            self._stages.remove(stage)

    def calling_redis(self) -> AbstractContextManager[None]:
        """It gets twice as long, so that if Redis itself is stuck, its own restart comes first."""
        return self.stage("a call to Redis", extra_seconds=self._patience)

    async def run(self, silence_seconds: float) -> None:
        """Raises when a stage is stuck. If the loop itself is, whoever checks our health ends us after that silence."""
        while True:
            faulthandler.dump_traceback_later(0.75 * silence_seconds)  # This needs neither the loop nor the GIL.
            await asyncio.sleep(_TICK_SECONDS)
            for stage in list(self._stages):
                now = stage.progress()
                stage.idle, stage.seen = stage.idle + _TICK_SECONDS if now == stage.seen else 0, now
                if stage.idle > stage.limit:
                    dump_stacks()
                    raise FaultError(f"it was stuck in {stage.name} for {stage.limit:.0f} s; its log has the stacks")


def dump_stacks() -> None:
    """Of every thread, and of each place at which a task waits."""
    with suppress(OSError):
        faulthandler.dump_traceback()
        for stack in {_awaited_by(task) for task in asyncio.all_tasks()}:
            print(f"Task (most recent call last):\n{stack}", file=sys.stderr, flush=True)


def _awaited_by(task: asyncio.Task[object]) -> str:
    """A task's own `print_stack` stops at its outermost coroutine."""
    lines: list[str] = []
    awaited: object = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}\n')
        awaited = getattr(awaited, "cr_await", None)
    return "".join(lines)
