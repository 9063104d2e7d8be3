"""The operator against the API server and its controllers. No pod runs."""

import subprocess
import time

import pytest
import yaml

from tests.support.cluster import CHART, ROOT, Namespace, condition, eventually, helm, parked

KINDS = "deployments,services,configmaps,networkpolicies,persistentvolumeclaims"
OBJECTS = 11


def wait_for_objects(space, name):
    return eventually(lambda: len(found := space.of_run(KINDS, name)) == OBJECTS and found, 90)


def test_a_run_gets_its_objects_and_drift_is_repaired_and_then_nothing_is_written(space, operator_process):
    with operator_process("--sweep-seconds=3") as operator:
        space.apply(parked("run", trainer={"resources": {"requests": {"cpu": 0.5}}}))
        wait_for_objects(space, "run")
        # The namespace enforces the restricted standard, so these would not exist otherwise.
        pods = eventually(lambda: len(found := space.of_run("pods", "run")) == 5 and found)
        assert not any("kube-api-access" in volume["name"] for pod in pods for volume in pod["spec"]["volumes"])

        space.kubectl("delete", "service/run-controller", "networkpolicy/run-run")
        space.kubectl("scale", "deployment/run-trainer", "--replicas=2")
        space.kubectl("patch", "configmap/run-run", '--patch={"data": {"run.yaml": "spoilt"}}')
        space.kubectl("label", "deployment/run-reward", "headway.dev/run-uid-")
        space.kubectl("scale", "trainingrun/run", "--replicas=3")
        wait_for_objects(space, "run")
        eventually(lambda: space.get("deployment", "run-trainer")["spec"]["replicas"] == 1)
        eventually(lambda: space.get("deployment", "run-rollout")["spec"]["replicas"] == 3)
        eventually(lambda: "steps: 9" in space.get("configmap", "run-run")["data"]["run.yaml"])
        eventually(lambda: "headway.dev/run-uid" in space.get("deployment", "run-reward")["metadata"]["labels"])
        space.until("run", lambda status: condition(status, "Running")["reason"] == "Unschedulable")

        time.sleep(5)
        writes, reads = operator.api.writes, operator.api.requests["GET"]
        time.sleep(12)
        assert operator.api.writes == writes and operator.api.requests["GET"] > reads


@pytest.mark.parametrize("delete_with_run", [False, True])
def test_with_the_operator_gone_a_run_is_still_deleted_and_keeps_its_claim(space, operator_process, delete_with_run):
    """Pitfall 40."""
    with operator_process():
        space.apply(parked("run", storage={"storageClassName": "none", "deleteWithRun": delete_with_run}))
        wait_for_objects(space, "run")
    space.kubectl("delete", "trainingrun/run", "--timeout=30s")
    left = [] if delete_with_run else ["PersistentVolumeClaim"]
    eventually(lambda: [each["kind"] for each in space.of_run(KINDS, "run")] == left)


def test_with_the_operator_gone_a_namespace_is_still_deleted(space, operator_process):
    """Pitfall 40."""
    with operator_process():
        space.apply(parked("run"))
        wait_for_objects(space, "run")
    space.kubectl("delete", "namespace", space.name, "--timeout=180s")


def test_odd_names_get_distinct_objects_or_are_refused(space, operator_process):
    """Pitfall 46."""
    names = ["a" * 63, "a" * 62 + "b", "7b", "qwen2.5", "qwen2-5"]
    with operator_process():
        space.apply(*map(parked, names))
        for name in names:
            wait_for_objects(space, name)
            eventually(lambda name=name: len(space.of_run("pods", name)) == 5 and space.events(name))
    assert "63 characters at most" in space.attempt("apply", "--filename=-", body=parked("a" * 64)).stderr


def test_a_broken_run_says_why_and_holds_up_no_other(space, operator_process):
    def template(**pod):
        return {"podTemplate": {"spec": pod}}

    broken = {
        "typo": (template(nodeSelektor={"a": "b"}), "ObjectRefused", "nodeSelektor"),
        "shape": (template(containers="main"), "ObjectRefused", "containers"),
        "host": (template(hostNetwork=True), "PodRefused", "violates PodSecurity"),
        "greedy": ({"resources": {"limits": {"example.com/gpu": 2}}}, "PodRefused", "exceeded quota"),
        "taken": ({}, "ObjectRefused", "taken-run: it exists already"),
    }
    space.kubectl("create", "quota", "gpus", "--hard=requests.example.com/gpu=1")
    space.kubectl("create", "configmap", "taken-run", "--from-literal=mine=1")
    with operator_process():
        space.apply(*(parked(name, trainer=trainer) for name, (trainer, _, _) in broken.items()), parked("sound"))
        wait_for_objects(space, "sound")
        for name, (_, reason, words) in broken.items():
            status = space.until(name, lambda status, words=words: words in status.get("message", ""), 90)
            assert (status["phase"], condition(status, "Ready")["reason"]) == ("Pending", reason)
            eventually(lambda name=name, reason=reason: reason in space.events(name), 10)
        assert space.get("configmap", "taken-run")["data"] == {"mine": "1"}
        assert not space.of_run("deployments", "typo")

        space.edit("typo", trainer={"podTemplate": None})
        wait_for_objects(space, "typo")
        space.until("typo", lambda status: condition(status, "Applied")["status"] == "True")


def test_a_run_that_cannot_be_scheduled_fails_in_time_and_starts_again_when_edited(space, operator_process):
    """Pitfall 43."""
    with operator_process():
        space.apply(parked("run", startupSeconds=15))
        wait_for_objects(space, "run")
        assert space.until_phase("run", "Failed")["failure"]["reason"] == "Unschedulable"
        eventually(lambda: not space.of_run("deployments,pods", "run"))

        space.edit("run", startupSeconds=1000)
        assert space.until_phase("run", "Pending")["attempt"] == 2
        wait_for_objects(space, "run")
        space.edit("run", deadlineSeconds=1, ttlSecondsAfterFinished=5)
        assert space.until_phase("run", "Failed")["failure"]["reason"] == "DeadlineExceeded"
        eventually(lambda: not space.get("trainingrun", "run"), 60)
        assert space.of_run("persistentvolumeclaims", "run")


def test_with_silent_watches_runs_are_still_served_and_the_liveness_probe_fails(space, operator_process):
    """Pitfall 39."""
    with operator_process("--sweep-seconds=2") as operator:
        space.apply(parked("earlier"))
        wait_for_objects(space, "earlier")
        assert operator.probe("healthz")
        operator.api.silent_watches = True
        space.apply(parked("run"))
        wait_for_objects(space, "run")
        space.kubectl("delete", "deployment/run-trainer")
        wait_for_objects(space, "run")
        eventually(lambda: not operator.probe("healthz"), 60)


def test_the_operator_rides_out_an_overloaded_api_server(space, operator_process):
    """Pitfall 39."""
    with operator_process("--sweep-seconds=2") as operator:
        operator.api.overloaded = True
        space.apply(parked("later"))
        eventually(lambda: not operator.probe("healthz"), 60)
        operator.api.overloaded = False
        wait_for_objects(space, "later")
        eventually(lambda: operator.probe("healthz"), 60)


def test_the_operator_can_be_held_to_one_namespace(space, operator_process):
    settings = ["image.repository=absent", "crd.install=false", f"watchNamespace={space.name}"]
    helm("install", "held", CHART, f"--namespace={space.name}", *(f"--set={each}" for each in settings))
    try:
        account = f"--as=system:serviceaccount:{space.name}:held-operator"
        assert Namespace("default").attempt("auth", "can-i", "list", "pods", account).stdout == "no\n"
        for verb, resource in [("get", "secrets"), ("create", "pods"), ("delete", "persistentvolumeclaims")]:
            assert space.attempt("auth", "can-i", verb, resource, account).stdout == "no\n"
        with operator_process(f"--watch-namespace={space.name}", account=(space, "held-operator")):
            space.apply(parked("run"))
            wait_for_objects(space, "run")
    finally:
        helm("uninstall", "held", f"--namespace={space.name}")


def test_the_manifests_are_the_charts_and_the_api_server_takes_them(chart):
    generated = subprocess.check_output([ROOT / "scripts" / "manifests.sh"], text=True)
    stored = (ROOT / "manifests" / "operator.yaml").read_text()
    assert list(yaml.safe_load_all(stored)) == list(yaml.safe_load_all(generated)), "run scripts/manifests.sh"
    applied = chart.kubectl(
        "apply", "--server-side", "--force-conflicts", "--dry-run=server", "--kustomize", ROOT / "manifests"
    )
    assert "deployment.apps/headway-operator" in applied


def test_the_values_schema_refuses_a_misspelt_value():
    command = ["helm", "template", CHART, "--set=image.repository=x", "--set=watchNamspace=a"]
    assert "watchNamspace" in subprocess.run(command, capture_output=True, text=True).stderr
