"""The two logs, from the segments that commits name."""

import json
from contextlib import suppress
from functools import cache

from headway.runtime.notices import notices
from headway.runtime.storage.checksums import checksum
from headway.runtime.storage.history import History, Segment
from headway.runtime.storage.store import Store, several_at_once

LOGS = ("metrics.jsonl", "groups.jsonl")


def joined(store: Store, history: History, log: str) -> bytes:
    """Steps that no sound segment has are taken from the log as it stands, so that a rebuild loses nothing."""

    def read(segment: Segment) -> bytes:
        content = store.read(f"{segment.path}/{log}")
        if content is not None and segment.checksums.get(log) in (None, checksum(content)):
            return content
        notices.warning("%s/%s/%s is damaged; only %s may have its lines", store.location, segment.path, log, log)
        return b""

    @cache
    def standing() -> list[bytes]:
        return (store.read(log) or b"").splitlines(keepends=True)

    def salvaged(steps: range) -> list[bytes]:
        return [line for line in standing() if _step_of(line) in steps] if steps else []

    parts, reached = [], 0
    for segment, content in zip(history.segments, several_at_once(read, history.segments), strict=True):
        if first := _step_of(content.partition(b"\n")[0]):
            parts += [*salvaged(range(reached + 1, first)), content]
            reached = segment.step
    return b"".join(parts + salvaged(range(reached + 1, history.head.step + 1)))


def _step_of(line: bytes) -> int:
    with suppress(ValueError, KeyError, TypeError):
        return int(json.loads(line)["step"])
    return 0
