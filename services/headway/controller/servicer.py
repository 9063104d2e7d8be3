"""The controller's edge: gRPC calls and stream entries become events for the current incarnation."""

import asyncio
import itertools
import json
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from headway.controller import metrics
from headway.controller.incarnation import Incarnation, Rows
from headway.controller.ledger import Draw, Stage
from headway.episodes.staleness import staleness, staleness_parts
from headway.errors import RunFailedError
from headway.runtime.exchange import Exchange
from headway.runtime.streams import StreamMissingError
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.wire import control_pb2 as wire
from headway.wire.control_pb2_grpc import ControllerServicer
from headway.wire.episodes_pb2 import Attempt, Ref
from headway.wire.weights_pb2 import WeightVersion

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
_BATCH_WAIT_SECONDS = 0.5
_TICK_SECONDS = 0.5
_GATHER_SECONDS = 0.01
"""Refs that come faster than this are taken together, at the cost of one."""


class Controller(ControllerServicer):
    def __init__(self, spec: Spec, run_id: str, data: Dataset, exchange: Exchange) -> None:
        self._spec = spec
        self._run_id = run_id
        self._data = data
        self._rows = Rows(len(data), data.fingerprint())
        self._exchange = exchange
        self._joined = wire.JoinRequest()
        self._now: Incarnation | None = None
        """None while the controller waits for a join."""
        self._joining = asyncio.Lock()
        self._changed = asyncio.Event()
        self._outboxes: dict[int, asyncio.Queue[wire.Directive]] = {}
        self._replica_numbers = itertools.count()
        self._first_lease_at: float | None = None

    def sync(self, spec: Spec, waiting_for_pods: bool) -> None:
        changed, self._spec = spec != self._spec, spec
        if self._now and waiting_for_pods:
            self._now.diagnosis.progressed(time.monotonic())
        if self._now and changed:
            self._now.spec = spec
            self._dispatch(to_all=True)

    async def Join(self, request: wire.JoinRequest, context: Context) -> Empty:
        async with self._joining:
            if request.weights.run != self._run_id or _order(request.weights) <= _order(self._joined.weights):
                await context.abort(grpc.StatusCode.ABORTED, "a later trainer has joined, or this is another run")
            self._now, self._joined = None, request
            await self._exchange.reset()
            version = request.weights.version
            self._now = Incarnation(self._spec, self._rows, version, request.cursor_json, time.monotonic)
            if self._now.diagnosis.fatal:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, self._now.diagnosis.fatal)
        log.info("incarnation %d.%d starts after step %d", *_order(request.weights), version)
        metrics.JOINS.inc()
        self._dispatch(to_all=True)
        return Empty()

    async def NextBatch(self, request: wire.BatchRequest, context: Context) -> wire.BatchReply:
        with suppress(TimeoutError):
            async with asyncio.timeout(_BATCH_WAIT_SECONDS):
                while True:
                    now = await self._known(request.weights, context)
                    if request.weights.version != now.version:
                        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the trainer is at another step")
                    with metrics.TIME.on("compose"):
                        batch = now.next_batch()
                    if batch:
                        batch.seconds_since_first_lease = time.monotonic() - (self._first_lease_at or 0)
                        return wire.BatchReply(batch=batch)
                    self._changed.clear()
                    await self._changed.wait()
        return wire.BatchReply()

    async def ReportStep(self, request: wire.StepReport, context: Context) -> Empty:
        now = await self._known(request.weights, context)
        measured = staleness(request.drift) if request.HasField("drift") else None
        spent = now.finish_step(request.weights.version, measured)
        if measured is not None:
            metrics.STALENESS.set(measured)
            for part, value in staleness_parts(request.drift).items():
                metrics.STALENESS_PARTS.labels(part).set(value)
        self._dispatch(to_all=True)
        await self._exchange.store.release(spent)
        return Empty()

    async def Attach(
        self, request_iterator: AsyncIterator[wire.ReplicaStatus], context: Context
    ) -> AsyncIterator[wire.Directive]:
        replica = next(self._replica_numbers)
        outbox = self._outboxes[replica] = asyncio.Queue()
        listening = asyncio.create_task(self._listen(replica, request_iterator))
        try:
            if self._now:
                yield self._directive(self._now, [])
            while True:
                yield await outbox.get()
        finally:
            listening.cancel()
            del self._outboxes[replica]
            if self._now:
                self._now.replica_left(replica)
                self._dispatch()

    async def collect(self) -> None:
        """Take scored refs for ever."""
        stream = self._exchange.scored
        while True:
            now = self._now
            try:
                # There is one reader, so an entry is left pending only when a reply from Redis was lost.
                entries = await stream.take("controller", 256) or await stream.take_abandoned("controller", 256, 0)
            except StreamMissingError:
                self._forget(now, "the stream of scored refs is gone")
                await asyncio.sleep(0.05)
                continue
            with metrics.TIME.on("accept"):
                unwanted = [entry.ref for entry in entries if not self._accept(entry.ref)]
            self._dispatch()
            await self._exchange.store.release(unwanted)
            await stream.done([entry.id for entry in entries])
            await asyncio.sleep(_GATHER_SECONDS)

    async def watch(self) -> None:
        """Let time pass, and end the run when it can no longer succeed."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if not (now := self._now):
                continue
            now.tick()
            if now.diagnosis.fatal:
                raise RunFailedError(now.diagnosis.fatal)
            self._dispatch()
            metrics.STEP.set(now.version)
            metrics.ASYNC_RATIO.set(now.ratio)
            metrics.STALENESS_TARGET.set(self._spec.adaptive_async.target_staleness)
            metrics.VERSION_GAP_LIMIT.set(self._spec.adaptive_async.max_version_gap)
            for stage in Stage:
                metrics.OPEN_DRAWS.labels(stage.name.lower()).set(len(now.ledger.at(stage)))
            try:
                metrics.STREAM_ENTRIES.labels("generated").set(await self._exchange.generated.check())
                metrics.STREAM_ENTRIES.labels("scored").set(await self._exchange.scored.check())
            except StreamMissingError:
                self._forget(now, "a stream is gone")

    async def _listen(self, replica: int, statuses: AsyncIterator[wire.ReplicaStatus]) -> None:
        async for status in statuses:
            if now := self._incarnation_of(status.weights):
                now.replica_holds(replica, status.weights.version)
                for attempt in status.progressing:
                    now.renew(attempt)
                for attempt in status.generated:
                    now.generated(attempt)
                self._dispatch()

    def _accept(self, ref: Ref) -> bool:
        """Whether the ref's payload is still needed."""
        if not (now := self._incarnation_of(ref)):
            return False
        if ref.lost and now.awaits(ref.attempt):
            self._forget(now, f"the payload of draw {ref.attempt.draw} is gone")
            return False
        if ref.HasField("failure"):
            log.warning("draw %d is skipped: %s", ref.attempt.draw, ref.failure.detail)
        return now.scored(ref)

    @metrics.TIME.on("lease")
    def _dispatch(self, to_all: bool = False) -> None:
        """Send out the leases that the last event allowed, and wake the trainer's call."""
        self._changed.set()
        if not (now := self._now) or now.diagnosis.fatal:
            return
        granted: dict[int, list[Draw]] = defaultdict(list)
        for draw in now.grant_leases():
            granted[draw.replica].append(draw)
            self._first_lease_at = self._first_lease_at or time.monotonic()
            metrics.LEASES.inc()
        for replica in self._outboxes if to_all else granted:
            self._outboxes[replica].put_nowait(self._directive(now, granted.get(replica, [])))

    def _directive(self, now: Incarnation, draws: list[Draw]) -> wire.Directive:
        spec = self._spec
        leases = [
            wire.Lease(
                attempt=Attempt(draw=draw.number, number=draw.attempt),
                row_json=json.dumps(self._data[now.locate(draw)[1]]),
                purpose=wire.Lease.TRAIN,
                sampling=wire.Sampling(
                    answers=spec.algorithm.group_size,
                    max_tokens=spec.sampling.max_tokens,
                    temperature=spec.sampling.temperature,
                    seed=(spec.seed << 32) ^ draw.number,
                ),
            )
            for draw in draws
        ]
        weights = WeightVersion(run=self._run_id, incarnation=self._joined.weights.incarnation, version=now.version)
        return wire.Directive(
            weights=weights, weights_address=self._joined.weights_address, async_ratio=now.ratio, leases=leases
        )

    def _incarnation_of(self, message: Ref | WeightVersion) -> Incarnation | None:
        current = message.run == self._run_id and message.incarnation == self._joined.weights.incarnation
        return self._now if current else None

    async def _known(self, weights: WeightVersion, context: Context) -> Incarnation:
        if not (now := self._incarnation_of(weights)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the controller does not know this trainer")
        return now

    def _forget(self, incarnation: Incarnation | None, reason: str) -> None:
        """End the incarnation, unless a join has ended it already. The trainer's next call tells it to join."""
        if incarnation and incarnation is self._now:
            log.warning("%s; waiting for the trainer to join again", reason)
            self._now = None
            self._changed.set()


def _order(weights: WeightVersion) -> tuple[int, int]:
    return weights.incarnation.owner, weights.incarnation.join
