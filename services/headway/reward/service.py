"""The reward process: take generated refs, score their groups, and hand the refs on."""

import asyncio
import secrets
import time
from collections import deque
from contextlib import suppress

from prometheus_client import Counter, Histogram

from headway.episodes.group import Group
from headway.episodes.outcome import DrawFailedError, Outcome
from headway.reward.scorer import Scorer
from headway.runtime.exchange import Exchange
from headway.runtime.service import Service
from headway.runtime.streams import Entry, StreamMissingError
from headway.runtime.timing import TimeSpent
from headway.runtime.watchdog import Watchdog
from headway.wire.episodes_pb2 import Failure, Ref

GROUPS = Counter("headway_reward_groups", "Groups handed on", ["result"])
SECONDS = Histogram("headway_reward_seconds", "Time to score one group")
TIME = TimeSpent("reward_worker", "The two workers' time: to wait, fetch, score and hand on")

_WORKERS = 2
"""One group that is slow to score should not hold up the others."""
_HOLD_SECONDS = 1.0
_ABANDONED_SECONDS = 5.0
_WORK_IN_HAND_SECONDS = 0.02
"""A quick reward's groups travel together, at the cost of one. A slow one's are left for any replica that is free."""
_MOST_AT_ONCE = 32


class Consumer:
    """Scoring has a deadline of its own. All else that it waits for is Redis."""

    def __init__(self, exchange: Exchange, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._exchange = exchange
        self._name = secrets.token_hex(8)
        self._in_hand: set[bytes] = set()
        self._unscored: deque[tuple[Entry, Group | None]] = deque()
        self._scored: list[Entry] = []
        self._found_none_at = 0.0

    async def work(self, scorer: Scorer) -> None:
        seconds = _WORK_IN_HAND_SECONDS
        while True:
            if not self._unscored or seconds >= _WORK_IN_HAND_SECONDS:
                await self._hand_on()
            if not self._unscored:
                await self._take(max(1, min(_MOST_AT_ONCE, int(_WORK_IN_HAND_SECONDS / seconds))))
                continue
            (entry, group), began = self._unscored.popleft(), time.perf_counter()
            await self._score(entry.ref, group, scorer)
            self._scored.append(entry)
            seconds = time.perf_counter() - began

    async def hold_entries(self) -> None:
        """Entries that nobody holds go to another replica, so a slow reward is told apart from a dead one."""
        while True:
            await asyncio.sleep(_HOLD_SECONDS)
            await self._hand_on()  # Both workers may be stuck on slow groups.
            with suppress(StreamMissingError), self._watchdog.calling_redis():
                await self._exchange.generated.hold(self._name, self._in_hand)

    async def _take(self, count: int) -> None:
        with TIME.on("wait"), self._watchdog.calling_redis():
            try:
                # The wait is short, because the other worker may meanwhile fetch groups and get stuck on the first.
                entries = await self._take_abandoned(count) or await self._exchange.generated.take(
                    self._name, count, 0.2
                )
            except StreamMissingError:
                return await asyncio.sleep(0.1)
        if entries:
            self._in_hand.update(entry.id for entry in entries)
            with TIME.on("fetch"), self._watchdog.calling_redis():
                groups = await self._exchange.store.find([entry.ref for entry in entries])
            self._unscored += zip(entries, groups, strict=True)

    async def _take_abandoned(self, count: int) -> list[Entry]:
        if time.monotonic() - self._found_none_at < _HOLD_SECONDS:
            return []
        entries = await self._exchange.generated.take_abandoned(self._name, count, _ABANDONED_SECONDS)
        self._found_none_at = 0 if entries else time.monotonic()
        return entries

    async def _score(self, ref: Ref, group: Group | None, scorer: Scorer) -> None:
        if group is None:
            ref.lost = True
        else:
            try:
                with SECONDS.time(), TIME.on("score"):
                    rewards, ref.reward_error = await scorer.score(group)
                ref.rewards.extend(rewards)
            except DrawFailedError as error:
                ref.failure.CopyFrom(Failure(outcome=error.outcome, detail=str(error)))
        GROUPS.labels("lost" if ref.lost else ref.failure.outcome or "scored").inc()

    async def _hand_on(self) -> None:
        entries, self._scored = self._scored, []
        if entries:
            with TIME.on("hand on"), self._watchdog.calling_redis():
                await self._exchange.generated.hand_on(entries, self._exchange.scored)
            self._in_hand.difference_update(entry.id for entry in entries)


async def serve(service: Service) -> None:
    consumer = Consumer(Exchange(service.redis_url, service.run_id), service.watchdog)
    scorers = [Scorer(service.spec.reward) for _ in range(_WORKERS)]
    await asyncio.gather(*(scorer.start() for scorer in scorers))
    for result in ("scored", Outcome.REWARD_ERROR):  # Prometheus sees no rise in a series that starts at 1.
        GROUPS.labels(result)
    service.ready = True
    await service.until_stopped(consumer.hold_entries(), *map(consumer.work, scorers))
