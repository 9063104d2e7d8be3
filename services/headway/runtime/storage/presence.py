"""A mark that a live trainer keeps rewriting, so that another can tell whether the run's storage is free.

Watching it change needs no shared clock. It only keeps trainers out of each other's way: claims keep the data safe.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from headway.errors import BadInputError, ExplainedError
from headway.runtime.notices import notices
from headway.runtime.storage.history import History
from headway.runtime.storage.store import Store

MARK = "history/presence.json"
_BEAT_SECONDS = 5.0
_MISSED_BEATS = 4


def wait_until_free(store: Store, run_id: str) -> None:
    """Raises if another run is at work. A trainer that is saving on its way out is waited for."""
    first, mark, seen_at = True, _read(store), time.monotonic()
    while mark and not _is_dead(mark) and (mark["leaving"] or mark["run"] != run_id):
        if first:
            notices.warning("waiting to see whether the trainer that last used %s is still there", store.location)
        time.sleep(_BEAT_SECONDS / 10)
        first, before, mark = False, mark, _read(store)
        if mark != before:
            seen_at = time.monotonic()
            if mark and not mark["leaving"] and mark["run"] != run_id:
                raise BadInputError(f"another run is using {store.location}; stop it, or give this one another place")
        elif time.monotonic() - seen_at > _MISSED_BEATS * _BEAT_SECONDS:
            return store.delete(MARK)


def is_anothers(store: Store, run_id: str) -> bool:
    mark = _read(store)
    return bool(mark and mark["run"] != run_id and not _is_dead(mark))


@contextmanager
def present(location: str, history: History, run_id: str, is_leaving: Callable[[], bool]) -> Iterator[None]:
    """For the history's owner. If the mark cannot be written, the next save has the better error."""
    store, done = Store(location, patience_seconds=0), threading.Event()

    def beat() -> None:
        due, said_so = 0.0, False
        while not done.wait(0.05):
            if time.monotonic() >= due or is_leaving() != said_so:
                due, said_so = time.monotonic() + _BEAT_SECONDS, is_leaving()
                mark = {"run": run_id, "leaving": said_so, "beat": time.time(), "host": _host(), "pid": os.getpid()}
                with suppress(ExplainedError):
                    history.check_owner(store)
                    store.write(MARK, json.dumps(mark).encode())
        with suppress(ExplainedError):
            history.check_owner(store)
            store.delete(MARK)

    beating = threading.Thread(target=beat, name="presence", daemon=True)
    beating.start()
    try:
        yield
    finally:
        done.set()
        beating.join(_BEAT_SECONDS / 2)


def _read(store: Store) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(store.read(MARK) or b""))
    return {}


def _is_dead(mark: dict[str, Any]) -> bool:
    """Known at once only for a process of this host."""
    try:
        return mark["host"] == _host() and psutil.Process(mark["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _host() -> str:
    """Cloned machines may share a name, and containers a kernel, and still not their process ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()
