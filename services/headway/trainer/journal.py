"""The run's two logs. They grow as each step ends; what no commit holds yet is dropped at the next start."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headway.runtime.storage import LOGS
from headway.wire.control_pb2 import Settled


class Journal:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, as on an object store, lines appear only through commits."""
        self._folder = folder
        self._uncommitted: dict[str, list[str]] = {log: [] for log in LOGS}

    def record(self, metrics: Mapping[str, float | None], settled: Sequence[Settled]) -> None:
        groups = [
            {
                "draw": each.draw,
                "epoch": each.epoch,
                "row": each.row,
                "step": metrics["step"],
                "outcome": each.outcome,
                "rewards": [_finite(reward) for reward in each.rewards],
            }
            for each in settled
        ]
        self._append("groups.jsonl", groups)
        self._append("metrics.jsonl", [{name: _finite(value) for name, value in metrics.items()}])

    def take_uncommitted(self) -> dict[str, str]:
        taken, self._uncommitted = self._uncommitted, {log: [] for log in LOGS}
        return {log: "".join(parts) for log, parts in taken.items()}

    def _append(self, log: str, records: Sequence[Mapping[str, Any]]) -> None:
        lines = "".join(json.dumps(record) + "\n" for record in records)
        self._uncommitted[log].append(lines)
        if self._folder:
            with (self._folder / log).open("a", encoding="utf-8") as file:
                file.write(lines)


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
