"""What must hold after every event, worked out from what the parts did, and from the controller's state."""

import json
import math
from collections import Counter
from functools import cache

from tests.simulation.parts import incarnation_of, key_of


class BrokenPromiseError(AssertionError):
    pass


def promise(holds, words):
    if not holds:
        raise BrokenPromiseError(words)


@cache
def _taken_as_settled(cursor_json):
    cursor = json.loads(cursor_json)
    return sorted(set(range(cursor["next_draw"])) - set(cursor["unsettled"]))


def _draws_of(steps):
    return sorted(draw for step in steps for draw in step.settled)


class Promises:
    def __init__(self, world):
        self.world = world
        self.newest_owner, self.durable = 0, ()
        self.failed = set()
        """Attempts whose reward really failed."""
        self.stray = set()
        """Payloads with no ref: it has yet to be sent, or a fault took it."""
        self._leases = {}
        """By incarnation and draw: the gap that was allowed at its first lease, its latest attempt and replica."""
        self._empty_in_a_row, self._benched = Counter(), set()
        self._last_join = None

    def check(self):
        world, now = self.world, self.world.controller.core.now
        for steps in (self.durable, *(trainer.steps for trainer in world.trainers if not trainer.life)):
            promise(not steps or _draws_of(steps) == _taken_as_settled(steps[-1].cursor), "every draw counts once")
        if not now:
            return
        promise(not now.diagnosis.fatal, "faults that end do not fail the run")
        promise(all(draw.due >= now.version for draw in now.ledger), "no open draw is overdue")

        trainer = world.trainers[int(world.controller.joined.weights_address)]
        promise(now.version <= len(trainer.steps), "a step counts only once the trainer has finished it")
        in_training = now._in_training.settled if now._in_training else ()
        known = [*(each.draw for each in (*in_training, *now._settled)), *now.ledger.unsettled()]
        promise(
            sorted(known + _draws_of(trainer.steps[: now.version])) == list(range(now.ledger.next_draw)),
            "every draw counts once",
        )

        current = incarnation_of(world.controller.joined.weights)
        needed = {*(each.draw for each in in_training), *(draw.number for draw in now.ledger)}
        if spare := {key for key in world.redis.payloads if key[0] != current or key[1] not in needed} - self.stray:
            told_of = {key_of(ref) for stream in (world.redis.streams or {}).values() for ref in stream.values()}
            promise(not world.redis.streams or spare <= told_of, "Redis holds only what is needed")

    def joined(self, request):
        controller, order = self.world.controller, incarnation_of(request.weights)
        before, self._last_join = self._last_join, (controller.life, order)
        promise(before is None or self._last_join > before, "incarnations only rise")
        self.world.counts["joins"] += 1
        self._empty_in_a_row, self._benched = Counter(), set()

    def heard(self, replica, status):
        if status.healthy:
            self._benched.discard(replica)

    def takes(self, ref):
        """From the stream of scored refs."""
        controller = self.world.controller
        now = controller.core.now
        if now and ref.incarnation == controller.joined.weights.incarnation and now.awaits(ref.attempt):
            replica = self._leases[key_of(ref)[:2]][2]
            if not ref.HasField("failure"):
                self._empty_in_a_row[replica] = 0
            elif ref.failure.outcome == "empty_answer":
                self._empty_in_a_row[replica] += 1
                self._benched |= {replica} if self._empty_in_a_row[replica] >= 3 else set()

    def granted(self, draws):
        if not draws:
            return
        now, settings = self.world.controller.core.now, self.world.spec.adaptive_async
        current, size = incarnation_of(self.world.controller.joined.weights), self.world.spec.algorithm.prompts_per_step
        for draw in draws:
            promise(draw.replica not in self._benched, "a replica that keeps failing gets no lease until it is healthy")
            gap = settings.max_version_gap if draw.attempt == 1 else self._leases[current, draw.number][0]
            self._leases[current, draw.number] = gap, draw.attempt, draw.replica
            self.world.counts["draws leased again"] += draw.attempt > 1
        if any(draw.attempt == 1 for draw in draws):
            promise(settings.min_async_ratio <= now.ratio <= settings.max_async_ratio, "the ratio keeps its limits")
            places = math.ceil(size * (1 + now.ratio * settings.max_version_gap) - 1e-9)
            promise(now.untrained <= min(places, size * (self.world.spec.steps - now.version)), "admission is bounded")

    def trains_on(self, trainer, batch, payloads):
        ours, done = incarnation_of(trainer.version()), len(trainer.steps)
        promise(len(batch.refs) == self.world.spec.algorithm.prompts_per_step, "a batch is whole")
        for ref, sampled_by in zip(batch.refs, payloads, strict=True):
            gap, attempt, _ = self._leases[ours, ref.attempt.draw]
            promise(incarnation_of(ref) == ours and ref.attempt.number == attempt, "only the current attempt counts")
            for version, weights in sampled_by:
                promise(version <= done and weights is [None, *trainer.steps][version], "tokens come from this history")
                promise(done - version <= gap, "staleness is bounded")
                self.world.counts["groups at the limit"] += 0 < done - version == gap
        trained = {ref.attempt.draw for ref in batch.refs}
        for each in batch.settled:
            attempt = ours, each.draw, self._leases[ours, each.draw][1]
            promise(
                each.draw in trained if each.outcome == "trained" else attempt in self.failed, "no group is dropped"
            )

    def found_a_payload_missing(self, trainer):
        controller = self.world.controller
        is_current = controller.core.now and controller.joined.weights.incarnation == trainer.version().incarnation
        promise(not is_current or self.world.redis.has_lost_data, "no payload is freed while it is needed")

    def committed(self, trainer, steps):
        promise(trainer.owner == self.newest_owner, "a trainer that was replaced commits nothing")
        promise(steps[: len(self.durable)] == self.durable, "what is committed stays")
        self.durable = steps
