"""Engines, by the name that a run file gives. Each is imported only when it is started."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from headway.registry import Registry

if TYPE_CHECKING:
    from headway.rollout.engines.interface import Engine
    from headway.runtime.service import Service

StartEngine = Callable[["Service", Path], "Engine"]
"""Takes the rollout service, and the model's folder."""

ENGINES: Registry[StartEngine] = Registry("engine")


@ENGINES.register("builtin")
def _builtin(service: "Service", model_folder: Path) -> "Engine":
    from headway.policy.memory import Tenants
    from headway.rollout.engines.builtin import BuiltinEngine

    return BuiltinEngine.load(model_folder, service.spec.model, Tenants.beside(service), service.cores_folder)
