"""Following a run's steps as they are logged."""

import os
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

Step = dict[str, Any]


class LineFeed:
    """The lines that a file gains from now on. A trainer that starts replaces its logs with the committed lines."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._partial = b""
        self.poll()

    def poll(self) -> list[bytes]:
        try:
            replaced = not self._file or not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
            new_file = self._path.open("rb") if replaced else None
        except FileNotFoundError:
            new_file = None
        if not self._file:
            self._file, new_file = new_file, None
        if not self._file:
            return []
        *lines, self._partial = (self._partial + self._file.read()).split(b"\n")
        if new_file:
            with self._file as old:
                old.seek(0)
                same = takewhile(
                    lambda pair: pair[0] == pair[1] and pair[0].endswith(b"\n"), zip(old, new_file, strict=False)
                )
                new_file.seek(sum(len(line) for line, _ in same))
            self._file, self._partial = new_file, b""
            lines += self.poll()
        return lines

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
