"""One seeded schedule: a clock, a network that loses, doubles and reorders, and processes that crash and pause.

The controller and run storage's history are the real code. The other parts are models, in `parts.py`.
"""

import heapq
import itertools
import random
from collections import Counter

from tests.simulation.parts import Controller, Records, Redis, Replica, Reward, Trainer
from tests.simulation.promises import BrokenPromiseError, Promises
from tests.support.specs import make_spec

STEPS = 12
FAULTS_END_AT = 150
MUST_FINISH_BY = 3000


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.time, self.counts = 0.0, Counter()
        self._events, self._order = [], itertools.count()
        # A schedule with every kind of fault never gets far ahead, so each leaves some kinds out.
        self.loss, self.doubling = (rng.choice([0, 0, 0.02, 0.1]) for _ in range(2))
        self._faults = [fault for fault in FAULTS if rng.random() < 0.5]
        self._fault_every = rng.choice([3, 10, 30])
        self._batch, self.every_steps = rng.randint(1, 4), rng.randint(1, 4)
        self.spec = self.new_spec()
        self.promises, self.records, self.checkpoints = Promises(self), Records(), {}
        self.redis, self.reward, self.controller = Redis(self), Reward(self), Controller(self)
        self.replicas = [Replica(self) for _ in range(rng.randint(1, 3))]
        self.trainers = []
        self.start_trainer()
        self.finished = False

    def run(self):
        self.later(self.rng.expovariate(1 / self._fault_every), self._inject)
        while not self.finished:
            self.time, _, event = heapq.heappop(self._events)
            if self.time > MUST_FINISH_BY:
                raise BrokenPromiseError("the run finishes once the faults end")
            event()
            self.counts["events"] += 1
            self.promises.check()
        return self

    @property
    def is_faulty(self):
        return self.time < FAULTS_END_AT

    def new_spec(self):
        low, high = self.rng.choice([(0, 0), (0.3, 1), (1, 1), (1, 1)])
        return make_spec(
            steps=STEPS,
            stallSeconds=self.rng.choice([30, 90]) if not hasattr(self, "spec") else self.spec.stall_seconds,
            algorithm={"promptsPerStep": self._batch},
            reward={"functions": [{"name": "math"}], "maxErrorShare": 1},
            adaptiveAsync={"minAsyncRatio": low, "maxAsyncRatio": high, "maxVersionGap": self.rng.randint(0, 4)},
        )

    def later(self, delay, event):
        heapq.heappush(self._events, (self.time + delay, next(self._order), event))

    def copies(self):
        """How many times a message arrives."""
        luck = self.rng.random() if self.is_faulty else 1
        count = 0 if luck < self.loss else 2 if luck < self.loss + self.doubling else 1
        self.counts["lost messages"] += count == 0
        self.counts["doubled messages"] += count == 2
        return count

    def delay(self):
        """Each message has its own, so any may overtake another."""
        is_late = self.is_faulty and self.rng.random() < 0.05
        self.counts["late messages"] += is_late
        return self.rng.uniform(0, 12 if is_late else 0.1)

    def send(self, receiver, event):
        for _ in range(self.copies()):
            receiver.after(self.delay(), event)

    def start_trainer(self):
        self.trainers.append(Trainer(self))

    def _inject(self):
        if self.is_faulty and self._faults:
            fault = self.rng.choice(self._faults)
            self.counts[fault.__name__.replace("_", " ")] += 1
            fault(self)
            self.later(self.rng.expovariate(1 / self._fault_every), self._inject)


def crashes(world):
    world.rng.choice([world.controller, world.reward, world.trainers[-1], *world.replicas]).crash()


def pauses(world):
    part = world.rng.choice([world.controller, world.reward, world.trainers[-1], *world.replicas])
    part.paused_until = world.time + world.rng.uniform(0, 40)


def paused_trainers_replaced(world):
    world.trainers[-1].paused_until = world.time + world.rng.uniform(0, 20)
    world.start_trainer()


def broken_connections(world):
    world.rng.choice(world.replicas).attach()


def sick_replicas(world):
    """It answers nothing, and at once. It may still pass its trial. Much more of this would rightly fail the run."""
    if world.counts["sick replicas"] <= 4:
        world.rng.choice(world.replicas).empty_answers = world.rng.randint(1, 7)
    else:
        world.counts["sick replicas"] -= 1


def emptied_redis(world):
    world.redis.lose_all()


def evicted_payloads(world):
    world.redis.evict()


def live_edits(world):
    world.spec = world.new_spec()
    world.controller.core.change(world.spec, False)


FAULTS = (
    crashes,
    pauses,
    paused_trainers_replaced,
    broken_connections,
    sick_replicas,
    emptied_redis,
    evicted_payloads,
    live_edits,
)
