"""Write sums.jsonl: one-step word problems, which a 135M model gets right just often enough to learn from."""

import json
import random
from pathlib import Path

NAMES = "Ada Ben Cleo Dev Elif Finn Gus Hana Ivo Jun Kai Lena Milo Nora Omar Pia"
ITEMS = "lamp kettle chair rug clock mirror desk radio"


def problem(rng: random.Random) -> dict[str, object]:
    name, item = rng.choice(NAMES.split()), rng.choice(ITEMS.split())
    start, change = rng.randint(10, 40), rng.randint(2, 9)
    verb, left = rng.choice([("buys", start + change), ("sells", start - change)])
    question = f"{name} has {start} {item}s and {verb} {change}. How many {item}s does {name} have now?"
    return {"prompt": [{"role": "user", "content": question}], "answer": str(left)}


if __name__ == "__main__":
    rng = random.Random(0)
    Path(__file__).with_name("sums.jsonl").write_text("".join(json.dumps(problem(rng)) + "\n" for _ in range(2000)))
