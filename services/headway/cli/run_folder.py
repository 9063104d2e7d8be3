"""Taking a run folder: it must be free, and either new or this same run's."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headway.errors import BadInputError
from headway.runtime.storage import LOGS, RunStorage, check_format
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.tasks.model_files import fingerprint

_OURS = (*LOGS, "checkpoints", "history", "model", "result.json", "run.json", "services.json", ".staging")


@contextmanager
def take_run_folder(folder: Path, spec: Spec, data: Dataset) -> Iterator[RunStorage]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise BadInputError(f"cannot use {folder} as the run folder: {error.strerror}") from None
    try:
        _check_writable(folder)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(f"another `headway run` is using {folder}") from None
        storage = RunStorage(folder)
        _check_same_run(storage, _identity(spec, data))
        yield storage
    finally:
        os.close(handle)


def _check_writable(folder: Path) -> None:
    """Commits are create-if-absent, which a local store does with a hard link."""
    try:
        with tempfile.TemporaryDirectory(dir=folder) as probe:
            Path(probe, "file").touch()
            Path(probe, "link").hardlink_to(Path(probe, "file"))
    except OSError as error:
        raise BadInputError(f"the run folder {folder} must allow files and hard links: {error.strerror}") from None


def _identity(spec: Spec, data: Dataset) -> dict[str, Any]:
    """What a checkpoint's weights, optimizer state and draw numbers depend on."""
    algorithm = {f"algorithm.{key}": value for key, value in spec.algorithm.model_dump().items()}
    return {"model": fingerprint(spec.model), "data.train": data.fingerprint(), "seed": spec.seed, **algorithm}


def _check_same_run(storage: RunStorage, identity: dict[str, Any]) -> None:
    folder, stored = storage.folder, storage.read_json("run.json")
    if not isinstance(stored, dict) or "identity" not in stored:
        if found := [name for name in _OURS if (folder / name).exists()]:
            raise BadInputError(
                f"{folder} is not a run folder, and a run would replace its {found[0]}; change --output"
            )
    elif storage.head.checkpoints:
        check_format(stored, str(folder))
        if changed := [key for key, value in stored["identity"].items() if identity.get(key) != value]:
            raise BadInputError(
                f"{folder} holds a run with another {' and '.join(changed)}, so it cannot be resumed with this file; "
                "change --output to start a new run"
            )
        return
    storage.write_json("run.json", {"identity": identity})
