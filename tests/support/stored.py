"""Run storage with stand-in checkpoints."""

import json

from headway.runtime.storage.logs import LOGS
from headway.runtime.storage.run import RunStorage
from headway.spec.models import Checkpoint


def claimed(location, run_id="this", workspace=None):
    storage = RunStorage(location, workspace)
    storage.claim(run_id)
    return storage


def commit(storage, step, weights=None, metrics=None, **settings):
    steps = range(storage.head.step + 1, step + 1)
    lines = "".join(json.dumps({"step": each} | (metrics or {})) + "\n" for each in steps)
    with storage.staging() as staged:
        (staged / "model").mkdir()
        (staged / "model" / "weights").write_bytes(weights or f"step {step}".encode())
        (staged / "optimizer").write_text("moments")
        storage.commit(step, staged, dict.fromkeys(LOGS, lines), Checkpoint.model_validate(settings))


def resumed(location, **options):
    """The storage as a new trainer has it, and the weights that it loaded."""
    storage = claimed(location, **options)
    return storage, storage.resume(lambda folder: (folder / "model" / "weights").read_text())
