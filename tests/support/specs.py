"""Run files for tests."""

import json

import yaml

from headway.runtime.rpc import Access
from headway.runtime.service import Service
from headway.spec.models import Spec

COIN = """
import zlib

def coin(completion_ids, **columns):
    return [float(zlib.crc32(repr(ids).encode()) & 1) for ids in completion_ids]
"""
# Scores nothing once the run has reached the step in the file `hold_at`, so a test can act on a run that is under way.
GATED = (
    COIN
    + """
import pathlib, time
free, here = coin, pathlib.Path(__file__).parent

def coin(**arguments):
    def steps():
        return (here / "out" / "metrics.jsonl").read_text().count("\\n")

    while steps() >= int((here / "hold_at").read_text() or 0):
        time.sleep(0.02)
    return free(**arguments)
"""
)
ACCESS = Access("the secret of this test")
SYNCHRONOUS = {"minAsyncRatio": 0, "maxAsyncRatio": 0}


def make_spec(**settings):
    required = {"model": {"name": "m"}, "data": {"train": "d"}, "reward": {"functions": [{"name": "math"}]}}
    return Spec.model_validate(required | {"steps": 1000} | settings)


def make_service(output, run_id="this", **settings):
    return Service("trainer", make_spec(**settings), run_id, ACCESS, str(output), "", "", "")


def write_run(folder, model, rows=None, rewards=COIN, **settings):
    rows = rows or [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(20)]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(rewards)
    spec = {
        "model": {"name": str(model)},
        "data": {"train": "data.jsonl"},
        "reward": {"functions": [{"python": "rewards.py:coin"}]},
        "algorithm": {"groupSize": 4, "promptsPerStep": 4, "learningRate": 1e-3},
        "sampling": {"maxTokens": 8},
        "steps": 4,
    }
    document = {"apiVersion": "headway.dev/v1alpha1", "kind": "TrainingRun", "metadata": {"name": "test"}}
    (folder / "run.yaml").write_text(yaml.safe_dump(document | {"spec": spec | settings}))
    return folder / "run.yaml"
