"""What a run's weights, optimizer state and draw numbers depend on, and so must not change when it resumes."""

from contextlib import suppress
from typing import Any

from headway.errors import BadInputError
from headway.runtime.storage.format import DamagedError, decode_json, encode_json
from headway.runtime.storage.logs import LOGS
from headway.runtime.storage.origin import name_of_origin
from headway.runtime.storage.run import RunStorage
from headway.spec.models import Spec
from headway.tasks.data import Dataset
from headway.tasks.model_files import fingerprint

_OURS = {*LOGS, "checkpoints", "history", "model", "result.json", "run.json", "services.json"}


def check_same_run(storage: RunStorage, spec: Spec, data: Dataset | None, remedy: str) -> None:
    """The storage must be new, or this same run's. Without `data`, that part is left to the controller."""
    identity: dict[str, Any] = {"model": fingerprint(spec.model), "seed": spec.seed}
    identity |= {f"algorithm.{key}": value for key, value in spec.algorithm.model_dump().items()}
    # Once there is a checkpoint it has served, and may be left out.
    if spec.start_from or not storage.head.checkpoints:
        identity["startFrom"] = spec.start_from and name_of_origin(spec.start_from)

    store, place = storage.store, storage.store.location
    document = decode_json(content, f"{place}/run.json") if (content := store.read("run.json")) else {}
    if "identity" not in document:
        if found := sorted(_OURS & store.names_in()):
            raise BadInputError(f"{place} is not a run folder, and a run would replace its {found[0]}; {remedy}")
    else:
        stored = {"startFrom": None} | document["identity"]
        changed = [key for key, value in stored.items() if identity.get(key, value) != value]
        if data and _trained_on(storage) not in (None, data.fingerprint()):
            changed.append("data.train")
        if not changed:
            return
        if storage.head.checkpoints:
            raise BadInputError(
                f"{place} holds a run with another {' and '.join(changed)}, so it cannot be resumed with this file; "
                f"{remedy} to start a new run"
                + ("" if "model" in changed else f", which begins with these weights if it has `startFrom: {place}`")
            )
    store.write("run.json", encode_json({"identity": identity}))


def _trained_on(storage: RunStorage) -> str | None:
    """The data's fingerprint, from the newest checkpoint's cursor. If that is damaged, the controller has the word."""
    with suppress(IndexError, KeyError, DamagedError):
        path = f"{storage.head.checkpoints[-1]}/state.json"
        return str(decode_json(storage.store.read(path) or b"", path)["cursor"]["data"])
    return None
