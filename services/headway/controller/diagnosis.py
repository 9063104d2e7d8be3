"""When a run can no longer succeed, and why."""

import math
from collections.abc import Sequence

from headway.controller.ledger import Ledger, Stage
from headway.episodes.outcome import Outcome
from headway.spec.models import Spec
from headway.wire.episodes_pb2 import Ref

_STREAKS = {
    Outcome.EMPTY_ANSWER: (8, "the engine returned nothing"),
    Outcome.GROUP_TOO_LARGE: (8, "the answers were too large"),
    Outcome.REWARD_ERROR: (8, "no reward arrived"),
    # None is a fair answer for a row that no function applies to, so it takes many more to be sure.
    Outcome.NO_REWARD: (64, "no reward arrived"),
}
_MOST_LOSSES_IN_A_ROW = 8
_BAD_STEPS, _BAD_GROUPS = 5, 16
"""In a small batch one failed group is over any limit, so a few in a row may be chance."""


class Diagnosis:
    def __init__(self, rows: int, spec: Spec, now: float) -> None:
        self.fatal: str | None = None
        self.has_stalled = False
        self._rows = rows
        self._stall_seconds = spec.stall_seconds
        self._max_error_share = spec.reward.max_error_share
        self._progress_at = now
        self._unusable_rows: set[int] = set()
        self._streak: dict[Outcome, int] = {}
        self._losses = self._failed_groups = self._bad_steps = self._bad_groups = 0
        self._reward_error = ""

    def progressed(self, now: float) -> None:
        self._progress_at = now

    def scored(self, ref: Ref) -> None:
        self._streak.clear()
        self._losses = 0
        self._reward_error = ref.reward_error or self._reward_error

    def failed(self, row: int, outcome: Outcome, detail: str) -> None:
        if outcome.blames_the_row:
            self._unusable_rows.add(row)
            if len(self._unusable_rows) == self._rows:
                self.fatal = f"none of the {self._rows} rows can be used. In the last one tried, {detail}"
            return
        if outcome is Outcome.REWARD_ERROR:
            self._failed_groups, self._reward_error = self._failed_groups + 1, detail
        limit, cause = _STREAKS[outcome]
        self._streak[outcome] = self._streak.get(outcome, 0) + 1
        if self._streak[outcome] == limit:
            self.fatal = f"{cause} for {limit} groups in a row. For the last one, {detail}"

    def refs_were_lost(self) -> None:
        self._losses += 1
        if self._losses == _MOST_LOSSES_IN_A_ROW:
            self.fatal = f"Redis lost every generated group, {self._losses} times in a row"

    def batched(self, refs: Sequence[Ref]) -> None:
        """Count the answers that got no reward: in this batch, and in the groups that failed since the last."""
        shares = [sum(map(math.isnan, ref.rewards)) / (len(ref.rewards) or 1) for ref in refs]
        shares, self._failed_groups = shares + [1.0] * self._failed_groups, 0
        share = sum(shares) / len(shares)
        if round(share, 9) <= self._max_error_share:
            self._bad_steps = self._bad_groups = 0
            return
        self._bad_steps, self._bad_groups = self._bad_steps + 1, self._bad_groups + sum(map(bool, shares))
        if self._bad_steps >= _BAD_STEPS and self._bad_groups >= _BAD_GROUPS:
            self.fatal = (
                f"over {self._max_error_share:.0%} of the answers (reward.maxErrorShare) got no reward for "
                f"{self._bad_steps} steps in a row, and {share:.0%} in the last: "
                + (self._reward_error or "every reward function returned None for them")
            )

    def check_for_stall(self, ledger: Ledger, replicas: int, now: float) -> None:
        """Called only while the trainer waits for a batch."""
        if now - self._progress_at <= self._stall_seconds:
            return
        if unscored := len(ledger.at(Stage.GENERATED)):
            stage, cause = "reward", f"no reward arrived for {unscored} generated groups"
        elif replicas:
            stage, cause = "rollout", "the engine returned nothing"
        else:
            stage, cause = "rollout", "no replica holds the trainer's weights"
        self.has_stalled = True
        self.fatal = f"the run made no progress for {self._stall_seconds:g} s (stallSeconds). {stage} is stuck: {cause}"
