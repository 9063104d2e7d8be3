"""Loading a model runs none of its code unless that is asked for, and nothing anywhere is unpickled."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import headway
import headway_operator
from headway.errors import BadInputError
from headway.policy.hardware import Hardware
from headway.policy.loading import load_policy, save_policy
from headway.tasks.chat import Chat

OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, hardware = shutil.copytree(tiny_model(), tmp_path / "model"), Hardware.detect("float32")
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    for load in (lambda: Chat(folder), lambda: load_policy(folder, hardware, torch.float32)):
        with pytest.raises(BadInputError, match=r"set model\.trustRemoteCode"):
            load()
    assert not (tmp_path / "ran").exists()

    assert Chat(folder, trust_remote_code=True).encode("hello")
    save_policy(load_policy(folder, hardware, torch.float32, trust_remote_code=True), folder, tmp_path / "saved")
    resumed = load_policy(tmp_path / "saved", hardware, torch.float32, trust_remote_code=True)
    assert type(resumed.model).__name__ == "OwnModel" and not resumed.is_fast and (tmp_path / "ran").exists()


def test_pickled_weights_are_not_loaded(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(BadInputError, match="cannot load the model"):
        load_policy(folder, Hardware.detect(), torch.float32)


def test_no_source_file_unpickles():
    files = [path for top in (headway, headway_operator) for path in Path(top.__file__).parent.rglob("*.py")]
    unsafe = re.compile(r"(import|from) \w*pickle|torch\.load\(|allow_pickle|multiprocessing")
    assert len(files) > 100 and not [path for path in files if unsafe.search(path.read_text())]
