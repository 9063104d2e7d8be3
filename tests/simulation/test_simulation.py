"""A quick share of `make simulate`."""

from collections import Counter

import pytest

from tests.simulation.safeguards import SAFEGUARDS, first_catch
from tests.simulation.world import FAULTS, World


def test_every_promise_holds_after_every_event():
    total = sum((World(seed).run().counts for seed in range(200)), Counter())
    met = [*(fault.__name__.replace("_", " ") for fault in FAULTS), "lost messages", "doubled messages"]
    assert min(total[name] for name in (*met, "commits refused", "draws leased again", "groups at the limit")) > 10


def test_a_seed_fixes_the_schedule():
    assert World(7).run().counts == World(7).run().counts != World(8).run().counts


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_a_safeguard_that_is_taken_out_is_missed(safeguard):
    assert first_catch(safeguard, range(200))
