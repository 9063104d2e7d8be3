"""A run's checkpoints, logs, model and result. A checkpoint or a log segment counts only once a commit names it."""

import json
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from headway.runtime.notices import notices
from headway.runtime.storage.checksums import checked, checksum
from headway.runtime.storage.format import DamagedError, decode_json, encode_json
from headway.runtime.storage.history import History, Record, checksums_under
from headway.runtime.storage.logs import LOGS, joined
from headway.runtime.storage.presence import wait_until_free
from headway.runtime.storage.store import Store, StoredFile, files_in
from headway.spec.models import Checkpoint

Result = TypeVar("Result")
CHECKPOINT = re.compile(r"checkpoints/step-(?P<step>\d+)-owner-(?P<owner>\d+)")


class RunStorage:
    def __init__(self, location: Path | str, workspace: Path | None = None) -> None:
        """A folder, or the URL of one on an object store, whose files then pass through the folder `workspace`."""
        self.store = Store(location)
        self.history = History(self.store)
        # Beside the checkpoints if that can be, because the system's temporary folder is often too small for one.
        self.workspace = self.store.folder or workspace or Path(tempfile.gettempdir(), "headway")

    @property
    def head(self) -> Record:
        return self.history.head

    def wait_until_free(self, run_id: str) -> None:
        wait_until_free(self.store, run_id)
        self.history.catch_up()

    def claim(self, run_id: str) -> None:
        """An owner leaves at most one checkpoint uncommitted. Any more show that records have gone missing."""
        owners = self._owners_of_checkpoints()
        self.history.catch_up()
        unknown = {name: owner for name, owner in owners.items() if name not in self.history.committed}
        if self.history.has_gaps:
            lacks_records = unknown and not self.head.checkpoints
        else:
            lacks_records = (
                len(set(unknown.values())) < len(unknown) or max(owners.values(), default=0) > self.head.owner
            )
        if lacks_records:
            raise DamagedError(
                f"{self.store.location}/history lacks the records of {max(unknown)}; put them back, or start a new "
                "run with that checkpoint as its `startFrom`"
            )
        self.history.claim(run_id)

    def resume(self, load: Callable[[Path], Result]) -> Result | None:
        """As the new owner, load the newest sound checkpoint, make it the head, and clear up after earlier owners."""
        for folder in self.workspace.glob(".staging/*"):
            if folder.name.isdigit() and int(folder.name) < self.head.owner:
                shutil.rmtree(folder, ignore_errors=True)
        kept, loaded, damage = list(self.head.checkpoints), None, []
        while kept:
            try:
                with self.on_disk(kept[-1], self) as folder:
                    loaded = load(folder)
                break
            except DamagedError as error:
                damage.append(str(error))
                kept.pop()
        if damage and not kept:
            raise DamagedError(f"no checkpoint can be resumed from, and nothing was deleted. {'; '.join(damage)}")
        if damage:
            step = int(CHECKPOINT.sub(r"\g<step>", kept[-1]))
            notices.warning("%s. Going back to the checkpoint of step %d", "; ".join(damage), step)
            self.history.append(Record(self.head.owner, step, kept, run=self.head.run))
        # What an earlier owner left uncommitted can never be committed now. A later owner's is not ours to touch.
        for checkpoint, owner in self._owners_of_checkpoints().items():
            may_be_committed = self.history.has_gaps and checkpoint not in self.history.committed
            if owner < self.head.owner and checkpoint not in {*kept, *self.history.damaged} and not may_be_committed:
                self._retire(checkpoint)
        self.rebuild_logs()
        return loaded

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder of this owner's alone."""
        folder = self.workspace / ".staging" / str(self.head.owner)
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, step: int, staged: Path, log_lines: Mapping[str, str], settings: Checkpoint) -> None:
        """Add the staged files, which it may move, and the log lines since the last commit to the run's history."""
        before = self.head
        checkpoint, segment = (f"{top}/step-{step:06}-owner-{before.owner}" for top in ("checkpoints", "history/logs"))
        checksums = {f"{checkpoint}/{name}": checksum(staged / name) for name in files_in(staged)}
        self.history.check_owner()
        for log in LOGS:
            checksums[f"{segment}/{log}"] = checksum(content := log_lines[log].encode())
            self.store.write(f"{segment}/{log}", content)
        self.store.move_in(staged, checkpoint)
        kept = [*before.checkpoints, checkpoint][-settings.keep :]
        self.history.append(Record(before.owner, step, kept, segment, before.run, checksums, settings.keep_models))
        for retired in set(before.checkpoints) - set(kept):
            self._retire(retired)

    def files_of(self, folder: str) -> list[StoredFile]:
        """Of a checkpoint, a folder in one, or any other. Reading them raises DamagedError if a commit knows better."""
        checkpoint = found[0] if (found := CHECKPOINT.match(folder)) else folder
        known = self.history.checksums.get(checkpoint, {})
        expected = known if folder == checkpoint else checksums_under(folder.removeprefix(f"{checkpoint}/"), known)
        return checked(self.store.files_under(folder), expected, f"{self.store.location}/{folder}")

    @contextmanager
    def on_disk(self, folder: str, reader: "RunStorage") -> Iterator[Path]:
        """Those files, checked. From an object store, they lie for the while in the reader's staging folder."""
        files = self.files_of(folder)
        if self.store.folder:
            for file in files:
                deque(file.chunks, maxlen=0)
            yield self.store.folder / folder
            return
        with reader.staging() as copy:
            for file in files:
                file.write_under(copy)
            yield copy

    def committed(self, log: str) -> bytes:
        return joined(self.store, self.history, log)

    def last_metrics(self) -> dict[str, Any]:
        """The line of metrics.jsonl for the newest checkpoint's step, if there is one."""
        with suppress(IndexError, ValueError):
            content = self.store.read(f"{self.history.segments[-1].path}/metrics.jsonl") or b""
            return dict(json.loads(content.splitlines()[-1]))
        return {}

    def rebuild_logs(self) -> None:
        """Rewrite both logs from the committed segments, which drops the steps that a crash lost."""
        for log in LOGS:
            self._write_as_owner(log, self.committed(log))

    def publish_model(self) -> None:
        """Make the newest checkpoint's model the run's `model/`. What a user has added there stays."""
        # S3's `copy` stops at 5 GB. A local one is a hard link, through which an edit would change the checkpoint.
        with self.on_disk(folder := f"{self.head.checkpoints[-1]}/model", self) as model:
            for file in self.files_of(folder):
                self._write_as_owner(f"model/{file.name}", model / file.name)

    def result(self) -> dict[str, Any]:
        """Empty if the run has not ended."""
        with suppress(DamagedError):  # The next end writes it again.
            return decode_json(self.store.read("result.json") or b"", f"{self.store.location}/result.json")
        return {}

    def write_result(self, outcome: str, cause: str | None = None, run_id: str | None = None) -> None:
        result = {"outcome": outcome, "step": self.head.step, "cause": cause, "run": run_id}
        self._write_as_owner("result.json", encode_json(result))

    def clear_result(self) -> None:
        self.history.check_owner()
        self.store.delete("result.json")

    def _write_as_owner(self, path: str, content: bytes | Path) -> None:
        self.history.check_owner()
        self.store.write(path, content)

    def _owners_of_checkpoints(self) -> dict[str, int]:
        found = (CHECKPOINT.fullmatch(f"checkpoints/{name}") for name in self.store.names_in("checkpoints"))
        return {each[0]: int(each["owner"]) for each in found if each}

    def _retire(self, checkpoint: str) -> None:
        self.store.delete_under(checkpoint, but="model" if checkpoint in self.history.kept_models else "")
