"""Where a group's payload lies while its ref travels."""

import zlib
from collections.abc import Sequence
from typing import Protocol

from redis.asyncio import Redis

from headway.episodes.group import Group
from headway.episodes.outcome import DrawFailedError, Outcome
from headway.wire.episodes_pb2 import Ref

MOST_PAYLOAD_BYTES = 256 << 20


class PayloadLostError(Exception):
    """A payload is missing, short or not the one that its ref describes."""


class TrajectoryStore(Protocol):
    async def put(self, ref: Ref, group: Group) -> None:
        """Store the group, and write into `ref` what is needed to read it back."""

    async def find(self, refs: Sequence[Ref]) -> list[Group | None]:
        """None for a payload that is lost."""

    async def get(self, refs: Sequence[Ref]) -> list[Group]:
        groups = await self.find(refs)
        if None in groups:
            raise PayloadLostError(f"the payload of draw {refs[groups.index(None)].attempt.draw} is missing or damaged")
        return [group for group in groups if group]

    async def release(self, refs: Sequence[Ref]) -> None:
        """Also the same draws' earlier attempts: a replica may have died between storing one and telling of it."""


class RedisStore(TrajectoryStore):
    def __init__(self, redis: Redis, prefix: str, lifetime_seconds: int) -> None:
        self._redis = redis
        self._prefix = prefix
        self._lifetime = lifetime_seconds

    def _key(self, ref: Ref, attempts_back: int = 0) -> str:
        attempt = f"{ref.attempt.draw}.{ref.attempt.number - attempts_back}"
        return f"{self._prefix}:{ref.incarnation.owner}.{ref.incarnation.join}:{attempt}"

    async def put(self, ref: Ref, group: Group) -> None:
        payload = group.to_bytes()
        if len(payload) > MOST_PAYLOAD_BYTES:
            size = f"{len(payload) >> 20} MiB, and the limit is {MOST_PAYLOAD_BYTES >> 20} MiB"
            raise DrawFailedError(Outcome.GROUP_TOO_LARGE, f"the group takes {size}; lower groupSize or maxTokens")
        ref.size, ref.checksum = len(payload), zlib.crc32(payload)
        await self._redis.set(self._key(ref), payload, ex=self._lifetime)

    async def find(self, refs: Sequence[Ref]) -> list[Group | None]:
        return [
            Group.from_bytes(payload)
            if isinstance(payload, bytes) and (len(payload), zlib.crc32(payload)) == (ref.size, ref.checksum)
            else None
            for ref, payload in zip(refs, await self._redis.mget([*map(self._key, refs)]), strict=True)
        ]

    async def release(self, refs: Sequence[Ref]) -> None:
        if refs:
            await self._redis.unlink(*(self._key(ref, back) for ref in refs for back in range(ref.attempt.number or 1)))
