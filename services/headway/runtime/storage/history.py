"""Claims and commits: create-if-absent records in one numbered sequence, so two trainers cannot both extend it."""

import re
import secrets
from dataclasses import asdict, dataclass, field, fields, replace
from typing import NamedTuple

from headway.errors import FaultError, RunFailedError
from headway.runtime.notices import notices
from headway.runtime.storage.format import DamagedError, decode_json, encode_json
from headway.runtime.storage.store import Store, several_at_once

_FOLDER = "history/records"


class SupersededError(RunFailedError):
    def __init__(self) -> None:
        super().__init__("another trainer has taken over this run's storage, so this one has stopped")


@dataclass(frozen=True)
class Record:
    """The run after a claim, a commit or a step back. Only a commit names a `segment` of the logs."""

    owner: int = 0
    step: int = 0
    checkpoints: list[str] = field(default_factory=list)
    """Those that can be resumed from, oldest first."""
    segment: str | None = None
    run: str | None = None
    """The id of the owner's run."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the new checkpoint's files, and of the segment's. Format 1 has none."""
    keeps_models: bool = False


class Segment(NamedTuple):
    step: int
    path: str
    checksums: dict[str, str]


class History:
    def __init__(self, store: Store) -> None:
        self.head = Record()
        self.segments: list[Segment] = []
        """Those that lead to the head."""
        self.checksums: dict[str, dict[str, str]] = {}
        """For each checkpoint that is kept, or whose model is: by the path within it."""
        self.kept_models: set[str] = set()
        self.committed: set[str] = set()
        self.damaged: set[str] = set()
        """Checkpoints that were skipped. They are the user's to look at and to delete."""
        self.has_gaps = False
        self._store = store
        self._count = 0
        self.catch_up()

    def catch_up(self) -> None:
        numbers = [int(name[:8]) for name in self._store.names_in(_FOLDER) if re.fullmatch(r"\d{8}\.json", name)]
        paths = map(_path, range(self._count + 1, max(numbers, default=0) + 1))
        for content in several_at_once(self._store.read, paths):
            try:
                self._take(self._decode(content or b"", self._count + 1))
            except DamagedError as error:  # As if it were a claim, so that no owner's number is used twice.
                notices.warning("%s; any checkpoint that it committed is skipped", error)
                self._take(self._after_claim(None))
                self.has_gaps = True

    def claim(self, run: str) -> None:
        """Become the owner. An earlier owner finds its next number taken."""
        owner = self.head.owner
        while not self._try_to_append(self._after_claim(run)):
            self.catch_up()
            if self.head.owner != owner:
                raise FaultError("another trainer has just claimed this run's storage")

    def append(self, record: Record) -> None:
        if not self._try_to_append(record):
            raise SupersededError

    def check_owner(self, store: Store | None = None) -> None:
        """Another thread may be committing meanwhile. A caller with less patience gives its own `store`."""
        owner, number = self.head.owner, self._count + 1
        if (content := (store or self._store).read(_path(number))) and self._decode(content, number).owner != owner:
            raise SupersededError

    def _after_claim(self, run: str | None) -> Record:
        return Record(self.head.owner + 1, self.head.step, self.head.checkpoints, run=run)

    def _try_to_append(self, record: Record) -> bool:
        content = encode_json(asdict(record) | {"token": secrets.token_hex(8)})
        if made := self._store.create(_path(self._count + 1), content):
            self._take(record)
        return made

    def _decode(self, content: bytes, number: int) -> Record:
        document = decode_json(content, f"{self._store.location}/{_path(number)}")
        return Record(**{each.name: document[each.name] for each in fields(Record) if each.name in document})

    def _take(self, record: Record) -> None:
        gone = set(self.head.checkpoints) - set(record.checkpoints)
        self.committed.update(record.checkpoints)
        if record.keeps_models:
            self.kept_models |= {*gone, *record.checkpoints}
        for checkpoint in gone - self.kept_models:
            self.checksums.pop(checkpoint, None)
        while self.segments and self.segments[-1].step > record.step:
            self.segments.pop()
        if record.segment:
            self.segments.append(
                Segment(record.step, record.segment, checksums_under(record.segment, record.checksums))
            )
            self.checksums[record.checkpoints[-1]] = checksums_under(record.checkpoints[-1], record.checksums)
        else:
            self.damaged |= gone
        self.head, self._count = replace(record, checksums={}), self._count + 1


def _path(number: int) -> str:
    return f"{_FOLDER}/{number:08}.json"


def checksums_under(folder: str, checksums: dict[str, str]) -> dict[str, str]:
    return {path.removeprefix(f"{folder}/"): each for path, each in checksums.items() if path.startswith(f"{folder}/")}
