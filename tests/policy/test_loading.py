import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headway.errors import BadInputError
from headway.policy import loading
from headway.policy.cores import CoreShare
from headway.spec.models import Model
from tests.support import tiny
from tests.support.reference import policy_of


def test_every_model_on_the_fast_path_has_a_parity_test():
    assert set(tiny.FAST) == loading.FAST_MODELS


def test_the_probe_catches_a_model_that_was_wrongly_allowed(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(loading, "FAST_MODELS", {"granite"})
    policy = policy_of(tiny_model("granite"))
    assert not policy.is_fast
    assert "takes the plain one" in caplog.text
    assert policy.model(torch.tensor([[3, 4]], device=policy.hardware.device)).logits.isfinite().all()


def test_missing_weights_are_an_error_and_not_a_random_start(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(BadInputError, match=r"lacks 1 of its weights, such as model\.layers\.1\.mlp"):
        policy_of(folder)


@pytest.mark.parametrize(
    ("machine", "onednn", "instructions", "expected"),
    [
        ("x86_64", False, False, "float32"),
        ("x86_64", True, False, "float32"),
        ("x86_64", True, True, "bfloat16"),
        ("aarch64", True, False, "bfloat16"),
    ],
)
def test_a_cpu_computes_in_bfloat16_only_where_it_is_native(
    tiny_model, monkeypatch, machine, onednn, instructions, expected
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    assert loading.hardware_for(tiny_model(), Model(name="m")).precision == expected
    assert loading.hardware_for(tiny_model("gpt2"), Model(name="m")).precision == "float32"


def test_cores_are_split_only_while_another_process_computes(tmp_path, monkeypatch):
    monkeypatch.setattr("headway.policy.cores._LOOK_EVERY_SECONDS", 0)
    threads = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    ours = CoreShare(tmp_path)
    monkeypatch.setattr("os.getpid", lambda: 0)
    theirs = CoreShare(tmp_path)
    with ours.busy():
        assert threads[-1] == 8
        with theirs.busy():
            assert threads[-1] == 4
        ours.adjust()
        assert threads[-1] == 8
