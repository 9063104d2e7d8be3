"""The real controller logic, against simulated replicas, rewards and a trainer."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from headway.controller import incarnation
from headway.controller.incarnation import Incarnation, Rows
from headway.controller.ledger import Stage
from headway.wire.episodes_pb2 import Attempt, Failure, Ref
from tests.support.specs import SYNCHRONOUS, make_spec

STEPS = 40


class Simulation:
    """Answer times are Pareto with no finite variance. Replicas get each version after delays of their own."""

    def __init__(self, seed, faults=False, **adaptive):
        self.rng = rng = random.Random(seed)
        self.size, self.limit, self.faults = rng.randint(1, 8), rng.randint(1, 5), faults
        adaptive = {"maxVersionGap": self.limit, "minAsyncRatio": rng.choice([0.3, 1]), "maxAsyncRatio": 1} | adaptive
        self.spec = make_spec(steps=STEPS, algorithm={"promptsPerStep": self.size}, adaptiveAsync=adaptive)
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.replica_count, self.names = rng.randint(1, 3), itertools.count()
        self.gaps, self.settled, self.cursor, self.step = [], [], "", 0
        self.join()
        while self.step < STEPS:
            assert self.events, "the run is stuck"
            self.now, _, event = heapq.heappop(self.events)
            event()
            self.react()

    def later(self, delay, event):
        heapq.heappush(self.events, (self.now + delay, next(self.order), event))

    def join(self):
        self.controller = Incarnation(self.spec, Rows(50, "data"), self.step, self.cursor, lambda: self.now)
        self.events, self.versions, self.training = [], {}, False
        for _ in range(self.replica_count):
            self.add_replica()

    def add_replica(self):
        name, version = next(self.names), self.step
        self.versions[name] = -1
        self.later(self.rng.random(), lambda: self.load(name, version))

    def load(self, replica, version):
        if replica in self.versions and version > self.versions[replica]:
            self.versions[replica] = version
            self.controller.replica_holds(replica, version)

    def lose(self, replica):
        if self.versions.pop(replica, None) is not None:
            self.controller.replica_left(replica)
            self.add_replica()

    def react(self):
        for draw in self.controller.grant_leases():
            ref = Ref(
                attempt=Attempt(draw=draw.number, number=draw.attempt), oldest_version=self.versions[draw.replica]
            )
            if self.faults and self.rng.random() < 0.05:
                ref.failure.CopyFrom(Failure(outcome="no_reward"))
            if self.faults and self.rng.random() < 0.03:
                self.later(self.rng.random(), lambda replica=draw.replica: self.lose(replica))
            for _ in range(1 + (self.faults and self.rng.random() < 0.1)):
                self.later(self.rng.paretovariate(1.1), lambda ref=ref: self.controller.scored(ref))
        if not self.training and (batch := self.controller.next_batch()):
            self.training = True
            self.later(self.rng.uniform(0.1, 1), lambda: self.train(batch))

    def train(self, batch):
        if self.faults and self.rng.random() < 0.05:
            return self.join()
        assert len(batch.refs) == self.size
        self.gaps += [self.step - ref.oldest_version for ref in batch.refs]
        self.settled += batch.settled
        self.step, self.cursor, self.training = self.step + 1, batch.cursor_json, False
        self.controller.finish_step(self.step, self.rng.uniform(0, 0.25))
        for replica in self.versions:
            self.later(self.rng.expovariate(1), lambda replica=replica, version=self.step: self.load(replica, version))


@pytest.mark.parametrize("faults", [False, True])
def test_the_gap_stays_within_its_limit_and_every_draw_counts_once(faults):
    reached_the_limit = 0
    for seed in range(150):
        run = Simulation(seed, faults)
        assert 0 <= min(run.gaps) <= max(run.gaps) <= run.limit
        reached_the_limit += max(run.gaps) == run.limit
        draws, outcomes = sorted(each.draw for each in run.settled), Counter(each.outcome for each in run.settled)
        assert len(set(draws)) == len(draws)
        assert sorted(draws + run.controller.ledger.unsettled()) == list(range(run.controller.ledger.next_draw))
        assert outcomes["trained"] == STEPS * run.size
        assert faults or draws == list(range(STEPS * run.size))
    assert reached_the_limit > 100


@pytest.mark.parametrize("faults", [False, True])
def test_with_both_ratios_zero_every_gap_is_zero(faults):
    assert {gap for seed in range(30) for gap in Simulation(seed, faults, **SYNCHRONOUS).gaps} == {0}


def test_the_simulation_catches_a_composition_that_looks_only_at_what_is_due_now(monkeypatch):
    def short_sighted(draws, size, version):
        draws = sorted(draws, key=lambda draw: draw.due)
        batch = [draw for draw in draws if draw.stage is Stage.SCORED][:size]
        waiting = any(draw.due <= version and draw.stage is not Stage.SCORED for draw in draws)
        return batch if len(batch) == size and not waiting else None

    monkeypatch.setattr(incarnation, "compose", short_sighted)
    assert any(max(run.gaps) > run.limit for run in map(Simulation, range(30)))


def test_live_changes_keep_each_draw_within_the_limit_that_it_was_leased_under():
    class Edited(Simulation):
        def react(self):
            if self.rng.random() < 0.05:
                adaptive = {"maxVersionGap": self.rng.randint(0, 5), "minAsyncRatio": 1, "maxAsyncRatio": 1}
                self.controller.spec = make_spec(
                    steps=STEPS, algorithm={"promptsPerStep": self.size}, adaptiveAsync=adaptive
                )
            super().react()
            assert all(draw.due >= self.step for draw in self.controller.ledger)

    for seed in range(60):
        run = Edited(seed)
        assert sorted(each.draw for each in run.settled) == list(range(STEPS * run.size))
