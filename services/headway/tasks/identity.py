"""What a run's weights, optimizer state and draw numbers depend on, and so must not change when it resumes."""

from typing import Any

from headway.errors import BadInputError
from headway.runtime.storage.format import decode_json, encode_json
from headway.runtime.storage.logs import LOGS
from headway.runtime.storage.origin import name_of_origin
from headway.runtime.storage.run import RunStorage
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.tasks.model_files import fingerprint

_OURS = {*LOGS, "checkpoints", "history", "model", "result.json", "run.json", "services.json", ".staging"}


def check_same_run(storage: RunStorage, spec: Spec, data: Dataset | None, remedy: str) -> None:
    """The storage must be new, or this same run's. Without `data`, that part is left to the controller's cursor."""
    identity: dict[str, Any] = {"model": fingerprint(spec.model), "seed": spec.seed}
    identity |= {"data.train": data.fingerprint()} if data else {}
    identity |= {f"algorithm.{key}": value for key, value in spec.algorithm.model_dump().items()}
    # Once there is a checkpoint it has served, and may be left out.
    if spec.start_from or not storage.head.checkpoints:
        identity["startFrom"] = spec.start_from and name_of_origin(spec.start_from)

    store, place = storage.store, storage.store.location
    if (content := store.read("run.json")) is None:
        if found := sorted(_OURS & store.names_in()):
            raise BadInputError(f"{place} is not a run folder, and a run would replace its {found[0]}; {remedy}")
    else:
        stored = {"startFrom": None} | decode_json(content, f"{place}/run.json").get("identity", {})
        changed = [key for key, value in stored.items() if identity.get(key, value) != value]
        if not changed:
            return
        if storage.head.checkpoints:
            raise BadInputError(
                f"{place} holds a run with another {' and '.join(changed)}, so it cannot be resumed with this file; "
                f"{remedy} to start a new run"
                + ("" if "model" in changed else f", which begins with these weights if it has `startFrom: {place}`")
            )
    store.write("run.json", encode_json({"identity": identity}))
