"""Run a tiny model for many steps, and compare what each process holds and costs near the start and at the end."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import redis
import yaml

from tests.chaos.faults import ROLES, Victim
from tests.support.tiny import write_model

# For each measure, the growth that is taken for noise: a share, and an amount.
FLAT = {"MiB": (0.03, 2), "open files": (0, 2), "keys": (0.25, 2), "CPU ms a step": (0.15, 0.5), "ms a step": (0.15, 0)}


def window(run, first, last):
    """The medians, and the costs, over these steps."""
    while run.step() < first:
        time.sleep(0.05)
    roots = {role: run.process(role) for role in ROLES}
    families = {role: [root, *root.children(recursive=True)] for role, root in roots.items()}
    families["launcher"] = [psutil.Process(run.launcher.pid)]

    def clocks():
        spent = {(role, "CPU ms a step"): sum(sum(p.cpu_times()[:2]) for p in of) for role, of in families.items()}
        return run.step(), spent | {("run", "ms a step"): time.monotonic()}

    (first, before), samples = clocks(), defaultdict(list)
    with redis.Redis.from_url(roots["controller"].environ()["HEADWAY_REDIS"]) as client:
        while run.step() < last:
            for role, family in families.items():
                samples[role, "MiB"].append(sum(each.memory_info().rss for each in family) / 2**20)
                samples[role, "open files"].append(sum(each.num_fds() for each in family))
            samples["redis", "keys"].append(client.dbsize())
            time.sleep(0.1)
    last, after = clocks()
    costs = {key: 1000 * (after[key] - before[key]) / (last - first) for key in after}
    return {key: statistics.median(values) for key, values in samples.items()} | costs


parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
steps = parser.parse_args().steps

with tempfile.TemporaryDirectory() as folder:
    run = Victim(Path(folder), write_model(Path(folder, "model")), random.Random(0))
    document = yaml.safe_load(run.file.read_text())
    document["spec"]["checkpoint"] = {}
    # With a real rate, the answers would grow or shrink, and with them the work.
    document["spec"]["algorithm"]["learningRate"] = 1e-6
    run.file.write_text(yaml.safe_dump(document))
    with run:
        early, late = window(run, 100, 400), window(run, steps - 300, steps)
        print(run.finish())

print(f"{'':<28}{'steps 100-400':>14}{f'{steps - 300}-{steps}':>14}")
grown = []
for (role, measure), before in sorted(early.items(), key=lambda item: item[0][::-1]):
    after, (share, amount) = late[role, measure], FLAT[measure]
    grown.append(after > before * (1 + share) + amount)
    print(f"{role:<12}{measure:<16}{before:>14.1f}{after:>14.1f}{'  GREW' * grown[-1]}")
sys.exit(any(grown))
