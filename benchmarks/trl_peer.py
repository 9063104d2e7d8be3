"""Time TRL's GRPOTrainer, in TRL's own environment: python -m benchmarks.trl_peer WORKLOAD PROMPTS STEPS RESULT"""

import json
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

from benchmarks.rewards import coin
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, Workload


class Clock(TrainerCallback):
    def __init__(self, answers_per_step: int) -> None:
        self._answers = answers_per_step
        self.tokens = self.seconds = self._began = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._began = time.perf_counter()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if length := kwargs["logs"].get("completions/mean_length"):
            self.tokens += length * self._answers
            self.seconds = time.perf_counter() - self._began


def train(workload: Workload, rows: list[dict[str, Any]], steps: int) -> Clock:
    # The peer gets its fastest precision, even though bfloat16 weights lose small updates.
    bfloat16 = bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    answers = workload.prompts_per_step * GROUP_SIZE
    clock = Clock(answers)
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output_dir=output,
            max_steps=steps,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.max_tokens,
            per_device_train_batch_size=workload.peer_micro_batch,
            gradient_accumulation_steps=answers // workload.peer_micro_batch,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,
            bf16=bfloat16,
            use_cpu=True,
            model_init_kwargs={"dtype": "bfloat16" if bfloat16 else "float32"},
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        GRPOTrainer(MODEL, coin, config, Dataset.from_list(rows), callbacks=[clock]).train()
    return clock


def main() -> None:
    name, prompts, steps, result = sys.argv[1:]
    warm_up = replace(WORKLOADS[name], prompts_per_step=1, max_tokens=4)
    train(warm_up, [{"prompt": [{"role": "user", "content": "Hello"}]}], 1)
    clock = train(WORKLOADS[name], [json.loads(line) for line in Path(prompts).read_bytes().splitlines()], int(steps))
    Path(result).write_text(json.dumps({"tokens": round(clock.tokens), "seconds": clock.seconds}))


if __name__ == "__main__":
    main()
