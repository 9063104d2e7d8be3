"""Run storage, the only durable truth about a run.

Claims and commits are create-if-absent records in one numbered sequence, so two trainers cannot both extend it.
A checkpoint or a log segment counts only once a commit names it.
"""

import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError
from obstore.store import LocalStore, from_url

from headway.errors import BadInputError, RunFailedError

FORMAT_VERSION = 1
LEAVING = "history/leaving.json"
"""Rewritten every few seconds by a trainer that has been told to stop, until it has saved."""
LOGS = ("metrics.jsonl", "groups.jsonl")
_CHUNK_BYTES = 32 << 20
_CHECKPOINT = re.compile(r"checkpoints/step-\d+-owner-(\d+)")


class SupersededError(RunFailedError):
    def __init__(self) -> None:
        super().__init__("another trainer has taken over this run's storage, so this one has stopped")


@dataclass(frozen=True)
class Record:
    """The run after a claim or a commit. `checkpoints` are those kept, oldest first; a claim names no `segment`."""

    owner: int = 0
    step: int = 0
    checkpoints: list[str] = field(default_factory=list)
    segment: str | None = None


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    chunks: Iterator[bytes]

    def write_under(self, folder: Path) -> None:
        path = folder / self.name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise BadInputError(f"run storage holds a file whose name leads out of its folder: {self.name!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(self.chunks)


def check_format(document: Mapping[str, Any], name: str) -> None:
    if document["format"] > FORMAT_VERSION:
        raise BadInputError(f"{name} has format {document['format']}, which needs a newer Headway than this one")


def check_writable(folder: Path) -> None:
    """Commits are create-if-absent, which a local store does with a hard link."""
    try:
        with tempfile.TemporaryDirectory(dir=folder) as probe:
            Path(probe, "file").touch()
            Path(probe, "link").hardlink_to(Path(probe, "file"))
    except OSError as error:
        raise BadInputError(f"the run folder {folder} must allow files and hard links: {error.strerror}") from None


class RunStorage:
    def __init__(self, location: Path | str) -> None:
        """A folder, or the URL of one on an object store."""
        self.location = str(location)
        self.folder = None if "://" in self.location else Path(location)
        self._store = (
            LocalStore(self.folder, automatic_cleanup=True, mkdir=True) if self.folder else from_url(self.location)
        )
        self._records: list[Record] = []
        while record := self.read_json(self._next_record):
            check_format(record, f"{location}/{self._next_record}")
            self._records.append(Record(record["owner"], record["step"], record["checkpoints"], record["segment"]))

    @property
    def head(self) -> Record:
        return self._records[-1] if self._records else Record()

    @property
    def _next_record(self) -> str:
        return f"history/records/{len(self._records) + 1:08}.json"

    def claim(self) -> None:
        """Become the owner. An earlier owner finds its next number taken."""
        self._append(Record(self.head.owner + 1, self.head.step, self.head.checkpoints))

    def check_owner(self) -> None:
        if self.read_json(self._next_record):
            raise SupersededError

    def commit(self, step: int, staged: Path, log_lines: Mapping[str, str], keep: int) -> None:
        """Add the staged files, which it may move, and the log lines since the last commit to the run's history."""
        owner = self.head.owner
        name = f"step-{step:06}-owner-{owner}"
        checkpoint, segment = f"checkpoints/{name}", f"history/logs/{name}"
        if self.folder:
            shutil.copytree(staged, self.folder / checkpoint, copy_function=_move, dirs_exist_ok=True)
        else:
            self.upload(staged, checkpoint)
        for log in LOGS:
            self._store.put(f"{segment}/{log}", log_lines[log].encode())
        self._append(Record(owner, step, [*self.head.checkpoints, checkpoint][-keep:], segment))
        # What an earlier owner left uncommitted can never be committed now. A later owner's is not ours to touch.
        for folder in self._store.list_with_delimiter("checkpoints")["common_prefixes"]:
            ours = _CHECKPOINT.fullmatch(folder)
            if ours and int(ours[1]) <= owner and folder not in self.head.checkpoints:
                self._delete_under(folder)

    def committed(self, log: str) -> bytes:
        return b"".join(self._read(f"{record.segment}/{log}") for record in self._records if record.segment)

    def last_metrics(self) -> dict[str, Any]:
        """The line of metrics.jsonl for the newest checkpoint's step, if there is one."""
        segments = [record.segment for record in self._records if record.segment]
        lines = self._read(f"{segments[-1]}/metrics.jsonl").splitlines() if segments else []
        return dict(json.loads(lines[-1])) if lines else {}

    def rebuild_logs(self) -> None:
        """Rewrite both logs from the committed segments, which drops the steps that a crash lost."""
        for log in LOGS:
            self._store.put(log, self.committed(log))

    def publish_model(self) -> None:
        """Make the newest checkpoint's model the run's `model/`. What a user has added there stays."""
        # S3's `copy` stops at 5 GB. A local one is a hard link, through which an edit would change the checkpoint.
        with self.on_disk(f"{self.head.checkpoints[-1]}/model") as model:
            self.upload(model, "model")

    def files_under(self, prefix: str) -> Iterator[StoredFile]:
        for found in self._store.list(prefix).collect():
            path, size = found["path"], found["size"]
            yield StoredFile(path.removeprefix(f"{prefix}/"), size, self._chunks(path, size))

    @contextmanager
    def on_disk(self, prefix: str) -> Iterator[Path]:
        """A folder of the run, downloaded for the while if need be."""
        if self.folder:
            yield self.folder / prefix
            return
        with tempfile.TemporaryDirectory() as copy:
            for file in self.files_under(prefix):
                file.write_under(Path(copy))
            yield Path(copy)

    def top_level(self) -> set[str]:
        if self.folder:  # obstore refuses to list a folder that has a file with an odd name.
            return {path.name for path in self.folder.iterdir()}
        found = self._store.list_with_delimiter()
        return {*found["common_prefixes"], *(each["path"] for each in found["objects"])}

    def read_json(self, path: str) -> Any:
        try:
            return json.loads(self._read(path))
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise BadInputError(f"{self.location}/{path} is damaged: {error}") from None

    def write_json(self, path: str, document: Mapping[str, Any]) -> None:
        self._store.put(path, encode_json(document))

    def write_result(self, outcome: str, cause: str | None = None, run_id: str | None = None) -> None:
        self.write_json("result.json", {"outcome": outcome, "step": self.head.step, "cause": cause, "run": run_id})

    def clear_result(self) -> None:
        self.remove("result.json")

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._store.delete(path)

    def _append(self, record: Record) -> None:
        content = encode_json(asdict(record) | {"token": secrets.token_hex(8)})
        try:
            self._store.put(self._next_record, content, mode="create")
        except AlreadyExistsError:
            # When a store's answer is lost, the client tries again, and finds the record that it has just made.
            if self._read(self._next_record) != content:
                raise SupersededError from None
        self._records.append(record)

    def _read(self, path: str) -> bytes:
        return bytes(self._store.get(path).bytes())

    def upload(self, folder: Path, prefix: str) -> None:
        for file in folder.rglob("*"):
            if file.is_file():
                self._store.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file)

    def _chunks(self, path: str, size: int) -> Iterator[bytes]:
        """In ranges, because an object store's client limits the time of each request."""
        for start in range(0, size, _CHUNK_BYTES):
            yield bytes(self._store.get_range(path, start=start, end=min(size, start + _CHUNK_BYTES)))

    def _delete_under(self, prefix: str) -> None:
        for file in self.files_under(prefix):
            self._store.delete(f"{prefix}/{file.name}")


def _move(source: str, target: str) -> None:
    """safetensors makes files for their owner alone, but the pod that resumes may run as another user."""
    Path(source).chmod(Path(source).parent.stat().st_mode & 0o666)
    shutil.move(source, target)


def encode_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT_VERSION, **document}, indent=2).encode() + b"\n"
