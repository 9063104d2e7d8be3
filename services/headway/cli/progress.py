"""Following a run's steps as they are logged."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

Step = dict[str, Any]


class StepFeed:
    """New lines of metrics.jsonl. A trainer that starts replaces the file with the lines that were committed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._partial = b""
        self._seen: set[int] = set()
        self.poll()

    def poll(self) -> list[Step]:
        if not self._path.exists():
            return []
        if not self._file or not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
            self.close()
            self._file, self._partial = self._path.open("rb"), b""
        *lines, self._partial = (self._partial + self._file.read()).split(b"\n")
        new = [line for line in lines if hash(line) not in self._seen]
        self._seen.update(map(hash, new))
        return [json.loads(line) for line in new]

    def close(self) -> None:
        if self._file:
            self._file.close()


class Pace:
    """Rates over the steps of this start. Single steps vary too much, since generation runs ahead of them."""

    def __init__(self) -> None:
        self._steps = 0
        self._tokens = 0
        self._seconds = 0.0
        self._last_stamp = 0.0

    def add(self, step: Step) -> None:
        # The stamps start again from zero when both the trainer and the controller restart.
        self._seconds += step["seconds"] - (self._last_stamp if step["seconds"] > self._last_stamp else 0)
        self._last_stamp = step["seconds"]
        self._steps += 1
        self._tokens += step["answer_tokens"]

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds

    def seconds_for(self, steps: int) -> float:
        return steps * self._seconds / self._steps
