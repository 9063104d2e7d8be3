"""The built-in engine: the scheduler on a thread of its own, behind the asynchronous interface."""

import asyncio
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from torch import Tensor

from headway.policy.cores import CoreShare
from headway.policy.loading import hardware_for, load_policy
from headway.rollout.engines.interface import Answer, Request
from headway.rollout.engines.job import Job
from headway.rollout.engines.scheduler import Scheduler


class BuiltinEngine:
    def __init__(self, scheduler: Scheduler, cores: CoreShare) -> None:
        self.progress = 0
        self._scheduler = scheduler
        self._cores = cores
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        """Only the engine's thread touches the scheduler. It carries these out between two decode steps."""
        self._closed = False

    @classmethod
    def load(cls, folder: Path, precision: str, cores_folder: Path | None = None) -> Self:
        hardware = hardware_for(folder, precision)
        scheduler = Scheduler(load_policy(folder, hardware, hardware.dtype))
        return cls(scheduler, CoreShare(cores_folder if hardware.is_cpu else None))

    async def run(self) -> None:
        try:
            await asyncio.to_thread(self._work)
        finally:
            self._closed = True
            self._orders.put(lambda: None)

    async def generate(self, request: Request) -> list[Answer]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        job = Job(request, on_done=partial(loop.call_soon_threadsafe, done.set))
        self._orders.put(partial(self._scheduler.add, job))
        try:
            await done.wait()
        except asyncio.CancelledError:
            self._orders.put(partial(self._scheduler.cancel, job))
            raise
        return job.answers

    async def update_weights(self, tensors: Mapping[str, Tensor], version: int) -> None:
        swapped: Future[None] = Future()

        def swap() -> None:
            if swapped.set_running_or_notify_cancel():
                self._scheduler.set_weights(tensors, version)
                swapped.set_result(None)

        self._orders.put(swap)
        await asyncio.wrap_future(swapped)

    def _work(self) -> None:
        while not self._closed:
            self._orders.get()()
            with self._cores.busy():
                self._take_orders()
                while self._scheduler.has_work and not self._closed:
                    self._cores.adjust()
                    self._scheduler.step()
                    self.progress += 1
                    self._take_orders()

    def _take_orders(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._orders.get_nowait()()
