"""When a run can no longer succeed, and why."""

from headway.controller.ledger import Ledger, Stage
from headway.episodes.outcome import Outcome

_STREAKS = {
    Outcome.EMPTY_ANSWER: (8, "the engine returned nothing"),
    Outcome.REWARD_ERROR: (8, "no reward arrived"),
    # None is a fair answer for a row that no function applies to, so it takes many more to be sure.
    Outcome.NO_REWARD: (64, "no reward arrived"),
}


class Diagnosis:
    def __init__(self, rows: int, stall_seconds: float, now: float) -> None:
        self.fatal: str | None = None
        self._rows = rows
        self._stall_seconds = stall_seconds
        self._progress_at = now
        self._unusable_rows: set[int] = set()
        self._streak: dict[Outcome, int] = {}

    def progressed(self, now: float) -> None:
        self._progress_at = now

    def scored(self) -> None:
        self._streak.clear()

    def failed(self, row: int, outcome: Outcome, detail: str) -> None:
        if outcome.blames_the_row:
            self._unusable_rows.add(row)
            if len(self._unusable_rows) == self._rows:
                self.fatal = f"none of the {self._rows} rows can be used. In the last one tried, {detail}"
            return
        limit, cause = _STREAKS[outcome]
        self._streak[outcome] = self._streak.get(outcome, 0) + 1
        if self._streak[outcome] == limit:
            self.fatal = f"{cause} for {limit} groups in a row. For the last one, {detail}"

    def check_for_stall(self, ledger: Ledger, replicas: int, now: float) -> None:
        """Called only while the trainer waits for a batch."""
        if now - self._progress_at <= self._stall_seconds:
            return
        if unscored := len(ledger.at(Stage.GENERATED)):
            cause = f"no reward arrived for {unscored} generated groups"
        elif replicas:
            cause = "the engine returned nothing"
        else:
            cause = "no rollout replica holds the trainer's weights"
        self.fatal = f"the run made no progress for {self._stall_seconds:g} s (stallSeconds): {cause}"
