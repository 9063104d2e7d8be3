"""Engines, by the name that a run file gives. Each is imported only when it is started."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from headway.registry import Registry
from headway.spec.models import Spec

if TYPE_CHECKING:
    from headway.rollout.engines.interface import Engine

StartEngine = Callable[[Spec, Path, Path | None], "Engine"]
"""Takes the run, the model's folder, and the folder through which local processes share cores."""

ENGINES: Registry[StartEngine] = Registry("engine")


@ENGINES.register("builtin")
def _builtin(spec: Spec, model_folder: Path, cores_folder: Path | None) -> "Engine":
    from headway.rollout.engines.builtin import BuiltinEngine

    return BuiltinEngine.load(model_folder, spec.model.precision, cores_folder)
