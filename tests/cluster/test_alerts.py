import subprocess

import pytest
import yaml

from tests.support.cluster import chart_objects


def phases(running):
    """The values of the series for Running, and the opposite for Suspended."""
    suspended = " ".join(str(1 - int(each)) for each in running)
    return {'headway_run_phase{phase="Running",': " ".join(running), 'headway_run_phase{phase="Suspended",': suspended}


STEP, ALWAYS = "headway_run_step{", phases("1" * 61)
STALENESS, TARGET = "headway_staleness{", {"headway_staleness_target{": "0.15x60"}
SCORED, ERRORS = (
    {f'headway_reward_groups_total{{result="{result}",': "0+10x60"} for result in ("scored", "reward_error")
)
SHARE, RESTARTS = 'headway_trainer_last_step{name="reward_error_share",', 'headway_run_restarts_total{role="trainer",'

CASES = {
    "no step for an hour": ("HeadwayRunStalled", ALWAYS | {STEP: "7x60"}, True),
    "slow steps": ("HeadwayRunStalled", ALWAYS | {STEP: "7x19 8x19 9x20"}, False),
    "suspended": ("HeadwayRunStalled", phases("0" * 61) | {STEP: "7x60"}, False),
    "just resumed": ("HeadwayRunStalled", phases("0" * 45 + "1" * 16) | {STEP: "7x60"}, False),
    "just created": (
        "HeadwayRunStalled",
        {'headway_run_phase{phase="Running",': "_x45 1x15", STEP: "_x45 0x15"},
        False,
    ),
    "stuck high": ("HeadwayStalenessHigh", TARGET | {STALENESS: "0.5x60"}, True),
    "near the target": ("HeadwayStalenessHigh", TARGET | {STALENESS: "0.2x60"}, False),
    "a spike": ("HeadwayStalenessHigh", TARGET | {STALENESS: "0.1x50 0.9x10"}, False),
    "groups fail": ("HeadwayRewardErrors", SCORED | ERRORS, True),
    "answers fail": ("HeadwayRewardErrors", SCORED | {SHARE: "0.2x60"}, True),
    "one error": ("HeadwayRewardErrors", SCORED | dict.fromkeys(ERRORS, "0x50 1x10") | {SHARE: "0x60"}, False),
    "three deaths": ("HeadwayRestarts", {RESTARTS: "0x40 1x5 2x5 3x10"}, True),
    "old deaths and a new one": ("HeadwayRestarts", {RESTARTS: "0 5x50 6x10"}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_and_stays_quiet(tmp_path, case):
    alert, series, fires = CASES[case]
    (rules,) = (each["spec"] for each in chart_objects("alerts.install=true") if each["kind"] == "PrometheusRule")
    assert {rule["alert"] for rule in rules["groups"][0]["rules"]} == {each[0] for each in CASES.values()}
    check = {
        "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing",namespace="n",run="r"}}) or vector(0)',
        "eval_time": "60m",
        "exp_samples": [{"labels": "{}", "value": int(fires)}],
    }
    inputs = [{"series": start + 'namespace="n",run="r"}', "values": values} for start, values in series.items()]
    test = {
        "rule_files": ["rules.yaml"],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}],
    }
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    subprocess.run(["promtool", "test", "rules", "test.yaml"], cwd=tmp_path, check=True)
