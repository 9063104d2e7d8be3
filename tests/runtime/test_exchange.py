import asyncio

import numpy as np
import pytest
import redis

from headway.episodes.group import Episode, Group, Segment
from headway.episodes.outcome import DrawFailedError
from headway.runtime import trajectories
from headway.runtime.exchange import Exchange
from headway.runtime.streams import StreamMissingError
from headway.runtime.trajectories import PayloadLostError
from headway.wire.episodes_pb2 import Attempt, Ref

GROUP = Group([Segment.given([1, 2]), Segment.sampled(0, [3], [-0.5], [4])], [Episode(1, True, [])], {"prompt": "a"})


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"\0", lambda data: b""])
def test_a_short_or_changed_payload_is_an_error(redis_url, damage):
    async def scenario():
        exchange, ref, client = Exchange(redis_url, "run"), Ref(), redis.Redis.from_url(redis_url)
        await exchange.store.put(ref, GROUP)
        assert np.array_equal((await exchange.store.get([ref]))[0].sampled_versions(), [4])
        (key,) = client.keys()
        client.set(key, damage(client.get(key)))
        with pytest.raises(PayloadLostError):
            await exchange.store.get([ref])
        await exchange.store.release([ref])
        assert client.keys() == []

    asyncio.run(scenario())


def test_an_entry_goes_to_another_consumer_only_once_it_is_abandoned(redis_url):
    async def scenario():
        exchange = Exchange(redis_url, "run")
        await exchange.reset()
        stream = exchange.generated
        await stream.add(Ref(size=1))
        (entry,) = await stream.take("first", 5)
        assert await stream.take("second", 5, 0.01) == await stream.take_abandoned("second", 5, 60) == []
        assert await stream.take_abandoned("second", 5, 0) == [entry]
        await stream.done([entry.id])
        assert await stream.check() == 0

    asyncio.run(scenario())


def test_clearing_a_run_wakes_its_readers_and_spares_other_runs(redis_url):
    async def scenario():
        ours, theirs = Exchange(redis_url, "run"), Exchange(redis_url, "run2")
        for exchange in (ours, theirs):
            await exchange.reset()
        await theirs.scored.add(Ref())
        reading = asyncio.create_task(ours.scored.take("reader", 1, 30))
        await asyncio.sleep(0.1)
        await ours.clear()
        await ours.scored.add(Ref())
        for call in (reading, ours.scored.check(), ours.scored.take_abandoned("reader", 1, 0)):
            with pytest.raises(StreamMissingError):
                await call
        assert await theirs.scored.check() == 1

    asyncio.run(scenario())


def test_a_group_over_the_limit_is_refused_and_a_release_takes_earlier_attempts_too(redis_url, monkeypatch):
    async def scenario():
        store, client = Exchange(redis_url, "run").store, redis.Redis.from_url(redis_url)
        refs = [Ref(attempt=Attempt(draw=7, number=number)) for number in (1, 2, 3)]
        for ref in refs:
            await store.put(ref, GROUP)
        await store.release([refs[1]])
        assert client.dbsize() == 1 and await store.get([refs[2]])
        monkeypatch.setattr(trajectories, "MOST_PAYLOAD_BYTES", refs[0].size - 1)
        with pytest.raises(DrawFailedError, match="the limit is"):
            await store.put(refs[0], GROUP)
        assert client.dbsize() == 1

    asyncio.run(scenario())
