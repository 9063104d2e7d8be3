"""The operator's Prometheus metrics, which are about the fleet."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headway_operator.cache import Cache
from headway_operator.status import Phase

ERRORS = Counter("headway_operator_errors", "Passes over a run, and lists, that failed and were tried again")


class Fleet(Collector):
    """Read from the cache at each scrape, so a deleted run leaves no series behind."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        of_run = ["namespace", "run"]
        phase = GaugeMetricFamily("headway_run_phase", "1 for the phase that a run is in", labels=[*of_run, "phase"])
        step = GaugeMetricFamily("headway_run_step", "Finished steps", labels=of_run)
        steps = GaugeMetricFamily("headway_run_steps_wanted", "The run's `steps`", labels=of_run)
        restarts = CounterMetricFamily("headway_run_restarts", "A pod's restarts", labels=[*of_run, "role", "run_pod"])
        for family in self._cache.families.values():
            if not (run := family.run):
                continue
            labels = [run["metadata"]["namespace"], run["metadata"]["name"]]
            for each in get_args(Phase):
                phase.add_metric([*labels, each], run["status"].get("phase") == each)
            step.add_metric(labels, run["status"].get("step", 0))
            steps.add_metric(labels, run["spec"]["steps"])
            for pod in family.pods:
                restarts.add_metric([*labels, pod.role, pod.name], pod.restarts)
        yield from (phase, step, steps, restarts)
