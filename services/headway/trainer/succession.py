"""What a trainer owes to the one before it. Kubernetes starts another whenever one exits, or is only told to."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from obstore.exceptions import BaseError as StoreError

from headway.errors import BadInputError, RunFailedError
from headway.runtime.service import Service
from headway.runtime.storage import LEAVING, RunStorage, check_writable
from headway.tasks.identity import check_same_run
from headway.trainer.reporting import report_checkpoint, report_figures

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20


@asynccontextmanager
async def take_turn(service: Service) -> AsyncIterator[None]:
    """Wait for a trainer that is still saving, since a claim now would make it lose those steps. Then be waited for."""
    storage = await asyncio.to_thread(_open, service)
    await service.unless_stopped(_wait_for_the_last(storage))
    done = asyncio.Event()
    beating = asyncio.create_task(_say_so_while_saving(storage, service.stopping, done))
    try:
        yield
    finally:
        done.set()
        if service.stopping.is_set():
            await beating
        beating.cancel()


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
        if storage.folder:
            check_writable(storage.folder)
        check_same_run(storage, service.spec, None, "change `storage`")
    except (StoreError, OSError) as error:
        raise BadInputError(f"cannot use {service.output} as run storage: {str(error).splitlines()[0]}") from None
    return storage


async def _wait_for_the_last(storage: RunStorage) -> None:
    """By watching its mark change, which needs no shared clock. A mark that stands still is a dead trainer's."""
    mark, still_for = None, 0
    while still_for < _PATIENCE_SECONDS and (now := await asyncio.to_thread(storage.read_json, LEAVING)):
        log.info("waiting for the trainer before this one to save")
        mark, still_for = now, still_for + 1 if now == mark else 0
        await asyncio.sleep(1)
    if mark:
        await asyncio.to_thread(storage.remove, LEAVING)


async def _say_so_while_saving(storage: RunStorage, stopping: asyncio.Event, done: asyncio.Event) -> None:
    await stopping.wait()
    with suppress(StoreError, OSError):  # If storage cannot be written, the save has the better error.
        while not done.is_set():
            await asyncio.to_thread(storage.write_json, LEAVING, {"beat": time.time()})
            with suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _PATIENCE_SECONDS / 10)
        await asyncio.to_thread(storage.remove, LEAVING)
