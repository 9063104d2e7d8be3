"""A run's corner of Redis: two streams of refs, and the payloads that the refs stand for."""

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import EqualJitterBackoff

from headway.runtime.streams import RefStream
from headway.runtime.trajectories import RedisStore, TrajectoryStore

# Everything here can be made again, so a run that was killed need not hold a shared server's memory for ever.
KEY_LIFETIME_SECONDS = 24 * 3600


class Exchange:
    def __init__(self, url: str, run: str) -> None:
        # Retries ride out a restart of the server. A command that runs twice only doubles a ref, which is harmless.
        retry = Retry(EqualJitterBackoff(cap=1, base=0.05), retries=80)
        # Thousands of groups may end at once. They take turns at a few connections, each of which has its deadlines.
        pool = BlockingConnectionPool.from_url(
            url, max_connections=16, timeout=None, protocol=2, socket_connect_timeout=5, socket_timeout=60, retry=retry
        )
        self._redis = Redis.from_pool(pool)
        self._prefix = f"headway:{run}"
        self.generated = RefStream(self._redis, f"{self._prefix}:generated", KEY_LIFETIME_SECONDS)
        self.scored = RefStream(self._redis, f"{self._prefix}:scored", KEY_LIFETIME_SECONDS)
        self.store: TrajectoryStore = RedisStore(self._redis, f"{self._prefix}:payload", KEY_LIFETIME_SECONDS)

    async def ping(self) -> None:
        await self._redis.ping()

    async def clear(self) -> None:
        """Delete every key of this run."""
        keys = [key async for key in self._redis.scan_iter(f"{self._prefix}:*", count=1000)]
        if keys:
            await self._redis.unlink(*keys)

    async def reset(self) -> None:
        """Start afresh, with empty streams."""
        await self.clear()
        await self.generated.create()
        await self.scored.create()

    async def close(self) -> None:
        await self._redis.aclose()
