"""One run in real pods, and all that can happen to it on the way. After each, the logs hold every draw once."""

import base64
import json
import os
import shutil
import signal
import subprocess
import time

import grpc
import psutil
import pytest
import redis

from headway_operator.names import ROLE
from tests.support.calls import answers_to_every_call
from tests.support.cluster import CHART, chart_objects, eventually, helm
from tests.support.pod_runs import apply_tiny_run, fetch_and_check
from tests.support.prometheus import ask, prometheus
from tests.support.runs import lines
from tests.support.specs import COIN

pytestmark = pytest.mark.timeout(900)

SLOW_COIN = COIN.replace("    return", "    __import__('time').sleep(0.5)\n    return")
PAUSED_TOO = ("redis", "trainer")
"""The other roles have the trainer's probes."""
UNDER_WAY = 4 * 5
"""The most that admission allows beyond a batch."""


@pytest.fixture(scope="module")
def applied(node):
    apply_tiny_run(node, "live", SLOW_COIN, steps=100_000, checkpoint={"everySteps": 3}, tls=True, stallSeconds=45)
    yield
    node.kubectl("delete", "trainingrun/live")


@pytest.fixture
def run(node, operator_pod, applied, tmp_path):
    goes_on(node)
    yield node
    goes_on(node)
    assert fetch_and_check(node, "live", tmp_path / "out", UNDER_WAY)["step"] > 0


def goes_on(space):
    def saved(status):
        return status.get("lastCheckpoint", {}).get("step", 0)

    before = saved(space.until_phase("live", "Running"))
    return space.until("live", lambda status: status["phase"] == "Running" and saved(status) > before + 3)


def containers(space, role=None):
    pods = space.of_run("pods", "live", role)
    return {each.get("containerID") for pod in pods for each in pod["status"].get("containerStatuses", [])}


def test_rollout_and_reward_scale_up_and_down(run):
    trainer = containers(run, "trainer")
    run.kubectl("scale", "trainingrun/live", "--replicas=2")
    run.edit("live", reward={"replicas": 2})
    run.until("live", lambda status: status["rolloutReplicas"] == 2 and "message" not in status)
    for pod in run.of_run("pods", "live", "rollout"):
        path = f"/api/v1/namespaces/{run.name}/pods/{pod['metadata']['name']}:8080/proxy/metrics"
        eventually(lambda path=path: "headway_rollout_tokens_total 0.0" not in run.kubectl("get", "--raw", path))
    run.kubectl("scale", "trainingrun/live", "--replicas=1")
    run.edit("live", reward={"replicas": 1})
    eventually(lambda: len(run.of_run("pods", "live")) == 5)
    assert containers(run, "trainer") == trainer


def test_async_settings_and_steps_change_with_no_restart(run, tmp_path):
    before = containers(run)
    run.edit("live", steps=200_000, adaptiveAsync={"minAsyncRatio": 0, "maxAsyncRatio": 0})
    run.until("live", lambda status: status["asyncRatio"] == 0)
    goes_on(run)
    goes_on(run)
    fetch_and_check(run, "live", tmp_path / "synchronous", UNDER_WAY)
    assert lines(tmp_path / "synchronous" / "metrics.jsonl")[-1]["version_gap_max"] == 0
    run.edit("live", adaptiveAsync={"minAsyncRatio": 0.5, "maxAsyncRatio": 0.5})
    run.until("live", lambda status: status["asyncRatio"] == 0.5)
    assert containers(run) == before


def test_suspending_saves_the_last_step_and_frees_every_pod(run, tmp_path):
    reached = run.status("live")["step"]
    run.edit("live", suspend=True)
    run.kubectl("wait", "--for=condition=Suspended", "trainingrun/live", "--timeout=120s")
    status = run.status("live")
    eventually(lambda: not run.of_run("pods,deployments", "live"), 10)
    result = fetch_and_check(run, "live", tmp_path / "suspended", UNDER_WAY)
    assert result["outcome"] == "stopped"
    assert result["step"] == status["step"] == status["lastCheckpoint"]["step"] >= reached
    run.edit("live", suspend=False)


def test_an_operator_restart_and_a_helm_upgrade_disturb_no_pod(run, chart, operator_pod, tmp_path):
    """Also pitfall 48."""
    before = containers(run)
    operator_pod(0)
    operator_pod(1)
    assert chart.attempt("exec", "deployment/headway-operator", "--", "whoami").stderr.count("cannot find name") == 1
    goes_on(run)

    newer = shutil.copytree(CHART, tmp_path / "chart")
    definition = newer / "files" / "crd.yaml"
    definition.write_text(definition.read_text().replace("- trun\n", "- trun\n    - newer\n"))
    upgrade = ["upgrade", "headway", newer, "--namespace=headway", "--reuse-values", "--force-conflicts", "--wait"]
    helm(*upgrade, "--set=runImage=localhost/headway:newer")
    try:
        assert "newer" in chart.get("crd", "trainingruns.headway.dev")["spec"]["names"]["shortNames"]
        assert goes_on(run)["image"] == "localhost/headway:test"
        assert containers(run) == before
    finally:
        helm(*upgrade[:2], CHART, *upgrade[3:], "--set=runImage=")


@pytest.mark.parametrize("role", ["controller", "redis", "reward", "rollout", "trainer"])
def test_the_run_goes_on_after_a_pod_is_killed_deleted_or_paused(run, role):
    """Pitfall 44. With `-s`, it shows the times."""
    # The kubelet would delay a pod's second restart, so each signal goes to a new one.
    for fault in ("SIGKILL", "deleted", "SIGSTOP") if role in PAUSED_TOO else ("SIGKILL", "deleted"):
        (container,), began = containers(run, role), time.monotonic()
        if fault == "deleted":
            run.kubectl("delete", "pods", f"--selector=headway.dev/run=live,headway.dev/role={role}")
        else:
            tasks = subprocess.check_output(["ctr", "--namespace=k8s.io", "tasks", "list"], text=True).splitlines()
            (pid,) = (int(task.split()[1]) for task in tasks if task.split()[0] == container.partition("://")[2])
            name = run.of_run("pods", "live", role)[0]["metadata"]["name"]
            os.kill(pid, signal.Signals[fault])
            eventually(lambda pid=pid: not psutil.pid_exists(pid))
            status = run.until("live", lambda status, name=name: status.get("lastRestart", "").startswith(name))
            assert "status 137" in status["lastRestart"]
        goes_on(run)
        print(f"\n{role}, {fault}: two more checkpoints after {time.monotonic() - began:.0f} s")


def test_only_the_runs_secret_over_tls_gets_in_and_a_deleted_secret_is_made_again(run):
    def the_secret():
        (found,) = run.of_run("secrets", "live")
        return found["metadata"]["name"], {key: base64.b64decode(value) for key, value in found["data"].items()}

    name, keys = the_secret()
    secret, authority = keys["secret"].decode(), keys["ca.crt"]
    addresses = {pod["metadata"]["labels"][ROLE]: pod["status"]["podIP"] for pod in run.of_run("pods", "live")}

    def client(password, **options):
        return redis.Redis(addresses["redis"], password=password, protocol=2, retry=None, socket_timeout=10, **options)

    over_tls = {"ssl": True, "ssl_ca_data": authority.decode(), "ssl_check_hostname": False}
    for role in ("controller", "trainer"):
        address = f"{addresses[role]}:50051"
        assert answers_to_every_call(address, secret) == {grpc.StatusCode.UNAVAILABLE}
        for other in (None, secret[::-1]):
            assert answers_to_every_call(address, other, authority) == {grpc.StatusCode.UNAUTHENTICATED}
    for refused in (client(None, **over_tls), client(secret[::-1], **over_tls), client(secret)):
        with pytest.raises(redis.ConnectionError):
            refused.dbsize()
    logs = run.kubectl("logs", "--selector=headway.dev/run=live", "--tail=-1")
    assert secret not in logs + run.kubectl("get", "trainingruns,pods,configmaps,events", "--output=json")
    assert client(secret, **over_tls).flushall()

    run.kubectl("delete", "secret", name)
    run.kubectl("delete", "pods", "--selector=headway.dev/run=live,headway.dev/role=reward")
    eventually(lambda: run.of_run("secrets", "live"))
    assert the_secret()[1]["secret"] == keys["secret"]


def test_a_new_trainer_template_never_gives_two_trainers(run):
    """Pitfalls 45 and 47."""
    before, changed = containers(run, "trainer"), {"metadata": {"annotations": {"changed": "yes"}}}
    run.edit("live", trainer={"podTemplate": changed})
    while not (now := containers(run, "trainer") - {None}) or now == before:
        pods = run.of_run("pods", "live", "trainer")
        assert sum(pod["status"]["phase"] in ("Pending", "Running") for pod in pods) <= 1
    assert not now & before
    goes_on(run)
    kind, size = run.kubectl("exec", "deployment/live-trainer", "--", "df", "--output=fstype,size", "/dev/shm").split()[
        2:
    ]
    assert kind == "tmpfs" and int(size) > 1 << 20


def test_every_query_of_the_dashboards_returns_data(run, tmp_path):
    (shipped,) = (each for each in chart_objects() if each["kind"] == "ConfigMap")
    boards = [json.loads(text) for text in shipped["data"].values()]
    queries = [target["expr"] for board in boards for panel in board["panels"] for target in panel["targets"]]
    for board in boards:
        choices = [each["query"] for each in board["templating"]["list"] if each["type"] == "query"]
        queries += [
            f"count by ({label[:-1]}) ({series})"
            for series, label in (each.removeprefix("label_values(").split(", ") for each in choices)
        ]
    for name, value in {"$namespace": run.name, "$run": "live", "$window": "1m"}.items():
        queries = [query.replace(name, value) for query in queries]
    queries = [query for query in queries if "headway_gpu_" not in query]  # The node has none.
    assert len(boards) == 2 and len(queries) > 40

    with prometheus(tmp_path):
        deadline = time.monotonic() + 90
        while queries := [query for query in queries if not any(each["value"][1] != "NaN" for each in ask(query))]:
            assert time.monotonic() < deadline, queries
            time.sleep(2)
        parts = ask("headway_staleness - ignoring (part) sum without (part) (headway_staleness_part)")
        assert any(abs(float(each["value"][1])) < 1e-9 for each in parts if each["metric"]["role"] == "controller")
        assert not ask("ALERTS")
