import asyncio

from headway.episodes.group import Episode, Group, Segment
from headway.reward.scorer import Scorer
from headway.reward.service import Consumer
from headway.runtime.exchange import Exchange
from headway.runtime.watchdog import Watchdog
from headway.spec.models import Reward
from headway.wire.episodes_pb2 import Attempt, Ref


def test_quick_groups_travel_together_and_neither_a_stuck_nor_a_lost_one_holds_them_up(redis_url):
    stuck, lost = 20, 30

    class Sticking:
        async def score(self, group):
            await asyncio.sleep(3600 if group.row["draw"] == stuck else 0)
            return [group.row["draw"]], ""

    async def score_all():
        exchange, refs, fetches = Exchange(redis_url, "run"), [], []
        await exchange.reset()
        for draw in range(100):
            ref = Ref(attempt=Attempt(draw=draw))
            if draw != lost:
                await exchange.store.put(ref, Group([Segment.given([1])], [Episode(0, True, [])], {"draw": draw}))
            await exchange.generated.add(ref)
        find, consumer = exchange.store.find, Consumer(exchange, Watchdog(60))
        exchange.store.find = lambda wanted: fetches.append(wanted) or find(wanted)
        tasks = [asyncio.create_task(consumer.work(Sticking())) for _ in range(2)]
        while len(refs) < 99:
            refs += [entry.ref for entry in await exchange.scored.take("controller", 100)]
        left = await exchange.generated.check()
        for task in tasks:
            task.cancel()
        return refs, left, len(fetches)

    refs, left, fetches = asyncio.run(asyncio.wait_for(score_all(), 60))
    assert {ref.attempt.draw: "lost" if ref.lost else ref.rewards[0] for ref in refs} == {
        draw: "lost" if draw == lost else draw for draw in range(100) if draw != stuck
    }
    assert left == 1
    assert fetches < 50


def test_waiting_in_the_queue_does_not_count_against_a_rewards_time(redis_url, tmp_path):
    """Pitfall 26. Also, all 200 are stored at once, which is more than a pool has connections."""
    (tmp_path / "f.py").write_text("import time\ndef f(completions):\n    time.sleep(0.05)\n    return [1]")
    settings = Reward.model_validate({"functions": [{"python": f"{tmp_path}/f.py:f"}], "timeoutSeconds": 1})
    group = Group([Segment.given([1])], [Episode(0, True, [{"content": "a"}])], {"prompt": "p"})

    async def score_all():
        exchange, refs, scorers = Exchange(redis_url, "run"), [], [Scorer(settings), Scorer(settings)]
        await exchange.reset()
        given = [Ref(attempt=Attempt(draw=draw)) for draw in range(200)]
        await asyncio.gather(*(exchange.store.put(ref, group) for ref in given))
        await asyncio.gather(*map(exchange.generated.add, given))
        consumer = Consumer(exchange, Watchdog(60))
        tasks = [asyncio.create_task(consumer.work(scorer)) for scorer in scorers]
        while len(refs) < 200:
            refs += [entry.ref for entry in await exchange.scored.take("controller", 100)]
        for task, scorer in zip(tasks, scorers, strict=True):
            task.cancel()
            scorer.close()
        return refs

    assert [list(ref.rewards) for ref in asyncio.run(asyncio.wait_for(score_all(), 120))] == [[1]] * 200
