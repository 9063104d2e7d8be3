"""What a service is given, and the process that hosts it."""

import asyncio
import importlib
import logging
import signal
import traceback
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from headway.errors import RunError
from headway.runtime.health import health_server
from headway.runtime.last_words import LastWords
from headway.spec.models import Spec
from headway.wire.live_pb2 import Progress

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class StoppedError(Exception):
    """The service was told to stop."""


@dataclass
class Service:
    role: str
    spec: Spec
    run_id: str
    output: str
    """The run folder: a path, or an object store's URL."""
    redis_url: str
    controller_address: str
    trainer_address: str
    listen_address: str | None = None
    """Where to serve gRPC, if that differs from the address that the others know this service by."""
    model_folder: Path | None = None
    cores_folder: Path | None = None
    ready: bool = False
    progress: Progress = field(default_factory=Progress)
    """Only the trainer has any."""
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def shares_its_device(self) -> bool:
        """A local run's trainer and engines do. In a cluster, each pod has its own."""
        return self.cores_folder is not None

    async def unless_stopped(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Raises StoppedError, and gives the work up, if the service is told to stop first."""
        task, stop = asyncio.create_task(work), asyncio.create_task(self.stopping.wait())
        try:
            await asyncio.wait([task, stop], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise StoppedError
            return task.result()
        finally:
            task.cancel()
            stop.cancel()

    async def until_stopped(self, *loops: Coroutine[Any, Any, Any]) -> None:
        """Run the loops until the service is told to stop or one of them raises."""
        tasks = [asyncio.create_task(loop) for loop in (*loops, self.stopping.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            error = task.exception()
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if error:
                raise error


async def host(service: Service, http_address: str, termination_log: Path | None) -> int:
    """Run the role's `serve` beside its HTTP endpoints. Return an exit status, and leave last words."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, service.stopping.set)
    try:
        async with health_server(http_address, lambda: service.ready):
            # Importing torch takes seconds, during which /healthz must answer.
            role = await asyncio.to_thread(importlib.import_module, f"headway.{service.role}.service")
            await role.serve(service)
    except StoppedError:
        cause, status = "", 0
    except RunError as error:
        cause, status = str(error), error.exit_status
    except Exception:  # The last handler of the process: whoever started it restarts it.
        cause, status = traceback.format_exc(), 1
    else:
        cause, status = "", 0
    if cause:
        log.error("%s", cause)
    if termination_log:
        termination_log.write_bytes(LastWords(cause, service.progress).encode())
    return status
