"""The reward process: take a generated ref, score its group, and hand the ref on."""

import asyncio
import secrets
import time
from contextlib import suppress

from prometheus_client import Counter, Histogram

from headway.episodes.outcome import DrawFailedError, Outcome
from headway.reward.scorer import Scorer
from headway.runtime.exchange import Exchange
from headway.runtime.service import Service
from headway.runtime.streams import Entry, StreamMissingError
from headway.runtime.trajectories import PayloadLostError
from headway.wire.episodes_pb2 import Failure, Ref

GROUPS = Counter("headway_reward_groups", "Groups handed on", ["result"])
SECONDS = Histogram("headway_reward_seconds", "Time to score one group")

_WORKERS = 2
"""One group that is slow to score should not hold up the others."""
_HOLD_SECONDS = 1.0
_ABANDONED_SECONDS = 5.0


class Consumer:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._name = secrets.token_hex(8)
        self._in_hand: set[bytes] = set()
        self._found_none_at = 0.0

    async def work(self, scorer: Scorer) -> None:
        generated = self._exchange.generated
        while True:
            try:
                entries = await self._take_abandoned() or await generated.take(self._name, 1)
            except StreamMissingError:
                await asyncio.sleep(0.1)
                continue
            for entry in entries:
                self._in_hand.add(entry.id)
                await self._score(entry.ref, scorer)
                await generated.hand_on(entry, self._exchange.scored)
                self._in_hand.discard(entry.id)

    async def hold_entries(self) -> None:
        """Entries that nobody holds go to another replica, so a slow reward is told apart from a dead one."""
        while True:
            await asyncio.sleep(_HOLD_SECONDS)
            with suppress(StreamMissingError):
                await self._exchange.generated.hold(self._name, self._in_hand)

    async def _take_abandoned(self) -> list[Entry]:
        if time.monotonic() - self._found_none_at < _HOLD_SECONDS:
            return []
        entries = await self._exchange.generated.take_abandoned(self._name, 1, _ABANDONED_SECONDS)
        self._found_none_at = 0 if entries else time.monotonic()
        return entries

    async def _score(self, ref: Ref, scorer: Scorer) -> None:
        try:
            (group,) = await self._exchange.store.get([ref])
            with SECONDS.time():
                ref.rewards.extend(await scorer.score(group))
        except PayloadLostError:
            ref.lost = True
        except DrawFailedError as error:
            ref.failure.CopyFrom(Failure(outcome=error.outcome, detail=str(error)))
        GROUPS.labels("lost" if ref.lost else ref.failure.outcome or "scored").inc()


async def serve(service: Service) -> None:
    consumer = Consumer(Exchange(service.redis_url, service.run_id))
    scorers = [Scorer(service.spec.reward) for _ in range(_WORKERS)]
    await asyncio.gather(*(scorer.start() for scorer in scorers))
    for result in ("scored", Outcome.REWARD_ERROR):  # Prometheus sees no rise in a series that starts at 1.
        GROUPS.labels(result)
    service.ready = True
    await service.until_stopped(consumer.hold_entries(), *map(consumer.work, scorers))
