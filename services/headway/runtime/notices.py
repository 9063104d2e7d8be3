"""Warnings that must not wait in a log: the launcher prints them, and the operator puts them in the run's status."""

import logging
from contextlib import suppress
from pathlib import Path

from headway.runtime.redaction import redact
from headway.wire.live_pb2 import Progress

notices = logging.getLogger("headway.notices")


class PassOn(logging.Handler):
    def __init__(self, progress: Progress, file: Path | None) -> None:
        super().__init__()
        self._progress = progress
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        self._progress.notice = redact(record.getMessage())[:500]
        if self._file:
            with suppress(OSError), self._file.open("a", encoding="utf-8") as file:  # The log has it too.
                print(self._progress.notice, file=file)
