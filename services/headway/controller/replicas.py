"""What the controller knows of one rollout replica, and whether it may be given leases."""

from dataclasses import dataclass

_EMPTY_ANSWERS_IN_A_ROW = 3


@dataclass
class Replica:
    version: int
    benched_until: float | None = None
    """While set, it gets no leases. Once that time is past, it has only to show that it is healthy."""
    failures: int = 0
    times_benched: int = 0

    @property
    def is_benched(self) -> bool:
        return self.benched_until is not None

    def delivered(self) -> None:
        self.failures = self.times_benched = 0

    def answered_nothing(self, now: float, longest: float) -> None:
        self.failures += 1
        if self.failures >= _EMPTY_ANSWERS_IN_A_ROW:
            self.bench(now, longest)

    def bench(self, now: float, longest: float) -> None:
        """For twice as long each time, since a replica may pass its trial and still fail at real work."""
        if not self.is_benched:
            self.benched_until = now + min(longest, 2 ** min(self.times_benched, 20))
            self.times_benched += 1

    def is_healthy(self, now: float) -> None:
        if self.benched_until is not None and now >= self.benched_until:
            self.benched_until = None
