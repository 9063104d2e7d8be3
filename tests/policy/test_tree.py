from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headway.policy.hardware import Hardware
from headway.policy.tree import Tree
from headway.policy.tree_attention import tree_attention
from tests.support.kernels import ON_GPU, kernel_hardware


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_each_beginning_stands_once_and_sees_exactly_its_own_past(sequences):
    tree = Tree.of(sequences)
    assert len(tree) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})
    for sequence, places in zip(sequences, tree.places, strict=True):
        assert tree.ids_T[places].tolist() == sequence
        for position, place in enumerate(places):
            assert tree.positions_T[place] == position
            assert tree.ancestors(place).tolist() == places[:position].tolist()


def forest(seed):
    """Two prompts, with answers that branch from them and from one another, on both sides of a tile's edge."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(1000, size=length) for length in (70, 1)]
    for length in (3, 64, 30, 1, 45):
        base = sequences[rng.integers(len(sequences))]
        sequences.append(np.append(base[: rng.integers(len(base)) + 1], rng.integers(1000, size=length)))
    return Tree.of(sequences)


def one_sequence_at_a_time(tree, query, key, value, scale, window):
    attended, sharing = torch.zeros_like(query), query.shape[1] // key.shape[1]
    for places, head in product(tree.places, range(query.shape[1])):
        distance = torch.arange(len(places))[:, None] - torch.arange(len(places))
        scores = query[places, head] @ key[places, head // sharing].T * scale
        weights = scores.masked_fill((distance < 0) | (distance >= (window or 1e9)), -torch.inf).softmax(-1)
        attended[places, head] = weights @ value[places, head // sharing]
    return attended


@pytest.mark.parametrize("hardware", [Hardware.detect(gpu_kernels=False), kernel_hardware()], ids=["blocks", "kernel"])
@pytest.mark.parametrize(
    ("heads", "size", "window", "dtype", "error"),
    [
        ((3, 1), 64, None, torch.float32, 1e-4),
        ((2, 2), 24, 9, torch.float32, 1e-4),
        ((4, 2), 128, 70, torch.bfloat16, 0.1),
    ],
)
def test_attention_and_its_gradients_match_the_formula(hardware, heads, size, window, dtype, error):
    if dtype == torch.bfloat16 and hardware.kernels and not ON_GPU:  # The interpreter has no bfloat16.
        dtype, error = torch.float16, 0.02
    torch.manual_seed(0)
    tree = forest(size)
    *inputs, factors = (torch.randn(len(tree), heads[which], size).to(dtype).float() for which in (0, 1, 1, 0))
    ours = [each.to(hardware.device, dtype, copy=True).requires_grad_() for each in inputs]
    expected = one_sequence_at_a_time(tree, *(each.requires_grad_() for each in inputs), size**-0.5, window)
    found = tree_attention(tree, hardware)(0, *ours, size**-0.5, window)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, ours, factors.to(found))),
        (expected, *torch.autograd.grad(expected, inputs, factors)),
        atol=error,
        rtol=0,
        check_dtype=False,
        check_device=False,
    )
