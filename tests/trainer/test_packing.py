import numpy as np
import pytest
import torch

from headway.policy.hardware import Hardware
from headway.rollout.engines.interface import Answer
from headway.trainer.learner import Learner
from headway.trainer.packing import PackSize
from tests.support.reference import policy_of, random_ids, scored_group
from tests.support.specs import make_spec


@pytest.mark.parametrize(("prompt", "answers", "length"), [(200, 256, 2), (5, 16, 250), (100, 32, 50)])
def test_what_a_pack_keeps_for_its_backward_pass_fits_its_share_of_memory(
    tiny_model, monkeypatch, prompt, answers, length
):
    free, policy, packs = 16 << 20, policy_of(tiny_model()), []
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: free)
    learner, forward = Learner(policy, make_spec(), PackSize.derive(policy)), policy.forward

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
    assert 0.2 * free < max(sum(pack.values()) for pack in packs) < 0.5 * free
