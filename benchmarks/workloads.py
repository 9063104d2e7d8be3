"""The work that Headway and its peer are timed on."""

import json
import random
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from benchmarks.trial import Trial

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = Path(__file__).absolute().parents[1] / "examples" / "sums" / "sums.jsonl"


@dataclass(frozen=True)
class Workload:
    trial: Trial
    shots: int = 0
    """A trial with no data gets GSM8K's questions, each after this many worked examples."""
    standin: tuple[str, int] | None = None
    """A shape and a mean answer length. The trial's model then gives only the tokenizer."""
    rows: int = 2000

    def write_prompts(self, gsm8k: Path, file: Path) -> None:
        rng = random.Random(0)
        problems = [json.loads(line) for line in gsm8k.read_bytes().splitlines()]
        with file.open("w", encoding="utf-8") as out:
            for problem in islice(cycle(rng.sample(problems, min(self.rows, len(problems)))), self.rows):
                worked = "".join(
                    f"{each['question']}\n{each['answer']}\n\n" for each in rng.sample(problems, self.shots)
                )
                print(json.dumps({"prompt": [{"role": "user", "content": worked + problem["question"]}]}), file=out)


_CPU = Trial(MODEL, "", prompts_per_step=8, max_tokens=256, peer_micro_batch=4)
_GPU = Trial(MODEL, "", prompts_per_step=32, max_tokens=1024, peer_micro_batch=16, steps=20, on_gpu=True)
_SUMS = Trial(
    MODEL, str(SUMS), 8, 32, reward="examples.sums.rewards:last_number", learning_rate=3e-5, steps=60, goal=0.45
)

WORKLOADS = {
    "cpu-math": Workload(_CPU),
    "cpu-fewshot": Workload(replace(_CPU, prompts_per_step=4, max_tokens=64, peer_micro_batch=2), shots=5),
    "sums": Workload(_SUMS),
    "gpu-math": Workload(_GPU, standin=("0.6b", 256)),
    "gpu-fewshot": Workload(replace(_GPU, max_tokens=256), shots=5, standin=("0.6b", 64)),
    "gpu-1.7b": Workload(replace(_GPU, prompts_per_step=8, max_tokens=4000, steps=2), standin=("1.7b", 2000)),
    # Nothing is tuned on these.
    "360m": Workload(replace(_CPU, model=MODEL.replace("135M", "360M"), prompts_per_step=2, max_tokens=32, steps=4)),
    "group-1": Workload(replace(_CPU, prompts_per_step=32, group_size=1, max_tokens=48, steps=4)),
    "group-64": Workload(replace(_CPU, prompts_per_step=1, group_size=64, max_tokens=48, steps=4)),
    "million-rows": Workload(replace(_CPU, prompts_per_step=1, max_tokens=8, steps=1), rows=10**6),
    "long-prompts": Workload(replace(_CPU, prompts_per_step=1, max_tokens=64, steps=4), 21, ("4-layer", 10**6)),
    "long-answers": Workload(
        replace(_CPU, prompts_per_step=1, group_size=3, max_tokens=4000, steps=1), 0, ("4-layer", 10**6)
    ),
}
