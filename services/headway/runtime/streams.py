"""A Redis stream of refs with one consumer group."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from headway.wire.episodes_pb2 import Ref

_GROUP = "readers"


class StreamMissingError(Exception):
    """The stream or its consumer group is gone. The next join makes them again."""


class Entry(NamedTuple):
    id: bytes
    ref: Ref


@contextmanager
def _expecting_the_stream() -> Iterator[None]:
    try:
        yield
    except ResponseError as error:
        if str(error).startswith(("NOGROUP", "UNBLOCKED", "no such key")):
            raise StreamMissingError(str(error)) from error
        raise


def _entries(raw: Any) -> list[Entry]:
    return [Entry(entry_id, Ref.FromString(fields[b"ref"])) for entry_id, fields in raw if fields]


class RefStream:
    def __init__(self, redis: Redis, key: str, lifetime_seconds: int) -> None:
        self._redis = redis
        self._key = key
        self._lifetime = lifetime_seconds

    async def create(self) -> None:
        await self._redis.xgroup_create(self._key, _GROUP, id="0", mkstream=True)
        await self._redis.expire(self._key, self._lifetime)

    async def check(self) -> int:
        """Make sure that the stream is still there and stays there, and count its entries."""
        with _expecting_the_stream():
            await self._redis.xpending(self._key, _GROUP)
        await self._redis.expire(self._key, self._lifetime)
        return int(await self._redis.xlen(self._key))

    async def add(self, ref: Ref) -> None:
        """A ref for a missing stream is dropped: it belongs to an incarnation that is over."""
        await self._redis.xadd(self._key, {"ref": ref.SerializeToString()}, nomkstream=True)

    async def take(self, consumer: str, count: int, wait_seconds: float = 1.0) -> list[Entry]:
        """New entries. They stay this consumer's until it calls `done`, or stops calling `hold`."""
        with _expecting_the_stream():
            reply: Any = await self._redis.xreadgroup(
                _GROUP, consumer, {self._key: ">"}, count=count, block=int(wait_seconds * 1000)
            )
        return _entries(reply[0][1]) if reply else []

    async def take_abandoned(self, consumer: str, count: int, idle_seconds: float) -> list[Entry]:
        with _expecting_the_stream():
            reply = await self._redis.xautoclaim(self._key, _GROUP, consumer, int(idle_seconds * 1000), count=count)
        return _entries(reply[1])

    async def hold(self, consumer: str, ids: Collection[bytes]) -> None:
        if ids:
            with _expecting_the_stream():
                await self._redis.xclaim(self._key, _GROUP, consumer, 0, list(ids), justid=True)

    async def hand_on(self, entries: Collection[Entry], onward: "RefStream") -> None:
        """As `onward.add` and then `done`, in one transaction."""
        together = self._redis.pipeline()
        for entry in entries:
            together.xadd(onward._key, {"ref": entry.ref.SerializeToString()}, nomkstream=True)
        together.xack(self._key, _GROUP, *(entry.id for entry in entries))
        together.xdel(self._key, *(entry.id for entry in entries))
        await together.execute()

    async def done(self, ids: Collection[bytes]) -> None:
        if ids:
            both = self._redis.pipeline()
            both.xack(self._key, _GROUP, *ids)
            both.xdel(self._key, *ids)
            await both.execute()
