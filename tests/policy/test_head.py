from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headway.policy import head
from headway.policy.hardware import Hardware


def scores_of(hidden, weight, sources, targets, dtype, recompute=False):
    pack = SimpleNamespace(sources_K=sources.numpy(), targets_K=targets.numpy())
    return head.chunked_head(hidden, weight, pack, 0.7, Hardware(torch.device("cpu"), dtype), recompute)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("by_logprob", "by_entropy"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_the_head_matches_autograd_a_stretch_at_a_time(monkeypatch, dtype, error, by_logprob, by_entropy, recompute):
    monkeypatch.setitem(head._STRETCH, "cpu", 8)
    torch.manual_seed(0)
    inputs = torch.randn(30, 3, requires_grad=True), torch.randn(50, 3, requires_grad=True)
    # Some places predict several tokens, and some the same token for two episodes.
    sources, targets = torch.arange(32) % 23, torch.cat([torch.arange(23), torch.arange(9) % 5]) * 49 // 22
    factors, sizes, kept = torch.randn(2, 32), [], []

    def gradients(scores):
        used = zip(scores, factors, (by_logprob, by_entropy), strict=True)
        return torch.autograd.grad(sum(score @ factor for score, factor, wanted in used if wanted), inputs)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **(keywords or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    plain = torch.distributions.Categorical(logits=inputs[0][sources] @ inputs[1].T / 0.7)
    expected = plain.log_prob(targets), plain.entropy()
    with Sizes(), torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        scores = scores_of(*inputs, sources, targets, dtype, recompute)
        found = gradients(scores)
    torch.testing.assert_close(tuple(scores), expected, atol=error, rtol=0)
    torch.testing.assert_close(found, gradients(expected), atol=error, rtol=0)
    assert max(sizes) < 23 * 50 / 2
    assert (sum(each.numel() for each in kept) < 23 * 50) == recompute


def test_a_nearly_certain_token_keeps_its_small_gradient_in_bfloat16():
    hidden, weight = torch.tensor([[1.0]], requires_grad=True), torch.tensor([[16.0], [11.0]])
    zero = torch.tensor([0])
    found = torch.autograd.grad(scores_of(hidden, weight, zero, zero, torch.bfloat16).logprobs_K, hidden)
    expected = torch.autograd.grad((hidden @ weight.T / 0.7).log_softmax(-1)[0, 0], hidden)
    torch.testing.assert_close(found, expected, atol=0, rtol=0.03)
