"""Where a service's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter


class TimeSpent:
    def __init__(self, role: str, description: str) -> None:
        self._seconds = Counter(f"headway_{role}_seconds", description, ["activity"])

    @contextmanager
    def on(self, activity: str) -> Iterator[None]:
        counter, began = self._seconds.labels(activity), time.monotonic()
        try:
            yield
        finally:
            counter.inc(time.monotonic() - began)
