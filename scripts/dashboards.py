"""The two Grafana dashboards. `make generate` writes them into the chart."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
OF_RUN = 'namespace="$namespace",run="$run"'
OF_FLEET = 'namespace=~"$namespace"'
BY_RUN, RUN_NAME = "by (namespace, run)", "{{namespace}}/{{run}}"


def value(metric: str, by: str = "", how: str = "max") -> str:
    """Without the pod's name, so that a line goes on across a restart."""
    return f"{how} by ({by}) ({metric}{{{OF_RUN}}})"


def last_step(name: str) -> str:
    return f'max(headway_trainer_last_step{{{OF_RUN},name="{name}"}})'


def rate(metric: str, by: str = "", how: str = "sum") -> str:
    return f"{how} by ({by}) (rate({metric}{{{OF_RUN}}}[$window]))"


def panel(kind: str, title: str, about: str, queries: dict[str, str], unit: str, width: int, height: int) -> Json:
    targets = [
        {"refId": chr(ord("A") + index), "datasource": SOURCE, "expr": query, "legendFormat": legend}
        for index, (legend, query) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": SOURCE,
        "targets": targets,
        "gridPos": {"w": width, "h": height},
        "fieldConfig": {"defaults": {"unit": unit, "color": {"mode": "palette-classic"}}, "overrides": []},
    }


def graph(title: str, about: str, queries: dict[str, str], unit: str = "short", stacked: bool = False) -> Json:
    drawn = panel("timeseries", title, about, queries, unit, 8, 8)
    if stacked:
        drawn["fieldConfig"]["defaults"]["custom"] = {"stacking": {"mode": "normal"}, "fillOpacity": 40}
    return drawn


def figure(title: str, about: str, legend: str, query: str, unit: str = "short", text: str = "value") -> Json:
    drawn = panel("stat", title, about, {legend: query}, unit, 6, 4)
    drawn["targets"][0]["instant"] = True
    return drawn | {"options": {"textMode": text, "graphMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}}}


def run_panels() -> list[Json]:
    pace = f"max(deriv(headway_run_step{{{OF_RUN}}}[$window]) > 0)"
    left = f"({value('headway_run_steps_wanted')} - {value('headway_run_step')}) / {pace}"
    busy = f"avg(avg_over_time((headway_rollout_leases{{{OF_RUN},role='rollout'}} > bool 0)[$window:]))"
    scoring = f"{rate('headway_reward_seconds_sum')} / {rate('headway_reward_seconds_count')}"
    shares = ("masked_share", "equal_reward_share", "cut_off_share", "reward_error_share")
    return [
        figure("Phase", "As in kubectl get.", "{{phase}}", f"{value('headway_run_phase', 'phase')} == 1", text="name"),
        figure("Step", "Finished steps.", "step", value("headway_run_step"), "none"),
        figure("Time left", "At the pace of the window.", "left", left, "s"),
        figure("Restarts", "Of the run's present pods.", "restarts", value("headway_run_restarts_total", how="sum")),
        graph("Reward", "The mean over each step's answers.", {"reward": last_step("reward")}),
        graph(
            "Throughput",
            "Answer tokens a second.",
            {
                "trained on": rate("headway_trainer_answer_tokens_total"),
                "sampled": rate("headway_rollout_tokens_total"),
            },
        ),
        graph("Answer length", "Mean tokens in an answer.", {"length": last_step("answer_length")}),
        graph(
            "Staleness",
            "The controller steers it towards the target. It is the sum of the three parts.",
            {
                "staleness": value("headway_staleness"),
                "target": value("headway_staleness_target"),
                "part: {{part}}": value("headway_staleness_part", "part"),
            },
        ),
        graph(
            "Async ratio",
            "The share of the largest version gap that generation may run ahead.",
            {"async ratio": value("headway_async_ratio")},
            "percentunit",
        ),
        graph(
            "Version gaps",
            "How many steps old a step's tokens are.",
            {
                "mean": last_step("version_gap_mean"),
                "largest": last_step("version_gap_max"),
                "limit": value("headway_version_gap_limit"),
            },
        ),
        graph(
            "Queues",
            "Draws pile up before the slowest stage: leased before rollout, generated before reward, scored before "
            "the trainer.",
            {"{{stage}}": value("headway_open_draws", "stage")},
            stacked=True,
        ),
        graph(
            "Where the trainer's time goes",
            "If it mostly waits, add rollout replicas.",
            {"{{activity}}": rate("headway_trainer_seconds_total", "activity")},
            "percentunit",
            stacked=True,
        ),
        graph(
            "Where rollout's time goes",
            "The mean over replicas. Weights are fetched while generation goes on.",
            {
                "{{activity}}": rate("headway_rollout_seconds_total", "activity", "avg"),
                "holding leases": busy,
                "fetching weights": rate("headway_rollout_update_seconds_total", how="avg"),
            },
            "percentunit",
        ),
        graph(
            "Where the rest of the time goes",
            "A reward replica has two workers, so its shares add up to 200%.",
            {
                "reward: {{activity}}": rate("headway_reward_worker_seconds_total", "activity", "avg"),
                "controller: {{activity}}": rate("headway_controller_seconds_total", "activity"),
            },
            "percentunit",
        ),
        graph(
            "GPU use",
            "Empty on a CPU.",
            {"{{role}}": f"avg by (role) (headway_gpu_busy_share{{{OF_RUN}}})"},
            "percentunit",
        ),
        graph(
            "GPU memory",
            "The most of any replica. Empty on a CPU.",
            {"{{role}}: {{kind}}": f"max by (role, kind) (headway_gpu_memory_bytes{{{OF_RUN}}})"},
            "bytes",
        ),
        graph("Time to score a group", "The mean over reward replicas.", {"scoring": scoring}, "s"),
        graph(
            "Optimizer", "The norm is before clipping.", {name: last_step(name) for name in ("entropy", "grad_norm")}
        ),
        graph("Wasted signal", "Shares of each step.", {name: last_step(name) for name in shares}, "percentunit"),
    ]


def fleet_panels() -> list[Json]:
    def count(phases: str) -> str:
        return f'sum(max by (namespace, run, phase) (headway_run_phase{{{OF_FLEET},phase=~"{phases}"}}))'

    def each_run(title: str, about: str, query: str, unit: str = "short") -> Json:
        drawn = graph(title, about, {RUN_NAME: query}, unit)
        url = "/d/headway-run?var-namespace=${__field.labels.namespace}&var-run=${__field.labels.run}"
        unused: Json = dict.fromkeys(("asDropdown", "targetBlank", "includeVars"), False) | {"tags": []}
        link = {"title": "Open this run", "url": url, "type": "link", "icon": "", "tooltip": "", "keepTime": True}
        drawn["fieldConfig"]["defaults"]["links"] = [link | unused]
        return drawn

    done = f"max {BY_RUN} (headway_run_step{{{OF_FLEET}}} / headway_run_steps_wanted{{{OF_FLEET}}})"
    tokens = f"rate(headway_trainer_answer_tokens_total{{{OF_FLEET}}}[$window])"
    waiting = f'rate(headway_trainer_seconds_total{{{OF_FLEET},activity="wait"}}[$window])'
    reward = f'headway_trainer_last_step{{{OF_FLEET},name="reward"}}'
    restarts = f"increase(headway_run_restarts_total{{{OF_FLEET}}}[$window])"
    return [
        figure("Running", "Runs.", "running", count("Running")),
        figure("Waiting", "Runs that are pending or starting.", "waiting", count("Pending|Starting")),
        figure("Failed", "Runs.", "failed", count("Failed")),
        figure("Tokens a second", "Trained on, in all runs.", "tokens", f"sum({tokens})"),
        graph(
            "Runs by phase",
            "Every run that exists.",
            {"{{phase}}": f"sum by (phase) (max by (namespace, run, phase) (headway_run_phase{{{OF_FLEET}}}))"},
            stacked=True,
        ),
        each_run("Progress", "The share of its steps that each run has finished.", done, "percentunit"),
        each_run("Reward", "Each run's last step.", f"max {BY_RUN} ({reward})"),
        each_run("Throughput", "Answer tokens trained on, a second.", f"sum {BY_RUN} ({tokens})"),
        each_run("Staleness", "Each run's last measurement.", f"max {BY_RUN} (headway_staleness{{{OF_FLEET}}})"),
        each_run("Idle trainers", "The share of time spent waiting.", f"sum {BY_RUN} ({waiting})", "percentunit"),
        each_run("Restarts", "Containers that died within the window.", f"sum {BY_RUN} ({restarts})"),
        graph(
            "Operator errors",
            "Passes that failed within the window, and were tried again.",
            {"errors": "sum(increase(headway_operator_errors_total[$window]))"},
        ),
    ]


def choice(name: str, query: str, **more: object) -> Json:
    return {"type": "query", "name": name, "datasource": SOURCE, "query": query, "refresh": 2, "sort": 1, **more}


def dashboard(uid: str, title: str, choices: Sequence[Json], panels: Sequence[Json]) -> Json:
    x = y = 0
    for number, each in enumerate(panels, 1):
        each["id"] = number
        place = each["gridPos"]
        place |= {"x": x, "y": y}
        x = (x + place["w"]) % 24
        y += 0 if x else place["h"]
    # Counters move once a step, so a rate needs a window of several steps, whatever the scrape interval is.
    window = {"type": "custom", "name": "window", "query": "1m,5m,15m,1h", "current": {"text": "5m", "value": "5m"}}
    return {
        "uid": uid,
        "title": title,
        "tags": ["headway"],
        "schemaVersion": 41,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "annotations": {"list": []},
        "templating": {"list": [{"type": "datasource", "name": "datasource", "query": "prometheus"}, *choices, window]},
        "panels": panels,
    }


def dashboards() -> dict[str, Json]:
    namespaces = "label_values(headway_run_step, namespace)"
    one_run = [
        choice("namespace", namespaces),
        choice("run", 'label_values(headway_run_step{namespace="$namespace"}, run)'),
    ]
    every_run = [choice("namespace", namespaces, multi=True, includeAll=True, allValue=".*")]
    return {
        "headway-run": dashboard("headway-run", "Headway: one run", one_run, run_panels()),
        "headway-fleet": dashboard("headway-fleet", "Headway: all runs", every_run, fleet_panels()),
    }
