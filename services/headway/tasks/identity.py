"""What a run's weights, optimizer state and draw numbers depend on, and so must not change when it resumes."""

from typing import Any

from headway.errors import BadInputError
from headway.runtime.storage import LOGS, RunStorage, check_format
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.tasks.model_files import fingerprint

_OURS = {*LOGS, "checkpoints", "history", "model", "result.json", "run.json", "services.json", ".staging"}


def check_same_run(storage: RunStorage, spec: Spec, data: Dataset | None, remedy: str) -> None:
    """The storage must be new, or this same run's. Without `data`, that part is left to the controller's cursor."""
    identity: dict[str, Any] = {"model": fingerprint(spec.model), "seed": spec.seed}
    identity |= {"data.train": data.fingerprint()} if data else {}
    identity |= {f"algorithm.{key}": value for key, value in spec.algorithm.model_dump().items()}

    place, stored = storage.location, storage.read_json("run.json")
    if not isinstance(stored, dict) or "identity" not in stored:
        if found := sorted(_OURS & storage.top_level()):
            raise BadInputError(f"{place} is not a run folder, and a run would replace its {found[0]}; {remedy}")
    else:
        check_format(stored, place)
        changed = [key for key, value in stored["identity"].items() if identity.get(key, value) != value]
        if not changed:
            return
        if storage.head.checkpoints:
            raise BadInputError(
                f"{place} holds a run with another {' and '.join(changed)}, so it cannot be resumed with this file; "
                f"{remedy} to start a new run"
            )
    storage.write_json("run.json", {"identity": identity})
