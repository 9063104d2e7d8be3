from copy import deepcopy

import pytest
import torch

from headway.policy.onednn import train_through_onednn


@pytest.mark.parametrize("rows", [3, 300], ids=["too few to pack", "packed"])
def test_products_and_their_gradients_match_torchs(rows):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(20, 33), torch.nn.Linear(33, 7, bias=False))
    train_through_onednn(ours := deepcopy(plain))
    inputs, factors = torch.randn(1, rows, 20, requires_grad=True), torch.randn(1, rows, 7)

    def results(model):
        outputs = model(inputs)
        return outputs, *torch.autograd.grad(outputs, [inputs, *model.parameters()], factors)

    torch.testing.assert_close(results(ours), results(plain), atol=1e-4, rtol=1e-4)
