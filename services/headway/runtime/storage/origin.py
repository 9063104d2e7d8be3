"""The checkpoint of another run that `startFrom` names."""

import re
from pathlib import Path

from headway.errors import BadInputError, RunError
from headway.runtime.storage.run import CHECKPOINT, RunStorage

_PLACE = re.compile(rf"(?P<run>.+?)(/(?P<part>{CHECKPOINT.pattern}(/model)?|model))?/*", re.DOTALL)


def find_origin(start_from: str) -> tuple[RunStorage, str]:
    """That run's storage, and the folder in it that has the model."""
    run, part = _split(start_from)
    if run.startswith("pvc://"):
        raise BadInputError("startFrom names a claim, which only a cluster has; `headway fetch` brings its model here")
    if "://" not in run and not Path(run).is_dir():
        raise BadInputError(f"startFrom: there is no folder {run}")
    try:
        storage = RunStorage(run)
        # A folder that `headway fetch` made, or a checkpoint that was copied elsewhere, has no history.
        part = part or (storage.head.checkpoints or ["model"])[-1]
        folder = part if part.endswith("model") else f"{part}/model"
        if not storage.store.files_under(folder):
            raise BadInputError(f"{start_from} holds no checkpoint's model")
    except RunError as error:
        raise BadInputError(f"startFrom: {error}") from None
    return storage, folder


def name_of_origin(start_from: str) -> str:
    """It stays the same when both runs are moved."""
    run, part = _split(start_from)
    return "/".join(filter(None, [Path(run).name, part])).removesuffix("/model")


def _split(start_from: str) -> tuple[str, str | None]:
    place = _PLACE.fullmatch(start_from)
    assert place
    return place["run"], place["part"]
