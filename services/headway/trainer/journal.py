"""The run's two logs. They grow as each step ends; what no commit holds yet is dropped at the next start."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from headway.runtime.storage.logs import LOGS
from headway.runtime.storage.run import RunStorage
from headway.runtime.storage.store import StorageError
from headway.wire.control_pb2 import Settled


class Journal:
    def __init__(self, storage: RunStorage) -> None:
        """An object store gets lines only through commits. Its workspace has those of this start, for the launcher."""
        paths = {log: storage.workspace / log for log in LOGS}
        if not storage.store.folder:
            storage.workspace.mkdir(parents=True, exist_ok=True)
            for path in paths.values():
                path.unlink(missing_ok=True)
        # Held open: a successor replaces the files, and what this trainer adds after that goes nowhere.
        self._files = {log: path.open("a", encoding="utf-8") for log, path in paths.items()}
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
        step = {name: _finite(value) for name, value in metrics.items()}
        added = {"groups.jsonl": _lines(groups), "metrics.jsonl": _lines([step])}
        for log, lines in added.items():
            self._uncommitted[log].append(lines)
        for log, lines in added.items():
            try:
                print(lines, end="", file=self._files[log], flush=True)
            except OSError as error:
                raise StorageError(f"cannot write {self._files[log].name}: {error.strerror}") from None

    def take_uncommitted(self) -> dict[str, str]:
        taken, self._uncommitted = self._uncommitted, {log: [] for log in LOGS}
        return {log: "".join(parts) for log, parts in taken.items()}


def _lines(records: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
