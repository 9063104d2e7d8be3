"""Train with TRL's GRPOTrainer, in TRL's own environment: python -m benchmarks.trl_peer TRIAL.json METRICS.jsonl"""

import json
import pkgutil
import platform
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.trial import Trial


class Recorder(TrainerCallback):
    """Writes what Headway's metrics.jsonl says of a step, under the same names."""

    def __init__(self, answers_per_step: int, metrics: Path) -> None:
        self._answers = answers_per_step
        self._metrics = metrics
        self._began = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._began = time.monotonic()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "reward" in logs:
            tokens = round(logs["completions/mean_length"] * self._answers)
            line = {"seconds": time.monotonic() - self._began, "answer_tokens": tokens, "reward": logs["reward"]}
            with self._metrics.open("a") as file:
                print(json.dumps(line), file=file)


def train(trial: Trial, rows: list[dict[str, Any]], metrics: Path) -> None:
    # The peer gets its fastest precision. bfloat16 weights lose small updates, so not where it has to learn.
    only_emulated = platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()
    bfloat16 = trial.on_gpu or (bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not only_emulated)
    answers = trial.prompts_per_step * trial.group_size
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output_dir=output,
            max_steps=trial.steps,
            seed=trial.seed,
            num_generations=trial.group_size,
            max_completion_length=trial.max_tokens,
            per_device_train_batch_size=min(answers, trial.peer_micro_batch),
            gradient_accumulation_steps=max(1, answers // trial.peer_micro_batch),
            learning_rate=trial.learning_rate,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,
            bf16=bfloat16,
            use_cpu=not trial.on_gpu,
            model_init_kwargs={"dtype": "bfloat16" if bfloat16 and trial.goal is None else "float32"},
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        reward, recorder = pkgutil.resolve_name(trial.reward), Recorder(answers, metrics)
        GRPOTrainer(trial.model, reward, config, Dataset.from_list(rows), callbacks=[recorder]).train()


def main(trial_file: Path, metrics: Path) -> None:
    trial = Trial(**json.loads(trial_file.read_bytes()))
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for every new length, which would slow the peer.
    rows = [json.loads(line) for line in Path(trial.data).read_bytes().splitlines()]
    greeting = rows[0] | {"prompt": [{"role": "user", "content": "Hello"}]}
    train(replace(trial, prompts_per_step=1, max_tokens=4, steps=1), [greeting], metrics.with_name("warm-up.jsonl"))
    train(trial, rows, metrics)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
