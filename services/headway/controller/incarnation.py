"""Everything that the controller knows between one join and the next. Plain code: no I/O, and an injected clock."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from headway.controller.admission import free_places
from headway.controller.composition import compose
from headway.controller.diagnosis import Diagnosis
from headway.controller.ledger import Draw, Ledger, Stage
from headway.controller.ratio import Pid
from headway.controller.replicas import Replica
from headway.episodes.outcome import Outcome
from headway.spec.models import Spec
from headway.tasks.data import locate_draw
from headway.wire.control_pb2 import Batch, Settled
from headway.wire.episodes_pb2 import Attempt, Ref

_FIRST_CURSOR = '{"next_draw": 0, "unsettled": [], "pid": {}}'
_MOST_EMPTY_ANSWERS, _MOST_IDLE_LEASES = 4, 8


@dataclass(frozen=True)
class Rows:
    """What the meaning of a draw's number depends on, besides the seed."""

    count: int
    fingerprint: str


class Incarnation:
    def __init__(self, spec: Spec, data: Rows, version: int, cursor_json: str, clock: Callable[[], float]) -> None:
        cursor = json.loads(cursor_json or _FIRST_CURSOR)
        self.version = version
        """The number of finished steps."""
        self.ledger = Ledger(cursor["next_draw"], cursor["unsettled"])
        self.diagnosis = Diagnosis(data.count, spec, clock())
        if cursor.get("data", data.fingerprint) != data.fingerprint:
            self.diagnosis.fatal = (
                "the file at data.train has changed since the run began; put the original back to resume, or start "
                "a new run that has this one's folder as its `startFrom`"
            )
        self.spec = spec
        """`steps` and `adaptiveAsync` may change at any time. A leased draw keeps the due version that it was given."""
        self._data = data
        self._clock = clock
        self._pid = Pid(**cursor["pid"])
        self.replicas: dict[int, Replica] = {}
        self._settled: list[Settled] = []
        self._in_training: Batch | None = None

    @property
    def ratio(self) -> float:
        return self._pid.ratio(self.spec.adaptive_async)

    @property
    def untrained(self) -> int:
        return len(self.ledger) + (len(self._in_training.refs) if self._in_training else 0)

    def locate(self, draw: Draw) -> tuple[int, int]:
        return locate_draw(draw.number, self._data.count, self.spec.seed)

    # The rollout side.

    def replica_holds(self, replica: int, version: int, healthy: bool = False) -> None:
        self.replicas.setdefault(replica, Replica(version)).version = version
        if healthy:
            self.replicas[replica].is_healthy(self._clock())

    def is_benched(self, replica: int) -> bool:
        return replica in self.replicas and self.replicas[replica].is_benched

    def replica_left(self, replica: int) -> None:
        self.replicas.pop(replica, None)
        for draw in self.ledger.at(Stage.LEASED):
            if draw.replica == replica:
                draw.stage = Stage.LAPSED

    def grant_leases(self) -> list[Draw]:
        """Lease what may be leased now, each draw to the least busy replica that may take it."""
        now = self._clock()
        load = Counter(draw.replica for draw in self.ledger.at(Stage.LEASED))
        sound = [number for number, replica in self.replicas.items() if not replica.is_benched]

        def choose(able: Iterable[int]) -> int | None:
            replica = min(able, key=load.__getitem__, default=None)
            if replica is not None:
                load[replica] += 1
            return replica

        granted = []
        for draw in self.ledger.at(Stage.LAPSED):
            # Older weights would make tokens that are too old by the time the draw is due.
            replica = choose(each for each in sound if self._version_of(each) >= draw.version)
            if replica is not None:
                self.ledger.lease_again(draw, replica, now)
                granted.append(draw)
        while (replica := choose(filter(self._admits, sound))) is not None:
            version = self._version_of(replica)
            due = version + self.spec.adaptive_async.max_version_gap
            granted.append(self.ledger.lease_next(replica, version, due, now))
        return granted

    def renew(self, attempt: Attempt) -> Draw | None:
        draw = self.ledger.current(attempt)
        if not draw or draw.stage is not Stage.LEASED:
            return None
        draw.renewed_at = self._clock()
        self.diagnosis.progressed(draw.renewed_at)
        return draw

    def generated(self, attempt: Attempt) -> None:
        if draw := self.renew(attempt):
            draw.stage = Stage.GENERATED

    # The reward side.

    def awaits(self, attempt: Attempt) -> bool:
        draw = self.ledger.current(attempt)
        return draw is not None and draw.stage is not Stage.SCORED

    @contextmanager
    def counting_refs(self) -> Iterator[list[int]]:
        """The caller adds each stream's length. If they are empty, what was on its way before then has been lost."""
        on_their_way = [Attempt(draw=draw.number, number=draw.attempt) for draw in self.ledger.at(Stage.GENERATED)]
        lengths: list[int] = []
        yield lengths
        if not any(lengths):
            found = map(self.ledger.current, on_their_way)
            if lost := [draw for draw in found if draw and draw.stage is Stage.GENERATED]:
                self.diagnosis.refs_were_lost()
            for draw in lost:
                draw.stage = Stage.LAPSED

    def scored(self, ref: Ref) -> bool:
        """Take a ref from the `scored` stream, perhaps not for the first time. Return whether its payload is needed."""
        draw = self.ledger.current(ref.attempt)
        if draw is None:
            return any(ref.attempt == held.attempt for held in (self._in_training.refs if self._in_training else ()))
        if draw.stage is Stage.SCORED:
            return True
        self.diagnosis.progressed(self._clock())
        if ref.failure.outcome == Outcome.EMPTY_ANSWER and self._blames_the_replica(draw):
            return False
        if not ref.HasField("failure") and draw.replica in self.replicas:
            self.replicas[draw.replica].delivered()
        if ref.HasField("failure"):
            outcome = Outcome(ref.failure.outcome)
            self._settle(draw, outcome, ref)
            self.diagnosis.failed(self.locate(draw)[1], outcome, ref.failure.detail)
            return False
        draw.stage, draw.ref = Stage.SCORED, ref
        self.diagnosis.scored(ref)
        return True

    # The trainer's side.

    def next_batch(self) -> Batch | None:
        """The batch for the step that starts from `version`. It stays the same until that step is finished."""
        size = self.spec.algorithm.prompts_per_step
        if not self._in_training and (draws := compose(self.ledger, size, self.version)):
            refs = [draw.ref for draw in draws if draw.ref]
            for draw, ref in zip(draws, refs, strict=True):
                self._settle(draw, Outcome.TRAINED, ref)
            self.diagnosis.batched(refs)
            cursor = {
                "next_draw": self.ledger.next_draw,
                "unsettled": self.ledger.unsettled(),
                "pid": asdict(self._pid),
                "data": self._data.fingerprint,
            }
            self._in_training = Batch(
                refs=refs, settled=self._settled, cursor_json=json.dumps(cursor), async_ratio=self.ratio
            )
            self._settled = []
        return self._in_training

    def finish_step(self, version: int, staleness: float | None) -> list[Ref]:
        """The trainer now holds `version`. Return the refs whose payloads can be freed."""
        if not self._in_training or version != self.version + 1:
            return []
        batch, self._in_training, self.version = self._in_training, None, version
        self.diagnosis.progressed(self._clock())
        if staleness is not None:
            self._pid = self._pid.after(staleness, self.spec.adaptive_async)
        return list(batch.refs)

    def tick(self) -> None:
        """Let time pass: idle leases lapse, and a stall is noticed."""
        now = self._clock()
        for draw in self.ledger.at(Stage.LEASED):
            if now - draw.renewed_at > self._lease_seconds:
                draw.stage, draw.setbacks = Stage.LAPSED, draw.setbacks + 1
                self.replicas[draw.replica].bench(now, self._lease_seconds)
                if draw.setbacks >= _MOST_IDLE_LEASES:
                    self.diagnosis.fatal = (
                        f"rollout is stuck: {draw.setbacks} leases of draw {draw.number} came to nothing"
                    )
        # With a batch out or ready, it is the trainer's turn, and it has a watchdog of its own.
        trainers_turn = self._in_training or compose(self.ledger, self.spec.algorithm.prompts_per_step, self.version)
        if not trainers_turn and self.version < self.spec.steps:
            self.diagnosis.check_for_stall(self.ledger, len(self.replicas), now)

    def _blames_the_replica(self, draw: Draw) -> bool:
        """For an empty answer. The draw is then leased again, or a broken replica would use up draw after draw."""
        if replica := self.replicas.get(draw.replica):
            replica.answered_nothing(self._clock(), self._lease_seconds)
        draw.stage, draw.setbacks = Stage.LAPSED, draw.setbacks + 1
        return draw.setbacks < _MOST_EMPTY_ANSWERS

    @property
    def _lease_seconds(self) -> float:
        return self.spec.stall_seconds / 3

    def _version_of(self, replica: int) -> int:
        # A replica can fetch a step's weights before that step's report gets here.
        return min(self.replicas[replica].version, self.version)

    def _admits(self, replica: int) -> bool:
        return free_places(self.spec, self.ratio, self.untrained, self.version, self._version_of(replica)) > 0

    def _settle(self, draw: Draw, outcome: Outcome, ref: Ref) -> None:
        self.ledger.settle(draw)
        epoch, row = self.locate(draw)
        self._settled.append(Settled(draw=draw.number, epoch=epoch, row=row, outcome=outcome, rewards=ref.rewards))
