"""The controller without its I/O: which incarnation is current, and what each message means for it."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headway.controller.incarnation import Incarnation, Rows
from headway.controller.ledger import Draw, Stage
from headway.episodes.group import Row
from headway.episodes.staleness import staleness
from headway.spec.models import Spec
from headway.wire import control_pb2 as wire
from headway.wire.episodes_pb2 import Attempt, Ref
from headway.wire.weights_pb2 import WeightVersion

log = logging.getLogger(__name__)

_DIRECTIVE_BYTES = 4 << 20
"""The leases beyond this wait for the next directive, so that long rows cannot outgrow a message."""


class UnknownTrainerError(Exception):
    """It must join."""


class LateJoinError(Exception):
    """A later trainer has joined, or this is another run's."""


class Coordinator:
    def __init__(
        self, spec: Spec, run_id: str, rows: Rows, row_at: Callable[[int], Row], clock: Callable[[], float]
    ) -> None:
        self.spec = spec
        self.now: Incarnation | None = None
        """None while the controller waits for a join."""
        self._run_id = run_id
        self._rows = rows
        self._row_at = row_at
        self._clock = clock
        self._joined = wire.JoinRequest()
        self._unsent: dict[int, dict[int, Draw]] = {}
        """For each attached replica, the leases that it has yet to be told of."""

    def change(self, spec: Spec, waiting_for_pods: bool) -> None:
        self.spec = spec
        if self.now:
            self.now.spec = spec
            if waiting_for_pods:
                self.now.diagnosis.progressed(self._clock())

    # The trainer's side.

    @contextmanager
    def joining(self, request: wire.JoinRequest) -> Iterator[None]:
        """There is no incarnation within the block, in which the caller empties Redis."""
        if request.weights.run != self._run_id or _order(request.weights) <= _order(self._joined.weights):
            raise LateJoinError("a later trainer has joined, or this is another run")
        self.now, self._joined = None, request
        self._unsent = {replica: {} for replica in self._unsent}
        yield
        self.now = Incarnation(self.spec, self._rows, request.weights.version, request.cursor_json, self._clock)
        log.info("incarnation %d.%d starts after step %d", *_order(request.weights), request.weights.version)

    def next_batch(self, weights: WeightVersion) -> wire.Batch | None:
        if weights.version != (now := self._known(weights)).version:
            raise UnknownTrainerError("the trainer is at another step")
        return now.next_batch()

    def report(self, report: wire.StepReport) -> list[Ref]:
        """Return the refs whose payloads can be freed."""
        measured = staleness(report.drift) if report.HasField("drift") else None
        return self._known(report.weights).finish_step(report.weights.version, measured)

    # The rollout side.

    def attach(self, replica: int) -> None:
        self._unsent[replica] = {}

    def detach(self, replica: int) -> None:
        del self._unsent[replica]
        if self.now:
            self.now.replica_left(replica)

    def hear(self, replica: int, status: wire.ReplicaStatus) -> None:
        if replica in self._unsent and (now := self._incarnation_of(status.weights)):
            now.replica_holds(replica, status.weights.version, status.healthy)
            for attempt in status.progressing:
                now.renew(attempt)
            for attempt in status.generated:
                now.generated(attempt)

    def grant_leases(self) -> list[Draw]:
        """What the last event allowed. Their replicas must be sent a directive."""
        granted = self.now.grant_leases() if self.now and not self.now.diagnosis.fatal else []
        for draw in granted:
            self._unsent[draw.replica][draw.number] = draw
        return granted

    def has_leases_for(self, replica: int) -> bool:
        return bool(self._unsent[replica])

    def directive(self, replica: int) -> wire.Directive | None:
        """Made when it can be sent, so that nothing piles up for a replica that does not read."""
        if not (now := self.now):
            return None
        directive = wire.Directive(
            weights=WeightVersion(run=self._run_id, incarnation=self._joined.weights.incarnation, version=now.version),
            weights_address=self._joined.weights_address,
            async_ratio=now.ratio,
            benched=now.is_benched(replica),
        )
        unsent, size = self._unsent[replica], 0
        for number in list(unsent):
            if (draw := unsent.pop(number)).replica == replica and draw.stage is Stage.LEASED:
                directive.leases.append(lease := self._lease(now, draw))
                if (size := size + len(lease.row_json)) > _DIRECTIVE_BYTES:
                    break
        return directive

    # Redis's side.

    def accept(self, ref: Ref) -> bool:
        """Take a ref from the `scored` stream. Return whether its payload is still needed."""
        if not (now := self._incarnation_of(ref)):
            return False
        if ref.lost and now.awaits(ref.attempt):
            self.forget(now, f"the payload of draw {ref.attempt.draw} is gone")
            return False
        if ref.HasField("failure"):
            log.warning("draw %d is skipped: %s", ref.attempt.draw, ref.failure.detail)
        return now.scored(ref)

    def forget(self, incarnation: Incarnation | None, reason: str) -> None:
        """End the incarnation, unless a join has ended it already. The trainer's next call tells it to join."""
        if incarnation and incarnation is self.now:
            log.warning("%s; waiting for the trainer to join again", reason)
            self.now = None

    def _lease(self, now: Incarnation, draw: Draw) -> wire.Lease:
        return wire.Lease(
            attempt=Attempt(draw=draw.number, number=draw.attempt),
            row_json=json.dumps(self._row_at(now.locate(draw)[1])),
            purpose=wire.Lease.TRAIN,
            sampling=wire.Sampling(
                answers=self.spec.algorithm.group_size,
                max_tokens=self.spec.sampling.max_tokens,
                temperature=self.spec.sampling.temperature,
                seed=(self.spec.seed << 32) ^ draw.number,
            ),
        )

    def _incarnation_of(self, message: Ref | WeightVersion) -> Incarnation | None:
        current = message.run == self._run_id and message.incarnation == self._joined.weights.incarnation
        return self.now if current else None

    def _known(self, weights: WeightVersion) -> Incarnation:
        if not (now := self._incarnation_of(weights)):
            raise UnknownTrainerError("the controller does not know this trainer")
        return now


def _order(weights: WeightVersion) -> tuple[int, int]:
    return weights.incarnation.owner, weights.incarnation.join
