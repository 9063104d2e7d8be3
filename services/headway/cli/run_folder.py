"""Taking a run folder: it must be free, and either new or this same run's."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.errors import BadInputError
from headway.runtime.storage import RunStorage
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.tasks.identity import check_same_run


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
        check_same_run(storage, spec, data, "change --output")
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
