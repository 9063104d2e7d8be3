import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headway.policy import head


@pytest.mark.parametrize(("by_logprob", "by_entropy"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_the_head_matches_autograd_and_never_holds_all_logits(monkeypatch, dtype, error, by_logprob, by_entropy):
    monkeypatch.setitem(head._CHUNK_ROWS, "cpu", 4)
    torch.manual_seed(0)
    inputs = torch.randn(23, 3, requires_grad=True), torch.randn(50, 3, requires_grad=True)
    targets, factors, sizes = torch.randint(50, (23,)), torch.randn(2, 23), []

    def gradients(scores):
        used = zip(scores, factors, (by_logprob, by_entropy), strict=True)
        return torch.autograd.grad(sum(score @ factor for score, factor, wanted in used if wanted), inputs)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **(keywords or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    plain = torch.distributions.Categorical(logits=inputs[0] @ inputs[1].T / 0.7)
    expected = plain.log_prob(targets), plain.entropy()
    with Sizes():
        scores = head.chunked_head(*inputs, targets, 0.7, dtype)
        found = gradients(scores)
    torch.testing.assert_close(tuple(scores), expected, atol=error, rtol=0)
    torch.testing.assert_close(found, gradients(expected), atol=error, rtol=0)
    assert max(sizes) == 4 * 50
