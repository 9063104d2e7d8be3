import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.trainer.algorithms.parts import ESTIMATORS

estimate = ESTIMATORS["group_standard_score"]


def test_equal_rewards_give_advantages_of_exactly_zero():
    """Pitfall 12."""
    sizes = range(1, 17)
    assert [each.tolist() for each in estimate([np.full(size, 0.2) for size in sizes])] == [[0] * n for n in sizes]


def test_advantages_use_the_sample_deviation_of_each_group():
    first, second = estimate([np.array([1.0, 0, 0, 0]), np.array([10.0, 30])])
    assert first == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert second == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)


@given(st.lists(st.integers(-100, 100), min_size=1, max_size=16), st.integers(-100, 100))
def test_advantages_sum_to_zero_and_ignore_a_constant(rewards, constant):
    plain, shifted = estimate([np.array(rewards, float), np.array(rewards, float) + constant])
    assert plain.sum() == pytest.approx(0, abs=1e-9)
    assert shifted == pytest.approx(plain, abs=1e-9)
