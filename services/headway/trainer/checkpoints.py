"""What a checkpoint holds: tensors in safetensors and the rest in JSON, so that loading one runs no code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from headway.policy.loading import save_policy
from headway.runtime.storage.format import decode_json, encode_json
from headway.trainer.learner import Learner


@dataclass(frozen=True)
class Position:
    """How many steps are finished, and the cursor that came with the last one's batch."""

    step: int = 0
    cursor_json: str = ""


def write_checkpoint(folder: Path, learner: Learner, position: Position, base_model: Path) -> None:
    save_policy(learner.policy, base_model, folder / "model")
    moments = {
        f"{name}/{kind}": tensor
        for name, weight in learner.policy.named_weights().items()
        for kind, tensor in learner.optimizer.state.get(weight, {}).items()
    }
    save_file(moments, folder / "optimizer.safetensors")
    state = {"step": position.step, "cursor": json.loads(position.cursor_json)}
    (folder / "state.json").write_bytes(encode_json(state))


def restore(folder: Path, learner: Learner) -> Position:
    """Everything but the weights: the learner's policy is one that was loaded from the checkpoint's `model/`."""
    state = decode_json((folder / "state.json").read_bytes(), f"{folder}/state.json")
    indices = {name: index for index, name in enumerate(learner.policy.named_weights())}
    moments: dict[int, dict[str, Any]] = {}
    for key, tensor in load_file(folder / "optimizer.safetensors").items():
        name, _, kind = key.rpartition("/")
        moments.setdefault(indices[name], {})[kind] = tensor
    learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": moments})
    return Position(state["step"], json.dumps(state["cursor"]))
