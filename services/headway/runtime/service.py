"""What a service is given."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from headway.runtime.rpc import Access
from headway.runtime.watchdog import Watchdog
from headway.spec.models import Spec
from headway.wire.live_pb2 import Progress

Result = TypeVar("Result")


class StoppedError(Exception):
    """The service was told to stop."""


@dataclass
class Service:
    role: str
    spec: Spec
    run_id: str
    access: Access
    output: str
    """The run folder: a path, or an object store's URL."""
    redis_url: str = field(repr=False)
    controller_address: str
    trainer_address: str
    listen_address: str | None = None
    """Where to serve gRPC, if that differs from the address that the others know this service by."""
    model_folder: Path | None = None
    cores_folder: Path | None = None
    workspace: Path | None = None
    """A folder through which files pass on their way to and from an object store."""
    ready: bool = False
    progress: Progress = field(default_factory=Progress)
    """Only the trainer has any."""
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    @cached_property
    def watchdog(self) -> Watchdog:
        return Watchdog(self.spec.patience_seconds)

    @property
    def shares_its_device(self) -> bool:
        """A local run's trainer and engines do. In a cluster, each pod has its own."""
        return self.cores_folder is not None

    async def unless_stopped(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Raises StoppedError, and gives the work up, if the service is told to stop first."""
        return await first_of(work, self._stopped())

    async def until_stopped(self, *loops: Coroutine[Any, Any, Any]) -> None:
        """Run the loops until the service is told to stop or one of them raises."""
        await first_of(*loops, self.stopping.wait())

    async def _stopped(self) -> Any:
        await self.stopping.wait()
        raise StoppedError


async def first_of(*works: Coroutine[Any, Any, Result]) -> Result:
    """What the first to end returns or raises. The others are cancelled, and not waited for."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        errors = [task.exception() for task in tasks if task.done()]
    finally:
        for task in tasks:
            task.cancel()
    error = errors[0]
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error:
        raise error
    return next(task for task in tasks if task.done()).result()
