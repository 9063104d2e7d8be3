"""The built-in engine: the scheduler on a thread of its own, behind the asynchronous interface."""

import asyncio
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from headway.policy.cores import CoreShare, compute
from headway.policy.hardware import Hardware
from headway.policy.loading import hardware_for, load_policy
from headway.policy.memory import Tenants, cache_bytes, stages_updates
from headway.rollout.engines.decoders import tokens_that_fit
from headway.rollout.engines.interface import Answer, Request
from headway.rollout.engines.job import Job
from headway.rollout.engines.scheduler import TIME, Scheduler
from headway.spec.models import Model


class BuiltinEngine:
    def __init__(self, scheduler: Scheduler, hardware: Hardware, cores: CoreShare) -> None:
        self.progress = 0
        self._scheduler = scheduler
        self._hardware = hardware
        self._cores = cores
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        """Only the engine's thread touches the scheduler. It carries these out between two decode steps."""
        self._closed = False
        # Always the same one, because torch keeps freed memory for the stream that took it.
        self._side_stream = None if hardware.is_cpu else torch.cuda.Stream()

    @classmethod
    def load(cls, folder: Path, model: Model, tenants: Tenants, cores_folder: Path | None = None) -> Self:
        hardware = hardware_for(folder, model)
        policy = load_policy(folder, hardware, hardware.dtype, model.trust_remote_code)
        scheduler = Scheduler(policy, tokens_that_fit(policy, cache_bytes(policy, tenants)))
        if hardware.compiler:  # What the graphs do not cover is compiled now, and not while the first lease waits.
            _warm_up(scheduler)
        return cls(scheduler, hardware, CoreShare(cores_folder if hardware.is_cpu else None))

    async def run(self) -> None:
        try:
            await compute(self._work)
        finally:
            self._closed = True
            self._orders.put(lambda: None)

    async def generate(self, request: Request) -> list[Answer]:
        done = asyncio.Semaphore(0)
        on_done = partial(asyncio.get_running_loop().call_soon_threadsafe, done.release)
        jobs = [Job(request, on_done, part) for part in self._scheduler.parts_of(request)]
        for job in jobs:
            self._orders.put(partial(self._scheduler.add, job))
        try:
            for _ in jobs:
                await done.acquire()
        except asyncio.CancelledError:
            for job in jobs:
                self._orders.put(partial(self._scheduler.cancel, job))
            raise
        return [answer for job in jobs for answer in job.answers]

    async def update_weights(self, tensors: Mapping[str, Tensor], version: int) -> None:
        if not self._hardware.is_cpu:
            tensors = await asyncio.to_thread(self._staged, tensors)
        swapped: Future[None] = Future()

        def swap() -> None:
            if swapped.set_running_or_notify_cancel():
                self._scheduler.set_weights(tensors, version)
                swapped.set_result(None)

        self._orders.put(swap)
        await asyncio.wrap_future(swapped)

    def _staged(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The way to a GPU takes a hundred times as long as a copy within it, so decoding goes on meanwhile."""
        if not stages_updates(self._hardware.gpu_bytes(), sum(each.nbytes for each in tensors.values())):
            return tensors
        with torch.cuda.stream(self._side_stream):
            return {name: tensor.to(self._hardware.device) for name, tensor in tensors.items()}

    def _work(self) -> None:
        while not self._closed:
            with TIME.on("wait"):
                order = self._orders.get()
            with self._cores.busy():
                order()
                del order  # It may hold a copy of the weights.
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


def _warm_up(scheduler: Scheduler) -> None:
    """The compiler tunes for the first size that it sees, and takes a size of one to be a case of its own."""
    for answers in (256, 1):
        request = Request(range(40), answers, 2, 1.0, frozenset(), 0)
        scheduler.add(Job(request, part=scheduler.parts_of(request)[0]))
        while scheduler.has_work:
            scheduler.step()
