"""The training loop: join, take a batch, step, publish, report, save."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from headway.episodes.outcome import Outcome
from headway.errors import FaultError, RunFailedError
from headway.policy.cores import CoreShare, compute
from headway.policy.transfer import WeightServer
from headway.runtime.exchange import Exchange
from headway.runtime.service import Service, StoppedError
from headway.runtime.trajectories import PayloadLostError
from headway.trainer.checkpoints import Position
from headway.trainer.learner import StepResult
from headway.trainer.link import ControllerAwayError, Link, MustJoinError
from headway.trainer.reporting import TIME, report_step
from headway.trainer.samples import ScoredGroup
from headway.trainer.saver import Saver
from headway.trainer.state import TrainerState
from headway.trainer.tracing import tracing
from headway.wire.control_pb2 import Batch, JoinRequest, StepReport
from headway.wire.episodes_pb2 import Incarnation
from headway.wire.weights_pb2 import WeightVersion

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_MOST_JOINS_WITHOUT_A_STEP = 5


class TrainingLoop:
    def __init__(self, service: Service, state: TrainerState, saver: Saver, link: Link, weights: WeightServer) -> None:
        self._service = service
        self._state = state
        self._saver = saver
        self._link = link
        self._weights = weights
        self._store = Exchange(service.redis_url, service.run_id).store
        self._cores = CoreShare(service.cores_folder if state.learner.policy.hardware.is_cpu else None)
        self._operations = 0
        self._joins = 0
        self._joins_without_a_step = 0
        self._joined = False
        self._unreported: StepReport | None = None
        self._first_lease_at: float | None = None

    @property
    def finished(self) -> bool:
        """Not before a join, in which the controller makes sure that the steps so far were on this run's data."""
        return self._joined and self._state.position.step >= self._service.spec.steps

    async def run(self) -> None:
        """Until the last step, or until the service is told to stop."""
        patiently = AsyncRetrying(  # Every call to the controller can be made again.
            retry=retry_if_exception_type(ControllerAwayError),
            wait=wait_random_exponential(0.05, 1),
            stop=stop_after_delay(self._service.spec.stall_seconds),
            reraise=True,
        )
        while not self.finished and not self._service.stopping.is_set():
            try:
                await patiently(self._advance)
            except (MustJoinError, PayloadLostError) as error:
                log.warning("joining again: %s", error)
                self._joined = False
            except StoppedError:  # A step under way is discarded.
                return

    async def _advance(self) -> None:
        await self._saver.save_if_due()
        if not self._joined:
            return await self._join()
        if self._unreported:
            await self._wait_for(self._link.report(self._unreported))
            self._unreported = None
        if batch := await self._wait_for(self._link.next_batch(self._version())):
            await self._train_on(batch)

    async def _join(self) -> None:
        if self._joins_without_a_step == _MOST_JOINS_WITHOUT_A_STEP:
            raise RunFailedError(
                f"the trainer joined {self._joins_without_a_step} times without finishing a step: "
                "the controller keeps restarting, or Redis keeps losing data, as it does when it is full and may evict"
            )
        await self._ask_storage(self._state.storage.history.check_owner)
        # A try whose answer was lost may have started an incarnation, so each try takes a new number.
        self._joins += 1
        self._unreported = None
        await self._publish()
        request = JoinRequest(
            weights=self._version(),
            cursor_json=self._state.position.cursor_json,
            weights_address=self._service.trainer_address,
        )
        await self._wait_for(self._link.join(request))
        await self._ask_storage(self._state.storage.clear_result)
        self._joined = self._service.ready = True
        self._joins_without_a_step += 1

    async def _train_on(self, batch: Batch) -> None:
        if self._first_lease_at is None:
            self._first_lease_at = time.monotonic() - batch.seconds_since_first_lease
        try:
            async with asyncio.timeout(self._service.spec.stall_seconds):
                payloads = await self._wait_for(self._store.get(batch.refs))
        except TimeoutError:
            raise FaultError(f"Redis did not give the batch in {self._service.spec.stall_seconds:g} s") from None
        groups = [ScoredGroup(group, np.array(ref.rewards)) for group, ref in zip(payloads, batch.refs, strict=True)]
        result = await self._compute("train", lambda: self._step(groups))

        step = self._state.position.step + 1
        self._state.position, self._joins_without_a_step = Position(step, batch.cursor_json), 0
        metrics = {
            "step": step,
            "seconds": time.monotonic() - self._first_lease_at,
            **result.metrics,
            "async_ratio": batch.async_ratio,
            "skipped_groups": sum(each.outcome != Outcome.TRAINED for each in batch.settled),
        }
        self._state.journal.record(metrics, batch.settled)
        report_step(self._service.progress, metrics)

        await self._publish()
        self._unreported = StepReport(weights=self._version(), drift=result.drift)

    def _step(self, groups: Sequence[ScoredGroup]) -> StepResult:
        def pace() -> None:
            if self._service.stopping.is_set():
                raise StoppedError
            self._operations += 1
            self._cores.adjust()

        before_update = partial(self._saver.wait_for_the_tensors, pace)
        done = self._state.position.step
        traced = done + 1 in (self._service.spec.trainer.profile_steps or ())
        with (
            tracing(self._state.storage.store, done + 1) if traced else nullcontext(),
            self._service.watchdog.stage(f"training step {done + 1}", lambda: self._operations),
        ):
            # transformers copies some models' weights to save them, as of experts, and the passes need that memory.
            if not self._state.learner.policy.is_fast:
                before_update()
            return self._state.learner.step(groups, done, pace, before_update)

    async def _publish(self) -> None:
        newest, version = self._weights.newest, self._version()
        if newest and newest.weights.version == version.version:  # The same weights, for a new incarnation.
            newest.weights = version
            return
        flat = self._weights.take_spare()
        with self._service.watchdog.stage("publishing weights"):
            await self._compute("publish", lambda: flat.fill(self._state.learner.policy.named_weights()))
        self._weights.publish(flat, version)

    def _version(self) -> WeightVersion:
        incarnation = Incarnation(owner=self._state.storage.head.owner, join=self._joins)
        return WeightVersion(run=self._service.run_id, incarnation=incarnation, version=self._state.position.step)

    async def _compute(self, activity: str, work: Callable[[], Result]) -> Result:
        def on_our_share_of_the_cores() -> Result:
            with self._cores.busy():
                return work()

        with TIME.on(activity):
            return await compute(on_our_share_of_the_cores)

    async def _ask_storage(self, call: Callable[[], None]) -> None:
        with self._saver.watched("a call to run storage"):
            await self._wait_for(asyncio.to_thread(call))

    async def _wait_for(self, call: Coroutine[Any, Any, Result]) -> Result:
        """When a run's pods are all told to stop, the peer may be gone first, and the checkpoint must not wait."""
        with TIME.on("wait"):
            return await self._service.unless_stopped(call)
