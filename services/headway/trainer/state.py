"""The trainer's state: the learner and its position in the run, as run storage has them."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from headway.errors import BadInputError
from headway.policy.loading import hardware_for, load_policy
from headway.policy.memory import Tenants, activation_bytes, confine_trainer
from headway.runtime.storage.format import DamagedError
from headway.runtime.storage.origin import find_origin
from headway.runtime.storage.run import RunStorage
from headway.spec.models import Spec
from headway.trainer.checkpoints import Position, restore
from headway.trainer.journal import Journal
from headway.trainer.learner import Learner
from headway.trainer.packing import PackSize


class TrainerState:
    def __init__(self, spec: Spec, storage: RunStorage, base_model: Path, tenants: Tenants) -> None:
        """From the newest sound checkpoint of the storage, which the caller has claimed."""
        self.storage = storage
        self.base_model = base_model
        hardware = hardware_for(base_model, spec.model)

        def learner_of(model: Path, like: Path | None = None) -> Learner:
            # In bfloat16, an update of 1e-6 to a weight near 1 would be rounded away.
            policy = load_policy(model, hardware, torch.float32, spec.model.trust_remote_code, like)
            confine_trainer(policy, tenants)
            return Learner(policy, spec, PackSize.derive(policy, activation_bytes(policy, tenants)))

        def load(checkpoint: Path) -> tuple[Learner, Position]:
            try:
                learner = learner_of(checkpoint / "model")
                return learner, restore(checkpoint, learner)
            except (BadInputError, SafetensorError, FileNotFoundError) as error:  # Format 1 has no checksums.
                raise DamagedError(f"{checkpoint} cannot be loaded: {error}") from None

        def begin() -> tuple[Learner, Position]:
            if not spec.start_from:
                return learner_of(base_model), Position()
            origin, folder = find_origin(spec.start_from)
            with origin.on_disk(folder, storage) as model:
                return learner_of(model, like=base_model), Position()

        self.learner, self.position = storage.resume(load) or begin()
        self.journal = Journal(storage)
