"""Runs of a tiny model in real pods."""

import json

from tests.support.cluster import document
from tests.support.runs import assert_each_step_and_draw_once, headway
from tests.support.specs import COIN

ROWS = "".join(json.dumps({"prompt": f"What is {n} + 1?", "answer": n + 1}) + "\n" for n in range(20))
ONE_THREAD = {"resources": {"requests": {"cpu": "100m"}}}
IN_PODS = {
    "model": {"name": "/models/tiny"},
    "trainer": ONE_THREAD,
    "rollout": ONE_THREAD,
    "podTemplate": {
        "spec": {
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}],
            "containers": [{"name": "main", "volumeMounts": [{"name": "models", "mountPath": "/models"}]}],
        }
    },
}


def apply_tiny_run(space, name, rewards=COIN, **settings):
    files = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": f"{name}-files"}}
    spec = IN_PODS | {
        "files": {"configMaps": [f"{name}-files"]},
        "data": {"train": "data.jsonl"},
        "reward": {"functions": [{"python": "rewards.py:coin"}]},
        "algorithm": {"groupSize": 4, "promptsPerStep": 4, "learningRate": 1e-3},
        "sampling": {"maxTokens": 8},
    }
    space.apply(files | {"data": {"data.jsonl": ROWS, "rewards.py": rewards}}, document(name, **spec | settings))


def fetch_and_check(space, name, output, under_way=0):
    """Return the result."""
    done = headway("fetch", name, "--namespace", space.name, "--output", output)
    assert done.returncode == 0, done.stderr
    result = json.loads((output / "result.json").read_text())
    assert_each_step_and_draw_once(output, result["step"], under_way=under_way)
    return result
