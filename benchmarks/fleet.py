"""How quickly the operator serves many runs at once, and in how much memory.

It needs a test cluster with no node, which it fills with objects:

    scripts/cluster.sh up --no-node
    scripts/cluster.sh exec .venv/bin/python -m benchmarks.fleet 200
    scripts/cluster.sh down
"""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
KINDS = ("deployments", "services", "configmaps", "networkpolicies", "persistentvolumeclaims")
OBJECTS_OF_A_RUN = 11
QUIET_SECONDS = 130
"""Longer than the operator's sweep period."""


def kubectl(*arguments: str, body: str = "") -> str:
    return subprocess.run(["kubectl", *arguments], input=body, stdout=subprocess.PIPE, text=True, check=True).stdout


def applies() -> int:
    """Of objects and statuses, as the API server counts them. Only the operator applies anything here."""
    lines = re.findall(
        r'^apiserver_request_total\{.*verb="APPLY".*\} (\d+)$', kubectl("get", "--raw", "/metrics"), re.M
    )
    return sum(map(int, lines))


def deployments() -> int:
    page = json.loads(kubectl("get", "--raw", "/apis/apps/v1/namespaces/default/deployments?limit=1"))
    return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


@contextmanager
def operator() -> Iterator[psutil.Process]:
    command = [sys.executable, "-m", "headway", "operator", "--image=localhost/headway:test", "--namespace=default"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            time.sleep(8)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def peak_megabytes(process: psutil.Process) -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return round(int(kilobytes) * 1024 / 1e6)


def wait_until_quiet() -> None:
    before = -1
    while before != (before := applies()):
        time.sleep(20)


def main(count: int) -> None:
    if socket.gethostname() != "test-node":
        sys.exit(__doc__)
    kubectl("apply", "--server-side", "--filename", str(ROOT / "manifests" / "crd.yaml"))
    spec = {"model": {"name": "m"}, "data": {"train": "/d"}, "reward": {"functions": [{"name": "math"}]}, "steps": 9}
    head = {"apiVersion": "headway.dev/v1alpha1", "kind": "TrainingRun", "spec": spec}
    runs = "\n".join(json.dumps(head | {"metadata": {"name": f"run-{number}"}}) for number in range(count))
    with operator() as process:
        began, used = time.monotonic(), sum(process.cpu_times()[:2])
        kubectl("create", "--filename=-", body=runs)
        while deployments() < 5 * count:  # They are the last objects of a run.
            time.sleep(0.5)
        seconds, used = time.monotonic() - began, sum(process.cpu_times()[:2]) - used
        made = kubectl("get", ",".join(KINDS), "--selector=headway.dev/run", "--output=name").split()
        print(f"{len(made)} of {OBJECTS_OF_A_RUN * count} objects in {seconds:.1f} s; the operator's CPU: {used:.1f} s")
        while len(kubectl("get", "pods", "--no-headers").splitlines()) < 5 * count:
            time.sleep(10)
        wait_until_quiet()
        before = applies()
        time.sleep(QUIET_SECONDS)
        print(f"{applies() - before} writes in {QUIET_SECONDS} quiet seconds; at most {peak_megabytes(process)} MB")
    with operator() as process:
        wait_until_quiet()
        print(f"after a restart among those runs, at most {peak_megabytes(process)} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]))
