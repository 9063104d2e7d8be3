"""What a trainer owes to the one before it. Kubernetes starts another whenever one exits, or is only told to."""

import asyncio
import fcntl
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO

from obstore.exceptions import PermissionDeniedError, UnauthenticatedError

from headway.errors import BadInputError, RunFailedError
from headway.runtime.service import Service
from headway.runtime.storage import RunStorage
from headway.tasks.identity import check_same_run
from headway.trainer.reporting import report_checkpoint, report_figures

log = logging.getLogger(__name__)


@asynccontextmanager
async def take_turn(service: Service) -> AsyncIterator[None]:
    """In a folder, wait for a trainer that is still saving: a claim now would make it lose those steps."""
    storage = await asyncio.to_thread(_open, service)
    if not storage.folder:
        yield
        return
    (storage.folder / "history").mkdir(exist_ok=True)
    with (storage.folder / "history" / "lock").open("w") as lock:
        await service.unless_stopped(_acquire(lock))
        yield


def has_work_left(service: Service) -> bool:
    """If the run has ended, say so again in the same way, with no model loaded."""
    storage = RunStorage(service.output)
    report_figures(service.progress, storage.last_metrics())
    report_checkpoint(service.progress, storage)
    result = storage.read_json("result.json")
    if not result or result.get("run") != service.run_id:
        return True
    if result["outcome"] == "failed":
        raise RunFailedError(result["cause"])
    service.progress.succeeded = result["outcome"] == "succeeded" and result["step"] >= service.spec.steps
    return not service.progress.succeeded


def _open(service: Service) -> RunStorage:
    try:
        storage = RunStorage(service.output)
        check_same_run(storage, service.spec, None, "change `storage`")
    except (PermissionDeniedError, UnauthenticatedError, PermissionError, FileNotFoundError) as error:
        raise BadInputError(f"cannot use {service.output} as run storage: {str(error).splitlines()[0]}") from None
    return storage


async def _acquire(lock: IO[str]) -> None:
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("waiting for the trainer before this one to exit")
            await asyncio.sleep(2)
