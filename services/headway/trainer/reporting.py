"""What the trainer tells Prometheus and the operator."""

import math
from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

from headway.runtime.storage.run import RunStorage
from headway.runtime.timing import TimeSpent
from headway.wire.live_pb2 import Progress

LAST_STEP = Gauge("headway_trainer_last_step", "The last step's line of metrics.jsonl", ["name"])
TOKENS = Counter("headway_trainer_answer_tokens", "Sampled tokens that reached a training step")
TIME = TimeSpent("trainer", "Time spent to wait, train, publish and save")


def report_step(progress: Progress, metrics: Mapping[str, Any]) -> None:
    TOKENS.inc(metrics["answer_tokens"])
    for name, value in metrics.items():
        LAST_STEP.labels(name).set(math.nan if value is None else value)
    report_figures(progress, metrics)


def report_figures(progress: Progress, metrics: Mapping[str, Any]) -> None:
    """A step with no forward pass has no staleness, so the last one stands."""
    for name in ("step", "reward", "staleness", "async_ratio"):
        if metrics.get(name) is not None:
            setattr(progress, name, metrics[name])


def report_checkpoint(progress: Progress, storage: RunStorage) -> None:
    if storage.head.checkpoints:
        progress.checkpoint_step, progress.checkpoint = storage.head.step, storage.head.checkpoints[-1]
