import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.standin_model import SHAPES
from headway.policy.hardware import Hardware
from headway.policy.memory import Tenants, split_gpu
from headway.policy.module import Policy
from headway.rollout.engines.decoders import tokens_that_fit
from headway.rollout.engines.interface import Answer
from headway.trainer.learner import Learner
from headway.trainer.packing import PackSize
from tests.support.reference import policy_of, random_ids, scored_group
from tests.support.specs import make_spec


@pytest.mark.parametrize(
    ("kind", "precision"), [("llama", "float32"), ("qwen3", "bfloat16"), ("gemma3_text", "float32")]
)
@pytest.mark.parametrize(("prompt", "answers", "length"), [(200, 256, 8), (5, 16, 250), (100, 32, 50)])
def test_what_a_pack_keeps_for_its_backward_pass_fits_its_share_of_memory(
    tiny_model, monkeypatch, kind, precision, prompt, answers, length
):
    budget, policy, packs = 6 << 20, policy_of(tiny_model(kind), precision), []
    learner, forward = Learner(policy, make_spec(), PackSize.derive(policy, budget)), policy.forward

    def keep(tensor):
        packs[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def watched(*arguments):
        packs.append({})
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return forward(*arguments)

    monkeypatch.setattr(policy, "forward", watched)
    sampled = [Answer(random_ids(length, n), [-6.0] * length, [0] * length) for n in range(answers)]
    learner.accumulate_gradient([scored_group(random_ids(prompt, 0), sampled, np.arange(answers) % 2)], 1)
    assert len(packs) > 1
    assert 0.4 * budget < max(sum(pack.values()) for pack in packs) < 1.1 * budget


def test_a_2b_model_has_room_for_long_answers_beside_its_engine_on_80_gb():
    """By the estimates alone, on a model with no memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPES["1.7b"], tie_word_embeddings=False))
    policy = Policy(model, Hardware(torch.device("cuda"), torch.bfloat16, kernels=True, compiler="inductor"))
    policy.is_fast = True
    budget = split_gpu(81_559 << 20, model.num_parameters(), 2, Tenants(1, True))
    assert PackSize.derive(policy, budget.activations).limit > 4200
    assert tokens_that_fit(policy, budget.cache) > 3 * 8 * 4200
