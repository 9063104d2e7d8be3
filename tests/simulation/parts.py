"""The processes of a simulated run. Each does what its service does at the edge, with numbers in place of tensors."""

import itertools
from dataclasses import dataclass, field

from headway.controller.coordinator import Coordinator, LateJoinError, UnknownTrainerError
from headway.controller.incarnation import Rows
from headway.runtime.storage.history import History, Record, SupersededError
from headway.wire.control_pb2 import Drift, JoinRequest, ReplicaStatus, StepReport
from headway.wire.episodes_pb2 import Failure, Incarnation, Ref
from headway.wire.weights_pb2 import WeightVersion

TICK = 2
CALL_DEADLINE = 2


def incarnation_of(message):
    return message.incarnation.owner, message.incarnation.join


def key_of(ref):
    return incarnation_of(ref), ref.attempt.draw, ref.attempt.number


class Process:
    def __init__(self, world):
        self.world, self.rng = world, world.rng
        self.life, self.paused_until = 0, 0

    def after(self, delay, event):
        """It never happens if the process crashes first, and waits while that is paused."""
        life = self.life

        def happen():
            if self.life == life and self.world.time < self.paused_until:
                self.world.later(self.paused_until - self.world.time + self.rng.random() / 10, happen)
            elif self.life == life:
                event()

        self.world.later(delay, happen)

    def crash(self):
        self.life += 1
        self.paused_until = self.world.time + self.rng.uniform(0, 5)
        self.start()


class Records(dict):
    """What a history needs of a store."""

    location = "simulated"
    read = dict.get

    def names_in(self, prefix):
        return [path.removeprefix(f"{prefix}/") for path in self]

    def create(self, path, content):
        return self.setdefault(path, content) == content


class Redis:
    def __init__(self, world):
        self.world, self._ids = world, itertools.count()
        self.payloads, self.streams = {}, None
        self.has_lost_data = False

    def reset(self):
        self.payloads, self.streams, self.has_lost_data = {}, {"generated": {}, "scored": {}}, False

    def lose_all(self):
        self.payloads, self.streams, self.has_lost_data = {}, None, True

    def evict(self):
        if self.payloads:
            del self.payloads[self.world.rng.choice(list(self.payloads))]
            self.has_lost_data = True

    def release(self, refs):
        for incarnation, draw, attempt in map(key_of, refs):
            for number in range(1, attempt + 1):
                self.payloads.pop((incarnation, draw, number), None)

    def add(self, name, ref):
        """Return whether it is there now."""
        copies = self.world.copies() if self.streams else 0
        for _ in range(copies):
            self.streams[name][entry := next(self._ids)] = ref
            self.world.later(self.world.delay(), lambda entry=entry: self._offer(name, entry))
        return bool(copies)

    def _offer(self, name, entry):
        """Until a reader is done with it."""
        reader = self.world.reward if name == "generated" else self.world.controller
        if not self.streams or entry not in self.streams[name]:
            return
        if self.world.time < reader.paused_until:
            return self.world.later(reader.paused_until - self.world.time + 0.1, lambda: self._offer(name, entry))
        reader.take(self.streams[name].pop(entry))


class Reward(Process):
    def start(self):
        pass

    def take(self, given):
        redis, ref = self.world.redis, Ref()
        ref.CopyFrom(given)
        ref.lost = key_of(ref) not in redis.payloads
        if not ref.lost and self.rng.random() < 0.03:
            ref.failure.CopyFrom(Failure(outcome="reward_error"))
            self.world.promises.failed.add(key_of(ref))
        if not redis.add("scored", ref):
            self.world.promises.stray.add(key_of(ref))


class Controller(Process):
    """As `controller/servicer.py`."""

    def __init__(self, world):
        super().__init__(world)
        self.numbers = itertools.count()
        self.start()

    def start(self):
        self.ticks, self.attached, self.joined = 0, {}, None
        self.core = Coordinator(self.world.spec, "run", Rows(50, "data"), lambda row: {}, lambda: self.ticks * TICK)
        self.after(TICK, self.tick)
        for replica in getattr(self.world, "replicas", ()):
            replica.after(self.rng.random(), replica.attach)

    def tick(self):
        self.ticks += 1
        # A stall during the faults may be real. A run that is still stalled after them has broken a promise.
        self.core.change(self.world.spec, waiting_for_pods=self.world.time < 200)
        if now := self.core.now:
            now.tick()
            if streams := self.world.redis.streams:
                with now.counting_refs() as counted:
                    counted += map(len, streams.values())
            else:
                self.core.forget(now, "a stream is gone")
        self.dispatch(to_all=True)
        self.after(TICK, self.tick)

    def dispatch(self, to_all=False):
        granted = self.core.grant_leases()
        self.world.promises.granted(granted)
        for number in self.attached if to_all else sorted({draw.replica for draw in granted}):
            if directive := self.core.directive(number):
                replica = self.attached[number]
                self.world.send(replica, lambda r=replica, n=number, d=directive: r.follow(n, d))

    def attach(self, number, replica):
        self.attached[number] = replica
        self.core.attach(number)

    def detach(self, number):
        if self.attached.pop(number, None):
            self.core.detach(number)
            self.dispatch()

    def hear(self, number, status):
        self.world.promises.heard(number, status)
        self.core.hear(number, status)
        self.dispatch()

    def take(self, ref):
        self.world.promises.takes(ref)
        if not self.core.accept(ref):
            self.world.redis.release([ref])
        self.dispatch()

    def join(self, request):
        with self.core.joining(request):
            self.world.redis.reset()
        self.joined = request
        self.world.promises.joined(request)
        self.dispatch(to_all=True)

    def next_batch(self, weights):
        return self.core.next_batch(weights)

    def report(self, report):
        self.world.redis.release(self.core.report(report))
        self.dispatch(to_all=True)


class Replica(Process):
    """As `rollout/replica.py`. Answer times are Pareto, with no finite variance."""

    def __init__(self, world):
        super().__init__(world)
        self.number, self.empty_answers = None, 0
        self.start()

    def start(self):
        self.attach()
        self.after(TICK, self.tell_for_ever)

    def attach(self):
        controller, old = self.world.controller, self.number
        self.number = number = next(controller.numbers)
        self.directive, self.held, self.weights = None, WeightVersion(), None
        self.working, self.generated, self.is_fetching = {}, [], False
        controller.after(self.world.delay(), lambda: controller.detach(old))
        controller.after(0, lambda: number == self.number and controller.attach(number, self))

    def tell_for_ever(self):
        self.tell()
        self.fetch()
        self.after(TICK, self.tell_for_ever)

    def tell(self):
        status = ReplicaStatus(
            weights=self.held,
            progressing=[ref.attempt for ref in self.working.values()],
            generated=self.generated,
            healthy=bool(self.directive and self.directive.benched),
        )
        self.generated, controller = [], self.world.controller
        self.world.send(controller, lambda number=self.number: controller.hear(number, status))

    def follow(self, number, directive):
        ours = incarnation_of(self.directive.weights) if self.directive else (0, 0)
        if number != self.number or incarnation_of(directive.weights) < ours:
            return
        if incarnation_of(directive.weights) != ours:
            self.working, self.generated = {}, []
        self.directive = directive
        for lease in directive.leases:
            ref = Ref(run="run", incarnation=directive.weights.incarnation, attempt=lease.attempt)
            self.working[lease.attempt.draw] = ref
            if self.empty_answers and self.world.is_faulty:
                self.empty_answers -= 1
                self.answer_nothing(ref)
                continue
            seconds = min(60, self.rng.paretovariate(1.1))
            self.after(seconds, lambda ref=ref, first=self.weights: self.finish(ref, first))
        self.fetch()

    def answer_nothing(self, ref):
        ref.failure.CopyFrom(Failure(outcome="empty_answer"))
        self.world.promises.failed.add(key_of(ref))
        self.world.redis.add("scored", ref)
        del self.working[ref.attempt.draw]
        self.generated.append(ref.attempt)

    def finish(self, ref, first_weights):
        if self.working.get(ref.attempt.draw) is not ref:
            return
        promises, redis = self.world.promises, self.world.redis
        redis.payloads[key_of(ref)] = first_weights, self.weights
        promises.stray.add(key_of(ref))

        def tell_of_it():
            if self.working.get(ref.attempt.draw) is ref:
                del self.working[ref.attempt.draw]
                self.generated.append(ref.attempt)
                if redis.add("generated", ref):
                    promises.stray.discard(key_of(ref))

        self.after(self.world.delay(), tell_of_it)

    def fetch(self):
        if not self.directive or self.is_fetching:
            return
        wanted, number = self.directive.weights, self.number
        if self.held.incarnation == wanted.incarnation and self.held.version >= wanted.version:
            return
        trainer = self.world.trainers[int(self.directive.weights_address)]
        newest, weights = trainer.version(), (len(trainer.steps), trainer.weights)
        is_there, self.is_fetching = not trainer.life and self.world.time >= trainer.paused_until, True

        def load():
            if number == self.number:
                self.is_fetching = False
                if is_there and newest.incarnation == self.directive.weights.incarnation:
                    self.held, self.weights = newest, weights
                    self.tell()

        self.after(self.rng.expovariate(self.rng.choice([3, 0.5])), load)


@dataclass(eq=False)
class Step:
    """It also stands for the weights that it made."""

    cursor: str
    settled: list = field(default_factory=list)


class Trainer(Process):
    """As `trainer/loop.py`. One that crashes stays dead, and a successor claims the run."""

    def __init__(self, world):
        super().__init__(world)
        self.address, self.history = str(len(world.trainers)), History(world.records)
        self.history.claim("run")
        self.owner = world.promises.newest_owner = self.history.head.owner
        self.steps = list(world.checkpoints[self.history.head.checkpoints[-1]]) if self.history.head.step else []
        self.joins, self.is_joined, self.unreported, self.call = 0, False, None, None
        self.saved, self.is_saving = len(self.steps), False
        self.after(self.rng.uniform(0, 3), self.advance)

    @property
    def weights(self):
        return self.steps[-1] if self.steps else None

    def version(self):
        incarnation = Incarnation(owner=self.owner, join=self.joins)
        return WeightVersion(run="run", incarnation=incarnation, version=len(self.steps))

    def start(self):
        if self is self.world.trainers[-1]:
            self.world.start_trainer()

    def advance(self):
        controller, done = self.world.controller, len(self.steps)
        is_last = done == self.world.spec.steps
        if done != self.saved and (is_last or done % self.world.every_steps == 0):
            if self.is_saving:
                return self.after(0.5, self.advance)
            self.saved, self.is_saving = done, True
            self.after(self.rng.expovariate(0.7), lambda steps=tuple(self.steps): self.commit(steps))
        if is_last:
            self.world.finished = self.history.head.step == done and self is self.world.trainers[-1]
            self.after(0.5, self.advance)
        elif not self.is_joined:
            self.join()
        elif self.unreported:
            self.ask(controller.report, self.unreported, self.reported)
        else:
            self.ask(controller.next_batch, self.version(), self.begin_step)

    def ask(self, method, request, then):
        """The request may still arrive, even twice, after the caller has given it up."""
        self.call = call = object()

        def answered(reply):
            if self.call is call:
                self.call = None
                if isinstance(reply, LateJoinError):
                    return self.crash()
                self.is_joined &= not isinstance(reply, UnknownTrainerError)
                self.advance() if isinstance(reply, Exception) else then(reply)

        def serve():
            try:
                reply = method(request)
            except (LateJoinError, UnknownTrainerError) as error:
                reply = error
            self.world.send(self, lambda: answered(reply))

        self.world.send(self.world.controller, serve)
        self.after(CALL_DEADLINE, lambda: answered(TimeoutError()))

    def join(self):
        try:
            self.history.check_owner()
        except SupersededError:
            return self.crash()
        self.joins, self.unreported = self.joins + 1, None
        cursor = self.steps[-1].cursor if self.steps else ""
        request = JoinRequest(weights=self.version(), cursor_json=cursor, weights_address=self.address)
        self.ask(self.world.controller.join, request, self.joined)

    def joined(self, _):
        self.is_joined = True
        self.advance()

    def reported(self, _):
        self.unreported = None
        self.advance()

    def begin_step(self, batch):
        if not batch:
            return self.after(1, self.advance)
        payloads = [self.world.redis.payloads.get(key_of(ref)) for ref in batch.refs]
        if None in payloads:
            self.world.promises.found_a_payload_missing(self)
            self.is_joined = False
            return self.advance()
        self.after(self.rng.uniform(0.1, 1), lambda: self.finish_step(batch, payloads))

    def finish_step(self, batch, payloads):
        self.world.promises.trains_on(self, batch, payloads)
        self.steps.append(Step(batch.cursor_json, [each.draw for each in batch.settled]))
        self.unreported = StepReport(weights=self.version(), drift=Drift(kl=self.rng.uniform(0, 0.06)))
        self.advance()

    def commit(self, steps):
        name = f"step-{len(steps)}-owner-{self.owner}"
        self.world.checkpoints[name] = steps
        try:
            self.history.append(Record(self.owner, len(steps), [name], f"logs/{name}"))
        except SupersededError:
            self.world.counts["commits refused"] += 1
            return self.crash()
        self.is_saving = False
        self.world.promises.committed(self, steps)
