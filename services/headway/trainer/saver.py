"""Writing checkpoints while training goes on.

Weights and Adam's state change only in a step's update. So a thread writes them from where they lie, during the next
step's wait and both its passes. Checksums, the flush or upload and the commit come after that.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

from safetensors import SafetensorError

from headway.errors import RunFailedError
from headway.runtime.service import Service
from headway.runtime.storage.store import StorageAwayError, StorageError
from headway.trainer.checkpoints import Position, write_checkpoint
from headway.trainer.reporting import TIME, report_checkpoint
from headway.trainer.state import TrainerState

log = logging.getLogger(__name__)

_SLOWEST_DISK_BYTES_A_SECOND = 10e6


class SaveFailedError(RunFailedError):
    """Most likely a full disk. The checkpoint before it is whole."""


class Saver:
    def __init__(self, service: Service, state: TrainerState) -> None:
        self._has_read_the_tensors = threading.Event()
        self._has_read_the_tensors.set()
        self._service = service
        self._state = state
        self._step, self._began = state.position.step, time.monotonic()
        self._writing: Future[None] | None = None

    async def save_if_due(self) -> None:
        """Between steps. It waits only for the save before, so that slow storage cannot put ever more steps at risk."""
        if self._writing and self._writing.done():
            self._writing.result()
        settings = self._service.spec.checkpoint
        is_late = time.monotonic() - self._began >= 60 * settings.every_minutes
        if is_late or self._state.position.step % settings.every_steps == 0:
            await self._begin()

    async def save(self) -> None:
        """Returns once the last finished step is committed."""
        await self._begin()
        await self._finish()

    def wait_for_the_tensors(self, pace: Callable[[], None]) -> None:
        """No update may be made before this returns."""
        if not self._has_read_the_tensors.is_set():
            began = time.monotonic()
            while not self._has_read_the_tensors.wait(0.1):
                pace()
            log.info("training waited %.2f s for the checkpoint of step %d", time.monotonic() - began, self._step)

    def watched(self, stage: str, uses_the_store: bool = True) -> AbstractContextManager[None]:
        """A disk gives no sign of progress, so it gets a deadline. Each request to an object store has its own."""
        if uses_the_store and not self._state.storage.store.folder:
            return nullcontext()
        size = 3 * sum(weight.nbytes for weight in self._state.learner.policy.named_weights().values())
        extra = self._service.spec.stall_seconds + size / _SLOWEST_DISK_BYTES_A_SECOND
        return self._service.watchdog.stage(stage, extra_seconds=extra)

    async def _begin(self) -> None:
        if self._state.position.step == self._step:
            return
        await self._finish()
        self._step, self._began = self._state.position.step, time.monotonic()
        self._has_read_the_tensors.clear()
        # A new thread each time, so that any OpenMP workers that it gets end with it; see `cores.compute`.
        thread = ThreadPoolExecutor(1, "save")
        self._writing = thread.submit(self._write, self._state.position, self._state.journal.take_uncommitted())
        thread.shutdown(wait=False)

    async def _finish(self) -> None:
        """A failure is raised again each time: a later commit would leave a gap in the logs."""
        if self._writing:
            with TIME.on("save"):
                await asyncio.shield(asyncio.wrap_future(self._writing))

    def _write(self, position: Position, log_lines: Mapping[str, str]) -> None:
        state, storage = self._state, self._state.storage
        stage = f"writing the checkpoint of step {position.step}"
        try:
            with self.watched(stage), storage.staging() as staged:
                with self.watched(stage, uses_the_store=False):
                    write_checkpoint(staged, state.learner, position, state.base_model)
                self._has_read_the_tensors.set()
                storage.commit(position.step, staged, log_lines, self._service.spec.checkpoint)
        except (OSError, SafetensorError, StorageError, StorageAwayError) as error:
            raise SaveFailedError(f"cannot write the checkpoint of step {position.step}: {error}") from error
        finally:
            self._has_read_the_tensors.set()
        report_checkpoint(self._service.progress, storage)
        log.info("step %d is saved, after %.2f s", position.step, time.monotonic() - self._began)
