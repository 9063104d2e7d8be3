"""Taking a run folder: it must be free, and either new or this same run's."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.errors import BadInputError
from headway.runtime.storage import LEAVING, RunStorage, check_writable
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
        check_writable(folder)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(f"another `headway run` is using {folder}") from None
        storage = RunStorage(folder)
        check_same_run(storage, spec, data, "change --output")
        storage.remove(LEAVING)  # With the lock held, there is no trainer to wait for.
        yield storage
    finally:
        os.close(handle)
