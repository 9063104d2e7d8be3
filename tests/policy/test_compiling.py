"""Compiled layers, and the kernels as a GPU's compiler sees them."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from headway.policy.hardware import Hardware
from headway.policy.loading import load_policy
from headway.trainer.packing import PackSize
from tests.support import tiny
from tests.support.kernels import ON_GPU, kernel_policy, needs_gpu
from tests.support.reference import (
    assert_matches_plain,
    finish,
    job_for,
    learner_for,
    plain_model,
    policy_of,
    random_ids,
    scheduler_for,
    scored_group,
)
from tests.support.specs import make_spec


@pytest.fixture
def compiler(monkeypatch):
    """Without a GPU, graphs are traced as for Inductor but run by torch, which spares a minute of C++."""
    torch.compiler.reset()
    if not ON_GPU:
        monkeypatch.setattr("headway.rollout.engines.graph_step.capture", list)
        monkeypatch.setattr("headway.policy.onednn._PRESENT", False)
        monkeypatch.setattr("headway.rollout.engines.decoders.MOST_ROWS", {"cpu": 3})
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield CompileCounterWithBackend(os.environ.get("TEST_COMPILER", "inductor" if ON_GPU else "aot_eager"))


@pytest.mark.parametrize("kind", tiny.FAST if ON_GPU else ["qwen3", "gpt2"])
def test_a_compiled_trainer_gives_the_plain_gradient_and_compiles_no_more_for_other_packs(
    tiny_model, tmp_path, compiler, kind
):
    deep = {"n_layer": 12, "n_head": 1, "initializer_range": 0.05, "scale_attn_by_inverse_layer_idx": False}
    folder = tiny.write_model(tmp_path, kind, **deep) if kind == "gpt2" else tiny_model(kind)
    jobs = [job_for(random_ids(length, 0), answers=2, max_tokens=length) for length in (5, 11)]
    finish(scheduler_for(policy_of(folder)), *jobs)
    batch = [scored_group(job.request.prompt, job.answers, [0, 1]) for job in jobs]

    compiled = learner_for(kernel_policy(folder, compiler), make_spec(), PackSize(18, 99, recompute_above=30))
    plain, at_the_start = learner_for(policy_of(folder), make_spec()), compiler.frame_count
    for learner in (compiled, plain):
        learner.accumulate_gradient(batch, 0)
    assert 0 < compiler.frame_count == at_the_start < 12  # Fewer than there are layers.
    found, expected = ([weight.grad for weight in each.policy.parameters()] for each in (compiled, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", tiny.FAST if ON_GPU else ["qwen2"])
def test_a_compiled_engine_follows_an_update_of_its_fused_weights(tiny_model, tmp_path, compiler, kind):
    scheduler, other = (
        scheduler_for(kernel_policy(tiny_model(kind), compiler)),
        tiny.write_model(tmp_path, kind, seed=1),
    )
    finish(scheduler, job_for(random_ids(9, 0), answers=2, max_tokens=2))
    at_the_start = compiler.frame_count
    scheduler.set_weights(policy_of(other).named_weights(), 1)
    finish(scheduler, job := job_for(random_ids(21, 0), answers=3, max_tokens=3))
    assert 0 < compiler.frame_count == at_the_start
    assert_matches_plain(plain_model(other), job)


@needs_gpu
def test_in_bfloat16_the_whole_gpu_path_agrees_with_the_plain_one(tmp_path, compiler):
    shape = {"hidden_size": 256, "head_dim": 128, "max_position_embeddings": 2048, "sliding_window": 300}
    folder, hardware = tiny.write_model(tmp_path, "qwen3", initializer_range=0.05, **shape), Hardware.detect("bfloat16")
    jobs = [job_for(random_ids(length, length), 24, 200, ends={3, 4}) for length in (1000, 3, 130)]
    finish(scheduler_for(load_policy(folder, hardware, torch.bfloat16), 1 << 16), *jobs)
    batch = [scored_group(job.request.prompt, job.answers, [0, 1] * 12) for job in jobs]
    fast, plain = (
        learner_for(each, make_spec()) for each in (load_policy(folder, hardware, torch.float32), policy_of(folder))
    )
    assert hardware.kernels and fast.policy.is_fast
    for learner in (fast, plain):
        assert learner.accumulate_gradient(batch, 0)[1].log_ratio_K.abs().mean() < 0.03
    found, expected = (
        torch.cat([weight.grad.flatten() for weight in each.policy.parameters()]) for each in (fast, plain)
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("capability", "size", "dtype", "shared_memory"),
    [(90, 128, "bfloat16", 227 << 10), (86, 256, "bfloat16", 99 << 10), (86, 128, "float32", 99 << 10)],
)
def test_every_kernel_compiles_for_a_gpu_and_fits_its_shared_memory(tmp_path, capability, size, dtype, shared_memory):
    command = [sys.executable, "-m", "tests.support.cross_compile", str(capability), str(size), dtype]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    needs = json.loads(subprocess.check_output(command, env=environment))
    assert needs.keys() == {"_forward", "_back_to_queries", "_back_to_keys", "_write", "_read", "_merge"}
    assert max(needs.values()) <= shared_memory
