import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.controller.ratio import Pid
from headway.episodes.staleness import staleness
from headway.spec.models import AdaptiveAsync
from headway.wire.control_pb2 import Drift

SETTINGS = AdaptiveAsync()


def test_staleness_weighs_and_caps_its_three_parts():
    assert staleness(Drift(kl=0.05, ratio_variance=0.2, mean_gap=1)) == pytest.approx(0.2 + 0.03 + 0.06)
    assert staleness(Drift(kl=9, ratio_variance=9, mean_gap=9)) == pytest.approx(1)


def test_the_ratio_settles_on_the_target_and_again_when_drift_rises():
    pid, ratios = Pid(), [0.1, 0.1]
    for slope in (0.3, 1.2):
        for _ in range(150):
            pid = pid.after(slope * ratios[-2], SETTINGS)
            ratios.append(pid.ratio(SETTINGS))
        assert ratios[-20:] == pytest.approx([0.15 / slope] * 20, abs=0.005)


def test_a_long_calm_does_not_wind_the_integral_up():
    pid = Pid()
    for _ in range(1000):
        pid = pid.after(0, SETTINGS)
    assert pid.ratio(SETTINGS) == 0.9
    assert pid.after(1, SETTINGS).ratio(SETTINGS) < 0.8


@given(st.lists(st.floats(0, 1), max_size=50))
def test_the_ratio_stays_between_its_limits(measurements):
    pid = Pid()
    for measured in measurements:
        pid = pid.after(measured, SETTINGS)
    assert 0.1 <= pid.ratio(SETTINGS) <= 0.9
