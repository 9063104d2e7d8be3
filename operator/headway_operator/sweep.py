"""Listing everything now and then, so that the cache is right whatever becomes of the watches."""

import asyncio
import logging
import time
from collections import defaultdict, deque

from headway_operator.api import Api, ApiAwayError, RefusedError
from headway_operator.cache import Cache
from headway_operator.metrics import ERRORS
from headway_operator.names import RUN_UID, WATCHED

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, api: Api, cache: Cache, namespace: str | None, period_seconds: float) -> None:
        self.has_swept = asyncio.Event()
        self._api = api
        self._cache = cache
        self._namespace = namespace
        self._period = period_seconds
        self._swept_at = time.monotonic()
        self._history: dict[str, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=3))
        """For each kind and sweep: the count of watch events before it, and a hash of what it found."""
        self._silent_at: dict[str, int] = {}

    def is_alive(self) -> bool:
        """kopf lets a watch die of an unexpected error and carries on, so that takes a restart."""
        is_deaf = any(self._cache.watch_events[kind] == count for kind, count in self._silent_at.items())
        return not is_deaf and time.monotonic() - self._swept_at < 3 * self._period

    async def run(self) -> None:
        while True:
            try:
                for kind in WATCHED:
                    await self._sweep(kind)
            except (ApiAwayError, RefusedError) as error:
                log.warning("cannot list: %s", error)
                ERRORS.inc()
                await asyncio.sleep(min(5, self._period))
                continue
            self._swept_at = time.monotonic()
            self.has_swept.set()
            await asyncio.sleep(self._period)

    async def _sweep(self, kind: str) -> None:
        heard, versions, taken_at = self._cache.watch_events[kind], {}, 0
        query = {} if kind == "TrainingRun" else {"labelSelector": RUN_UID}
        async for page, version in self._api.listing(kind, self._namespace, **query):
            taken_at = version
            for body in page:
                versions[body["metadata"]["uid"]] = body["metadata"]["resourceVersion"]
                self._cache.see(kind, body)
        self._cache.keep_only(kind, set(versions), taken_at)

        history = self._history[kind]
        history.append((heard, hash(frozenset(versions.items()))))
        # Something changed between the first two, and a whole period later the watch has still told of nothing.
        if len(history) == 3 and history[0][1] != history[1][1] and history[0][0] == heard:
            log.warning("the watch of each %s has gone silent", kind)
            self._silent_at[kind] = heard
