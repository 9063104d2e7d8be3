"""One attachment of a rollout replica to the controller: follow its directives, and tell it how the work is going."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc
from prometheus_client import Counter, Gauge
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from headway.episodes.outcome import DrawFailedError
from headway.errors import FaultError
from headway.policy.transfer import TransferFailedError, WeightClient
from headway.rollout.engines.interface import Engine, Request
from headway.rollout.single_turn import play
from headway.runtime.exchange import Exchange
from headway.runtime.rpc import Access
from headway.runtime.watchdog import Watchdog
from headway.tasks.chat import Chat
from headway.wire.control_pb2 import Directive, Lease, ReplicaStatus
from headway.wire.control_pb2_grpc import ControllerStub
from headway.wire.episodes_pb2 import Attempt, Failure, Ref
from headway.wire.weights_pb2 import WeightVersion

log = logging.getLogger(__name__)

TOKENS = Counter("headway_rollout_tokens", "Sampled tokens in finished groups")
LEASES_HELD = Gauge("headway_rollout_leases", "Leases in hand")
VERSION = Gauge("headway_rollout_version", "The version of the engine's weights")
UPDATE_SECONDS = Counter("headway_rollout_update_seconds", "Time spent fetching and loading weights")
ASYNC_RATIO = Gauge("headway_rollout_async_ratio", "The async ratio that the controller last pushed")

_STATUS_SECONDS = 0.5
_LONGEST_WAIT_FOR_WEIGHTS_SECONDS = 900


async def pass_trial(engine: Engine, watchdog: Watchdog) -> None:
    """The engine must be able to sample one token."""
    with watchdog.stage("generation", lambda: engine.progress):
        answers = await engine.generate(Request([0], 1, 1, 1.0, frozenset(), 0))
    if not (answers and answers[0].ids):
        raise FaultError("the engine returned nothing for a trial prompt")


class Replica:
    def __init__(self, engine: Engine, chat: Chat, exchange: Exchange, access: Access, watchdog: Watchdog) -> None:
        self._engine = engine
        self._chat = chat
        self._exchange = exchange
        self._access = access
        self._watchdog = watchdog
        self._healthy = False
        self._directive = Directive()
        self._held = WeightVersion()
        self._fetching: asyncio.Task[None] | None = None
        self._working: dict[int, tuple[Attempt, asyncio.Task[None]]] = {}
        self._generated: list[Attempt] = []
        self._directed, self._has_news = asyncio.Event(), asyncio.Event()

    async def attach(self, channel: grpc.aio.Channel) -> None:
        """Returns when the connection is lost. The controller then leases again all that was in hand."""
        call = ControllerStub(channel).Attach(self._statuses(), metadata=self._access.metadata, wait_for_ready=True)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._prove_health())
                async for directive in call:
                    self._follow(directive, tasks)
                raise ConnectionResetError
        except* (grpc.aio.AioRpcError, ConnectionResetError) as errors:
            first = errors.exceptions[0]
            log.warning("lost the controller: %s", first.details() if isinstance(first, grpc.aio.AioRpcError) else "")
        finally:
            call.cancel()

    def _follow(self, directive: Directive, tasks: asyncio.TaskGroup) -> None:
        if directive.weights.incarnation != self._directive.weights.incarnation:
            for draw in list(self._working):
                self._drop(draw)
            self._generated.clear()
            if self._fetching:  # The last trainer may hang, and never end the call.
                self._fetching.cancel()
            self._fetching = tasks.create_task(self._follow_the_trainer())
        self._directive = directive
        self._directed.set()
        ASYNC_RATIO.set(directive.async_ratio)
        for lease in directive.leases:
            self._drop(lease.attempt.draw)
            ref = Ref(run=directive.weights.run, incarnation=directive.weights.incarnation, attempt=lease.attempt)
            self._working[lease.attempt.draw] = lease.attempt, tasks.create_task(self._fulfil(lease, ref))

    def _drop(self, draw: int) -> None:
        if work := self._working.pop(draw, None):
            work[1].cancel()

    async def _fulfil(self, lease: Lease, ref: Ref) -> None:
        try:
            with self._watchdog.stage("generation", lambda: self._engine.progress):
                group = await play(lease, self._chat, self._engine)
            await self._exchange.store.put(ref, group)
        except DrawFailedError as error:
            ref.failure.CopyFrom(Failure(outcome=error.outcome, detail=str(error)))
            await self._exchange.scored.add(ref)
        else:
            versions = group.sampled_versions()
            ref.answer_tokens, ref.oldest_version = len(versions), int(versions.min())
            await self._exchange.generated.add(ref)
            TOKENS.inc(len(versions))
        # A call to Redis that ends just as it is cancelled returns, so the lease may have been dropped all the same.
        if self._working.get(lease.attempt.draw) == (lease.attempt, asyncio.current_task()):
            del self._working[lease.attempt.draw]
            self._generated.append(lease.attempt)  # It can wait for the next status: the ref moves the run on.

    async def _prove_health(self) -> None:
        while True:
            await asyncio.sleep(_STATUS_SECONDS)
            if self._directive.benched:
                await pass_trial(self._engine, self._watchdog)
                with self._watchdog.calling_redis():
                    await self._exchange.ping()
                self._healthy = True

    async def _follow_the_trainer(self) -> None:
        client = WeightClient(self._access)
        try:
            await self._keep_weights_fresh(client)
        finally:
            await client.close()

    async def _keep_weights_fresh(self, client: WeightClient) -> None:
        # Most likely the trainer is restarting, or about to join, and then a new incarnation ends this.
        patiently = AsyncRetrying(
            retry=retry_if_exception_type(TransferFailedError),
            wait=wait_random_exponential(0.25, 5),
            stop=stop_after_delay(_LONGEST_WAIT_FOR_WEIGHTS_SECONDS),
            reraise=True,
        )
        while True:
            await self._directed.wait()
            wanted = self._directive.weights
            if self._held.incarnation == wanted.incarnation and self._held.version >= wanted.version:
                self._directed.clear()
                continue
            try:
                await patiently(self._update_weights, client)
            except TransferFailedError:
                raise FaultError(f"cannot fetch weights from {self._directive.weights_address}") from None

    async def _update_weights(self, client: WeightClient) -> None:
        began = time.monotonic()
        async with client.newest(self._directive.weights_address) as snapshot:
            wanted = self._directive.weights
            if (snapshot.weights.run, snapshot.weights.incarnation) != (wanted.run, wanted.incarnation):
                raise TransferFailedError
            with self._watchdog.stage("loading new weights"):
                await self._engine.update_weights(snapshot.flat.tensors, snapshot.weights.version)
        self._held = snapshot.weights
        VERSION.set(self._held.version)
        UPDATE_SECONDS.inc(time.monotonic() - began)
        self._has_news.set()

    async def _statuses(self) -> AsyncIterator[ReplicaStatus]:
        progress = self._engine.progress
        while True:
            self._has_news.clear()
            # A lease that waits its turn in a working engine is progressing too.
            moved, progress = self._engine.progress != progress, self._engine.progress
            progressing = [attempt for attempt, _ in self._working.values()] if moved else []
            generated, self._generated = self._generated, []
            LEASES_HELD.set(len(self._working))
            healthy, self._healthy = self._healthy, False
            yield ReplicaStatus(weights=self._held, progressing=progressing, generated=generated, healthy=healthy)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _STATUS_SECONDS)
