"""The state of every draw that is not yet settled."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from headway.wire.episodes_pb2 import Attempt, Ref


class Stage(Enum):
    LEASED = auto()
    LAPSED = auto()
    """Its lease ended with no group. It keeps its place, and waits for another lease."""
    GENERATED = auto()
    SCORED = auto()


@dataclass
class Draw:
    number: int
    version: int
    """The version of its first lease. No token of it is older."""
    due: int
    """The last version that a step may start from and still train on it."""
    replica: int
    renewed_at: float
    attempt: int = 1
    setbacks: int = 0
    """Its leases that went idle or gave no answer. A replica that leaves is no fault of the draw's."""
    stage: Stage = Stage.LEASED
    ref: Ref | None = None


class Ledger:
    """Every draw under `next_draw` is open, in the backlog, or settled."""

    def __init__(self, next_draw: int = 0, unsettled: Iterable[int] = ()) -> None:
        self.next_draw = next_draw
        self._backlog = deque(sorted(unsettled))
        self._open: dict[int, Draw] = {}

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Draw]:
        return iter(self._open.values())

    def at(self, stage: Stage) -> list[Draw]:
        return [draw for draw in self._open.values() if draw.stage is stage]

    def current(self, attempt: Attempt) -> Draw | None:
        """The open draw that this attempt counts for. Only the latest attempt does."""
        draw = self._open.get(attempt.draw)
        return draw if draw and draw.attempt == attempt.number else None

    def lease_next(self, replica: int, version: int, due: int, now: float) -> Draw:
        if self._backlog:
            number = self._backlog.popleft()
        else:
            number, self.next_draw = self.next_draw, self.next_draw + 1
        draw = self._open[number] = Draw(number, version, due, replica, now)
        return draw

    def lease_again(self, draw: Draw, replica: int, now: float) -> None:
        draw.attempt += 1
        draw.stage, draw.replica, draw.renewed_at = Stage.LEASED, replica, now

    def settle(self, draw: Draw) -> None:
        del self._open[draw.number]

    def unsettled(self) -> list[int]:
        return sorted([*self._backlog, *self._open])
