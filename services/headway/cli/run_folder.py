"""Taking a run folder: it must be free, and either new or this same run's."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headway.errors import BadInputError
from headway.runtime.storage.run import RunStorage
from headway.runtime.storage.store import StorageAwayError, StorageError
from headway.spec.models import TrainingRun
from headway.tasks.data import Dataset
from headway.tasks.identity import check_same_run


@contextmanager
def take_run_folder(output: str, run: TrainingRun, run_id: str, data: Dataset) -> Iterator[RunStorage]:
    """One on an object store gets a folder here too, for the services' logs and for files on their way."""
    beside = Path("runs", f"{run.metadata.name}-{hashlib.sha256(output.encode()).hexdigest()[:8]}")
    with ExitStack() as held:
        try:
            storage = RunStorage(output, beside)
            storage.store.check_usable()
            storage.workspace.mkdir(parents=True, exist_ok=True)
            held.callback(os.close, handle := os.open(storage.workspace, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            storage.wait_until_free(run_id)
            check_same_run(storage, run.spec, data, "change --output")
        except BlockingIOError:
            raise BadInputError(f"another `headway run` is using {output}") from None
        except (OSError, StorageError, StorageAwayError) as error:
            raise BadInputError(f"cannot use {output} as the run folder: {error}") from None
        yield storage
