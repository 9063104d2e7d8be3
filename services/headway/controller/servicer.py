"""The controller's edge: gRPC calls, stream entries and the clock become events for the coordinator."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from redis import RedisError

from headway.controller import metrics
from headway.controller.coordinator import Coordinator, LateJoinError, UnknownTrainerError
from headway.controller.incarnation import Incarnation, Rows
from headway.errors import RunFailedError
from headway.runtime.exchange import Exchange
from headway.runtime.streams import StreamMissingError
from headway.runtime.watchdog import Watchdog, dump_stacks
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.wire import control_pb2 as wire
from headway.wire.control_pb2_grpc import ControllerServicer

Context = grpc.aio.ServicerContext[Any, Any]
_BATCH_WAIT_SECONDS = 0.5
_TICK_SECONDS = 0.5
_GATHER_SECONDS = 0.01
"""Refs that come faster than this are taken together, at the cost of one."""


class Controller(ControllerServicer):
    def __init__(self, spec: Spec, run_id: str, data: Dataset, exchange: Exchange) -> None:
        self._time = 0.0
        """It passes only in `watch`, so neither a paused machine nor a hung Redis is held against a lease."""
        rows = Rows(len(data), data.fingerprint())
        self._core = Coordinator(spec, run_id, rows, data.__getitem__, lambda: self._time)
        self._exchange = exchange
        self._joining = asyncio.Lock()
        self._changed = asyncio.Event()
        self._has_news: dict[int, asyncio.Event] = {}
        self._replica_numbers = itertools.count()
        self._first_lease_at: float | None = None
        self._redis_error: RedisError | None = None

    def sync(self, spec: Spec, waiting_for_pods: bool) -> None:
        self._core.change(spec, waiting_for_pods)

    async def Join(self, request: wire.JoinRequest, context: Context) -> Empty:
        async with self._answering(context), self._joining:
            with self._core.joining(request):
                await self._exchange.reset()
        if self._core.now and self._core.now.diagnosis.fatal:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, self._core.now.diagnosis.fatal)
        metrics.JOINS.inc()
        self._dispatch(to_all=True)
        return Empty()

    async def NextBatch(self, request: wire.BatchRequest, context: Context) -> wire.BatchReply:
        with suppress(TimeoutError):
            async with self._answering(context), asyncio.timeout(_BATCH_WAIT_SECONDS):
                while True:
                    with metrics.TIME.on("compose"):
                        batch = self._core.next_batch(request.weights)
                    if batch:
                        batch.seconds_since_first_lease = time.monotonic() - (self._first_lease_at or 0)
                        return wire.BatchReply(batch=batch)
                    self._changed.clear()
                    await self._changed.wait()
        return wire.BatchReply()

    async def ReportStep(self, request: wire.StepReport, context: Context) -> Empty:
        async with self._answering(context):
            spent = self._core.report(request)
            metrics.show_drift(request)
            self._dispatch(to_all=True)
            # A second report frees nothing, so this must outlast a caller that gives up.
            await asyncio.shield(self._exchange.store.release(spent))
        return Empty()

    async def Attach(
        self, request_iterator: AsyncIterator[wire.ReplicaStatus], context: Context
    ) -> AsyncIterator[wire.Directive]:
        self._core.attach(replica := next(self._replica_numbers))
        has_news = self._has_news[replica] = asyncio.Event()
        listening = asyncio.create_task(self._listen(replica, request_iterator))
        try:
            while True:
                has_news.clear()
                if directive := self._core.directive(replica):
                    yield directive
                if not (directive and self._core.has_leases_for(replica)):
                    await has_news.wait()
        finally:
            listening.cancel()
            del self._has_news[replica]
            self._core.detach(replica)
            self._dispatch()

    async def collect(self) -> None:
        """Take scored refs for ever."""
        stream = self._exchange.scored
        while True:
            now = self._core.now
            try:
                # There is one reader, so an entry is left pending only when a reply from Redis was lost.
                entries = await stream.take("controller", 256) or await stream.take_abandoned("controller", 256, 0)
            except StreamMissingError:
                self._core.forget(now, "the stream of scored refs is gone")
                await asyncio.sleep(0.05)
                continue
            with metrics.TIME.on("accept"):
                unwanted = [entry.ref for entry in entries if not self._core.accept(entry.ref)]
            self._dispatch()
            await self._exchange.store.release(unwanted)
            await stream.done([entry.id for entry in entries])
            await asyncio.sleep(_GATHER_SECONDS)

    async def watch(self, watchdog: Watchdog) -> None:
        """Let time pass, and end the run when it can no longer succeed."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._time += _TICK_SECONDS
            if self._redis_error:
                raise self._redis_error
            if now := self._core.now:
                now.tick()
                if now.diagnosis.fatal:
                    if now.diagnosis.has_stalled:
                        dump_stacks()
                    raise RunFailedError(now.diagnosis.fatal)
                metrics.show_state(now)
            with watchdog.calling_redis():
                await (self._check_streams(now) if now else self._exchange.ping())
            self._dispatch(to_all=True)

    async def _check_streams(self, now: Incarnation) -> None:
        try:
            with now.counting_refs() as counted:
                # In the order in which refs move, so that none is missed.
                for name, stream in (("generated", self._exchange.generated), ("scored", self._exchange.scored)):
                    counted.append(await stream.check())
                    metrics.STREAM_ENTRIES.labels(name).set(counted[-1])
        except StreamMissingError:
            self._core.forget(now, "a stream is gone")

    async def _listen(self, replica: int, statuses: AsyncIterator[wire.ReplicaStatus]) -> None:
        async for status in statuses:
            self._core.hear(replica, status)
            self._dispatch()

    @metrics.TIME.on("lease")
    def _dispatch(self, to_all: bool = False) -> None:
        """Send out the leases that the last event allowed, and wake the trainer's call."""
        self._changed.set()
        if granted := self._core.grant_leases():
            self._first_lease_at = self._first_lease_at or time.monotonic()
            metrics.LEASES.inc(len(granted))
        for replica in self._has_news if to_all else {draw.replica for draw in granted}:
            self._has_news[replica].set()

    @asynccontextmanager
    async def _answering(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except UnknownTrainerError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except LateJoinError as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
        except RedisError as error:  # It is this service's to report, and no fault of the trainer's.
            self._redis_error = error
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the controller cannot use Redis")
