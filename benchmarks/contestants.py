"""Running Headway and TRL on a trial, and following them."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.trial import Trial

ROOT = Path(__file__).absolute().parents[1]
_WINDOW = 5


@dataclass
class Timing:
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl. The clock starts at the first lease, so filling and draining the pipeline count."""
    activities: dict[tuple[str, str], float] = field(default_factory=dict)
    """Seconds, by service and activity."""
    loading_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return float(self.steps[-1]["seconds"])

    @property
    def tokens(self) -> int:
        return sum(step["answer_tokens"] for step in self.steps)

    def seconds_to(self, goal: float | None) -> float | None:
        for end in range(_WINDOW, len(self.steps) + 1):
            if goal is not None and sum(step["reward"] for step in self.steps[end - _WINDOW : end]) / _WINDOW >= goal:
                return float(self.steps[end - 1]["seconds"])
        return None


def install_peer() -> Path:
    python = ROOT / "benchmarks" / ".peer" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "torch==2.13.0", "trl==1.16.0"], check=True)
    return python


def time_peer(python: Path, trial: Trial, folder: Path, most_seconds: float) -> Timing:
    """It is stopped after the first step that ends later than `most_seconds`."""
    (folder / "trial.json").write_text(json.dumps(asdict(trial)))
    command = [python, "-m", "benchmarks.trl_peer", folder / "trial.json", folder / "peer.jsonl"]
    return _follow(command, trial, folder / "peer.jsonl", lambda timing: timing.seconds > most_seconds)


def time_headway(trial: Trial, output: Path, settings: Sequence[str]) -> Timing:
    module, _, function = trial.reward.partition(":")
    spec = {
        "model": {"name": trial.model},
        "data": {"train": trial.data},
        "reward": {"functions": [{"python": f"{ROOT / module.replace('.', '/')}.py:{function}"}]},
        "algorithm": {
            "groupSize": trial.group_size,
            "promptsPerStep": trial.prompts_per_step,
            "learningRate": trial.learning_rate,
        },
        "sampling": {"maxTokens": trial.max_tokens},
        "steps": trial.steps,
        "seed": trial.seed,
    }
    run = {"apiVersion": "headway.dev/v1alpha1", "kind": "TrainingRun", "metadata": {"name": "timed"}, "spec": spec}
    output.with_suffix(".yaml").write_text(json.dumps(run))
    command = [sys.executable, "-m", "headway", "run", output.with_suffix(".yaml"), "--output", output]
    command += [f"--set={setting}" for setting in settings]
    return _follow(command, trial, output / "metrics.jsonl", lambda timing: _scrape(output, timing))


def _follow(command: Sequence[Any], trial: Trial, metrics: Path, look: Callable[[Timing], bool | None]) -> Timing:
    """`look` is called from the first step on, and may say that this is enough."""
    environment = (
        os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | ({} if trial.on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    )
    timing, began, enough = Timing(), time.monotonic(), False
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr) as process:
        try:
            while not enough:
                time.sleep(0.2)
                enough = process.poll() is not None
                if process.returncode:
                    raise SystemExit(f"{command[2]} failed, with exit status {process.returncode}")
                lines = metrics.read_bytes().split(b"\n")[:-1] if metrics.exists() else []
                if len(lines) > len(timing.steps):
                    timing.steps = [json.loads(line) for line in lines]
                    timing.loading_seconds = timing.loading_seconds or time.monotonic() - began - timing.seconds
                    enough |= bool(look(timing)) or timing.seconds_to(trial.goal) is not None
        finally:
            process.terminate()
    return timing


def _scrape(output: Path, timing: Timing) -> None:
    with suppress(OSError):  # The run has just ended, and the reading from the step before stands.
        for name, service in json.loads((output / "services.json").read_bytes()).items():
            if "url" in service:
                page = build_opener(ProxyHandler({})).open(service["url"] + "/metrics", timeout=10).read().decode()
                for sample in (each for family in text_string_to_metric_families(page) for each in family.samples):
                    if sample.name.endswith("_seconds_total") and sample.labels.get("activity", "wait") != "wait":
                        timing.activities[name, sample.labels["activity"]] = sample.value
