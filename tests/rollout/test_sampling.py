import numpy as np
import torch

from headway.policy.hardware import Hardware
from headway.policy.head import LOG2_E
from headway.rollout.engines.sampling import pick, uniform_pairs


def test_sampling_follows_the_distribution_and_never_takes_an_impossible_token():
    hardware, probabilities = Hardware.detect(), torch.zeros(700)
    probabilities[[129, 130, 255, 400, 690]] = torch.tensor([0.25, 0.125, 0.125, 0.375, 0.125])
    edges = torch.cartesian_prod(*[torch.tensor([2.0**-32, 1])] * 2)
    uniforms = torch.cat([torch.cartesian_prod(*[torch.arange(0.5, 64) / 64] * 2), edges])
    logits, sharpness = (
        (0.5 * probabilities.log() + 7).expand(len(uniforms), -1),
        torch.full((len(uniforms), 1), 2 * LOG2_E),
    )
    ids, logprobs = (
        each.cpu() for each in pick(*(x.to(hardware.device) for x in (logits, sharpness, uniforms)), hardware)
    )
    torch.testing.assert_close(ids[:-4].bincount(minlength=700) / 64**2, probabilities, atol=0, rtol=0)
    torch.testing.assert_close(logprobs, probabilities[ids].log())
    assert probabilities[ids].all()


def test_random_numbers_are_uniform_and_independent_across_tokens_and_answers():
    assert (uniform_pairs(np.zeros(1, np.uint64), np.zeros(1, int)) * 2**32 - 1).tolist() == [[0x7B1DCDAF, 0xE220A839]]
    seeds, counts = np.meshgrid(np.random.SeedSequence(0).generate_state(200, np.uint64), np.arange(200))
    drawn = uniform_pairs(seeds.ravel(), counts.ravel()).reshape(200, 200, 2)
    for first, second in ((drawn[..., 0], drawn[..., 1]), (drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1])):
        cells = np.histogram2d(first.ravel(), second.ravel(), 4, [(0, 1), (0, 1)])[0]
        np.testing.assert_allclose(cells / first.size, 1 / 16, rtol=0.08)
