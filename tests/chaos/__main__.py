"""Inflict faults on real runs, check each run's logs at its end, and report the time to recover."""

import argparse
import itertools
import random
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.chaos.faults import FAULTS, suffer
from tests.support.tiny import write_model

FAULTS_IN_A_RUN = 20

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

rng, times = random.Random(options.seed), defaultdict(list)
faults = list(itertools.islice(itertools.cycle(FAULTS), options.faults))
rng.shuffle(faults)
folder = Path(tempfile.mkdtemp(prefix="chaos-"))
print(f"If a run fails, its folder stays in {folder}", flush=True)
model = write_model(folder / "model")
for start in range(0, len(faults), FAULTS_IN_A_RUN):
    (place := folder / f"run-{start}").mkdir()
    share = faults[start : start + FAULTS_IN_A_RUN]
    seconds, end = suffer(place, model, share, rng)
    print(f"faults {start + 1} to {start + len(share)}: {end}", flush=True)
    for fault, each in zip(share, seconds, strict=True):
        times[fault].append(each)
shutil.rmtree(folder)

print(f"\n{'Role':<12}{'Fault':<18}{'Count':>5}{'Median s':>10}{'Longest s':>11}")
for (role, kind), seconds in sorted(times.items()):
    print(f"{role:<12}{kind:<18}{len(seconds):>5}{statistics.median(seconds):>10.1f}{max(seconds):>11.1f}")
