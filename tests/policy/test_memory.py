import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.policy.memory import Tenants, split_gpu

H100 = 81_559 << 20


@given(st.integers(8 << 30, 200 << 30), st.integers(10**6, 10**10), st.integers(1, 4), st.booleans())
def test_what_a_gpus_tenants_are_promised_fits_in_it(device, parameters, engines, trainer):
    budget = split_gpu(device, parameters, 2, Tenants(engines, trainer))
    held = parameters * (2 * engines + 18 * trainer)
    assert min(budget.cache, budget.activations) >= 0
    if trainer and budget.cache:
        assert (
            18 * parameters + budget.activations < budget.trainer < device - engines * (2 * parameters + budget.cache)
        )
    assert engines * budget.cache + trainer * budget.activations <= max(0, device - held)


@pytest.mark.parametrize("role", ["cache", "activations"])
def test_a_process_with_a_gpu_to_itself_gets_more_than_twice_as_much(role):
    alone = Tenants(1, False) if role == "cache" else Tenants(0, True)
    shared, whole = (getattr(split_gpu(H100, 2 * 10**9, 2, tenants), role) for tenants in (Tenants(1, True), alone))
    assert whole > 2 * shared > 0
