"""The two logs, from the segments that commits name."""

import json
from collections.abc import Sequence
from contextlib import suppress

from headway.runtime.notices import notices
from headway.runtime.storage.checksums import checksum
from headway.runtime.storage.history import Segment
from headway.runtime.storage.store import Store, several_at_once

LOGS = ("metrics.jsonl", "groups.jsonl")


def joined(store: Store, segments: Sequence[Segment], log: str) -> bytes:
    """Steps that no sound segment has are taken from the log as it stands, so that a rebuild loses nothing."""

    def read(segment: Segment) -> bytes:
        content = store.read(f"{segment.path}/{log}")
        if content is not None and segment.checksums.get(log) in (None, checksum(content)):
            return content
        notices.warning("%s/%s/%s is damaged; only %s may have its lines", store.location, segment.path, log, log)
        return b""

    parts, reached, standing = [], 0, None
    for segment, content in zip(segments, several_at_once(read, segments), strict=True):
        first = _step_of(content.partition(b"\n")[0]) or segment.step + 1
        if missing := range(reached + 1, first):
            standing = standing or (store.read(log) or b"").splitlines(keepends=True)
            parts += [line for line in standing if _step_of(line) in missing]
        parts.append(content)
        reached = segment.step
    return b"".join(parts)


def _step_of(line: bytes) -> int:
    with suppress(ValueError, KeyError, TypeError):
        return int(json.loads(line)["step"])
    return 0
