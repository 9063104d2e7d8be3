"""The work that Headway and its peer are timed on."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    shots: int
    """Worked examples before each question."""
    prompts_per_step: int
    max_tokens: int
    peer_micro_batch: int
    """The peer's fastest setting that is known for two cores."""

    def write_prompts(self, gsm8k: Path, file: Path) -> None:
        rng = random.Random(0)
        problems = [json.loads(line) for line in gsm8k.read_bytes().splitlines()]
        with file.open("w", encoding="utf-8") as out:
            for problem in rng.sample(problems, min(2000, len(problems))):
                worked = "".join(
                    f"{each['question']}\n{each['answer']}\n\n" for each in rng.sample(problems, self.shots)
                )
                print(json.dumps({"prompt": [{"role": "user", "content": worked + problem["question"]}]}), file=out)


WORKLOADS = {
    "cpu-math": Workload(shots=0, prompts_per_step=8, max_tokens=256, peer_micro_batch=4),
    "cpu-fewshot": Workload(shots=5, prompts_per_step=4, max_tokens=64, peer_micro_batch=2),
}
