"""The trainer's state: the learner, its position in the run, and their way to and from run storage."""

import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from obstore.exceptions import BaseError as StoreError
from safetensors import SafetensorError

from headway.errors import RunFailedError
from headway.policy.loading import hardware_for, load_policy
from headway.policy.memory import Tenants, activation_bytes, confine_trainer
from headway.runtime.storage import RunStorage
from headway.spec.models import Spec
from headway.trainer.checkpoints import Position, restore, write_checkpoint
from headway.trainer.journal import Journal
from headway.trainer.learner import Learner
from headway.trainer.packing import PackSize


class SaveFailedError(RunFailedError):
    """Most likely a full disk. The checkpoint before it is whole."""


class TrainerState:
    def __init__(self, spec: Spec, output: Path | str, base_model: Path, tenants: Tenants) -> None:
        """Claim the run, and go back to its newest checkpoint."""
        self._spec = spec
        self._base_model = base_model
        self.storage = RunStorage(output)
        self.storage.claim()
        self.storage.rebuild_logs()
        self.journal = Journal(self.storage.folder)
        hardware, saved = hardware_for(base_model, spec.model), self.storage.head.checkpoints
        with self.storage.on_disk(saved[-1]) if saved else nullcontext() as checkpoint:
            # In bfloat16, an update of 1e-6 to a weight near 1 would be rounded away.
            policy = load_policy(checkpoint / "model" if checkpoint else base_model, hardware, torch.float32)
            confine_trainer(policy, tenants)
            self.learner = Learner(policy, spec, PackSize.derive(policy, activation_bytes(policy, tenants)))
            self.position = restore(checkpoint, self.learner) if checkpoint else Position()

    def save(self) -> None:
        """Commit a checkpoint, unless the newest one is of this step."""
        if self.position.step == self.storage.head.step:
            return
        self.storage.check_owner()
        # Beside the checkpoints if that can be, because the system's temporary folder is often too small for one.
        staging = self.storage.folder / ".staging" if self.storage.folder else Path(tempfile.mkdtemp())
        shutil.rmtree(staging, ignore_errors=True)
        staged = staging / str(self.storage.head.owner)
        try:
            write_checkpoint(staged, self.learner, self.position, self._base_model)
            self.storage.commit(self.position.step, staged, self.journal.take_uncommitted(), self._spec.checkpoint.keep)
        except (OSError, SafetensorError, StoreError) as error:
            raise SaveFailedError(f"cannot write the checkpoint of step {self.position.step}: {error}") from error
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        shutil.rmtree(staging, ignore_errors=True)
