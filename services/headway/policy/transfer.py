"""Weight versions, and their way from the trainer to an engine: by shared memory, or in buckets."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
from prometheus_client import Counter
from torch import Tensor

from headway.policy import buckets
from headway.policy.flat import FlatWeights, manifest_of
from headway.runtime import rpc
from headway.runtime.rpc import Access
from headway.wire.weights_pb2 import FetchRequest, Manifest, WeightChunk, WeightVersion
from headway.wire.weights_pb2_grpc import WeightsServicer, WeightsStub

log = logging.getLogger(__name__)

SENT = Counter("headway_trainer_weight_bytes", "Bytes of weights sent to replicas, other than by shared memory")
_CHUNK_SECONDS = 60


class TransferFailedError(Exception):
    """The replica must not count on having these weights. Another try may work."""


@dataclass(eq=False)
class Snapshot:
    flat: FlatWeights
    weights: WeightVersion = field(default_factory=WeightVersion)
    readers: int = 0


class WeightServer(WeightsServicer):
    """It holds the newest version and the one before. An older one lives only while a replica still reads it."""

    def __init__(self, tensors: Mapping[str, Tensor], precision: str) -> None:
        self.newest: Snapshot | None = None
        self._before: Snapshot | None = None
        self._manifest = manifest_of(tensors, precision)

    def take_spare(self) -> FlatWeights:
        """Memory for the next version. Used memory is much quicker to fill than new."""
        spare, self._before = self._before, None
        return spare.flat if spare and not spare.readers else FlatWeights.allocate(self._manifest)

    def publish(self, flat: FlatWeights, weights: WeightVersion) -> None:
        self._before, self.newest = self.newest, Snapshot(flat, weights)

    async def Fetch(
        self, request: FetchRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[WeightChunk]:
        if not (newest := self.newest):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "no weights are published yet")
        held = request.held if request.HasField("held") else None
        base = next((each for each in (newest, self._before) if each and each.weights == held), None)
        shared = newest.flat.path if request.on_this_host else ""
        manifest = Manifest(weights=newest.weights, shared_memory=shared)
        manifest.MergeFrom(self._manifest)
        with _reading(newest, base):
            yield WeightChunk(manifest=manifest)
            if shared:
                await asyncio.Event().wait()
            for new, old in zip(
                newest.flat.buckets(), base.flat.buckets() if base else itertools.repeat(None), strict=False
            ):
                bucket = await asyncio.to_thread(buckets.encode, new, old)
                SENT.inc(bucket.ByteSize())
                yield WeightChunk(bucket=bucket)


@contextmanager
def _reading(*snapshots: Snapshot | None) -> Iterator[None]:
    for snapshot in filter(None, snapshots):
        snapshot.readers += 1
    try:
        yield
    finally:
        for snapshot in filter(None, snapshots):
            snapshot.readers -= 1


async def _next(chunks: AsyncIterator[WeightChunk]) -> WeightChunk:
    try:
        async with asyncio.timeout(_CHUNK_SECONDS):
            return await anext(chunks)
    except TimeoutError:
        log.warning("the trainer has sent no weights for %d s", _CHUNK_SECONDS)
        raise TransferFailedError from None


class WeightClient:
    """Between hosts it keeps one copy in host memory, and changes that a bucket at a time."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._address = ""
        self._channel: grpc.aio.Channel | None = None
        self._copy: FlatWeights | None = None
        self._held: WeightVersion | None = None
        self._failures_to_map = 0

    @asynccontextmanager
    async def newest(self, address: str) -> AsyncIterator[Snapshot]:
        """Whole or not at all. Its tensors hold those weights only until the block ends."""
        # Once may be a trainer that has just died. Twice in a row is a sandbox that hides its memory.
        request = FetchRequest(held=self._held, on_this_host=address.startswith("unix:") and self._failures_to_map < 2)
        if address != self._address:
            await self.close()
            self._address, self._channel = address, rpc.channel(address, self._access)
        assert self._channel
        call = WeightsStub(self._channel).Fetch(request, metadata=self._access.metadata)
        chunks = aiter(call)
        try:
            try:
                manifest = (await _next(chunks)).manifest
                flat = self._map(manifest) if manifest.shared_memory else await self._receive(manifest, chunks)
            except grpc.aio.AioRpcError as error:
                if not rpc.is_outage(error):
                    raise
                await self.close()  # The next try looks the address up again.
                raise TransferFailedError from None
            yield Snapshot(flat, manifest.weights)
            if manifest.shared_memory and call.done():  # The trainer was free to write a later version over them.
                raise TransferFailedError
        finally:
            call.cancel()

    async def close(self) -> None:
        channel, self._address, self._channel = self._channel, "", None
        if channel:
            await channel.close()

    def _map(self, manifest: Manifest) -> FlatWeights:
        try:
            flat = FlatWeights.map(manifest)
        except OSError as error:
            log.warning("cannot map the trainer's weights: %s", error)
            self._failures_to_map += 1
            raise TransferFailedError from None
        self._failures_to_map = 0
        return flat

    async def _receive(self, manifest: Manifest, chunks: AsyncIterator[WeightChunk]) -> FlatWeights:
        self._held = None
        if not self._copy or self._copy.precision != manifest.dtype:  # The trainer may have moved to other hardware.
            self._copy = FlatWeights.allocate(manifest)
        try:
            for stretch in self._copy.buckets():
                await asyncio.to_thread(buckets.apply, (await _next(chunks)).bucket, stretch)
        except buckets.ChecksumError:
            log.warning("version %d failed its checksum, and is fetched again whole", manifest.weights.version)
            raise TransferFailedError from None
        self._held = manifest.weights
        return self._copy
