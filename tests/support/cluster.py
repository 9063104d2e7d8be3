"""Driving the test cluster as a user does."""

import json
import subprocess
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "headway"
IMAGE = "localhost/headway:test"
NODE_IP = "10.244.0.1"
"""Where pods reach the servers that a test starts."""


def helm(*arguments):
    return subprocess.run(["helm", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def chart_objects(*settings):
    options = [f"--set={each}" for each in ("image.repository=localhost/headway", "image.tag=test", *settings)]
    text = helm("template", "headway", CHART, "--namespace=headway", "--kube-version=1.34.0", *options)
    return [each for each in yaml.safe_load_all(text) if each]


def eventually(look, seconds=240):
    """What `look` returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.5)
    return found


def document(name, **spec):
    required = {
        "model": {"name": "m"},
        "data": {"train": "/d"},
        "reward": {"functions": [{"name": "math"}]},
        "steps": 9,
    }
    head = {"apiVersion": "headway.dev/v1alpha1", "kind": "TrainingRun", "metadata": {"name": name}}
    return head | {"spec": required | spec}


def parked(name, **spec):
    """A run whose pods no node takes, and whose claim gets no volume."""
    nowhere = {"podTemplate": {"spec": {"nodeSelector": {"no": "such-node"}}}, "storage": {"storageClassName": "none"}}
    return document(name, **nowhere | spec)


class Namespace:
    def __init__(self, name):
        self.name = name

    def attempt(self, *arguments, body=None):
        command = ["kubectl", f"--namespace={self.name}", *map(str, arguments)]
        return subprocess.run(command, input=json.dumps(body) if body else "", capture_output=True, text=True)

    def kubectl(self, *arguments, body=None):
        done = self.attempt(*arguments, body=body)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self):
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted")
        return self

    def apply(self, *bodies):
        self.kubectl("apply", "--filename=-", body={"apiVersion": "v1", "kind": "List", "items": bodies})

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "--output=json") or "null")

    def of_run(self, kind, run, role=None):
        selector = f"headway.dev/run={run}" + (f",headway.dev/role={role}" if role else "")
        return json.loads(self.kubectl("get", kind, f"--selector={selector}", "--output=json"))["items"]

    def edit(self, run, **spec):
        self.kubectl("patch", "trainingrun", run, "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    def status(self, run):
        """Empty until the operator has seen the latest spec."""
        body = self.get("trainingrun", run)
        status = body.get("status", {})
        return status if status.get("observedGeneration") == body["metadata"]["generation"] else {}

    def until(self, run, holds, seconds=240):
        deadline = time.monotonic() + seconds
        while not ((status := self.status(run)) and holds(status)):
            assert status.get("phase") != "Failed" and time.monotonic() < deadline, yaml.safe_dump(status)
            time.sleep(0.5)
        return status

    def until_phase(self, run, phase):
        return self.until(run, lambda status: status["phase"] == phase)

    def events(self, run):
        found = self.kubectl("get", "events", f"--field-selector=involvedObject.name={run}", "--output=json")
        events = sorted(json.loads(found)["items"], key=lambda each: int(each["metadata"]["resourceVersion"]))
        return [each["reason"] for each in events]


def condition(status, name):
    return next(each for each in status["conditions"] if each["type"] == name)
