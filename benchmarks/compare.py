"""Run TRL and then Headway on the same work, on the CPU, and print their answer tokens per second."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS

HERE = Path(__file__).absolute().parent
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Timing(NamedTuple):
    tokens: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def __str__(self) -> str:
        return f"{self.rate:.1f} tokens/s ({self.tokens} in {self.seconds:.0f} s)"


def call(*command: str | Path) -> None:
    subprocess.run(command, cwd=HERE.parent, env=ENVIRONMENT, stdout=sys.stderr, check=True)


def install_peer() -> Path:
    python = HERE / ".peer" / "bin" / "python"
    call(sys.executable, "-m", "venv", HERE / ".peer")
    call(python, "-m", "pip", "install", "--quiet", "torch==2.13.0", "trl==1.16.0")
    return python


def time_peer(python: Path, name: str, prompts: Path, steps: int) -> Timing:
    result = prompts.with_name("peer.json")
    call(python, "-m", "benchmarks.trl_peer", name, prompts, str(steps), result)
    return Timing(**json.loads(result.read_text()))


def time_headway(name: str, prompts: Path, steps: int) -> Timing:
    """From the first lease to the end of the last step, so filling and draining the pipeline both count."""
    workload, file, output = WORKLOADS[name], prompts.with_name("run.yaml"), prompts.with_name("run")
    spec = {
        "model": {"name": MODEL},
        "data": {"train": str(prompts)},
        "reward": {"functions": [{"python": f"{HERE / 'rewards.py'}:coin"}]},
        "algorithm": {
            "groupSize": GROUP_SIZE,
            "promptsPerStep": workload.prompts_per_step,
            "learningRate": LEARNING_RATE,
        },
        "sampling": {"maxTokens": workload.max_tokens},
        "steps": steps,
    }
    run = {"apiVersion": "headway.dev/v1alpha1", "kind": "TrainingRun", "metadata": {"name": name}, "spec": spec}
    file.write_text(json.dumps(run))
    call(sys.executable, "-m", "headway", "run", file, "--output", output)
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return Timing(sum(line["answer_tokens"] for line in lines), lines[-1]["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peer-steps", type=int, default=1, help="the peer is synchronous, so its steps are alike")
    parser.add_argument("--peer-python", type=Path, help="a Python that has TRL; by default one is installed")
    arguments = parser.parse_args()

    python = arguments.peer_python.absolute() if arguments.peer_python else install_peer()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder) / "prompts.jsonl"
            WORKLOADS[name].write_prompts(arguments.gsm8k, prompts)
            peer = time_peer(python, name, prompts, arguments.peer_steps)
            ours = time_headway(name, prompts, arguments.steps)
        print(f"{name}: Headway {ours}, TRL {peer}, ratio {ours.rate / peer.rate:.2f}", flush=True)


if __name__ == "__main__":
    main()
