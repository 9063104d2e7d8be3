import json
import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from headway.spec.load import spec_of
from headway.spec.models import TrainingRun
from headway_operator.keys import RunKeys
from headway_operator.merge import merge
from headway_operator.names import RunRef
from headway_operator.reader import reader_pod, trainers_template
from headway_operator.render import Callers, render
from tests.support.specs import make_spec

RUN = RunRef("team", "sums", "0123456789abcdef")
RUN_KEYS = RunKeys.of(b"the operator's key", RUN)


def objects(**settings):
    return {
        (each["kind"], each["metadata"]["name"]): each
        for each in render(RUN, make_spec(**settings), "i", 1, Callers("ops", "monitoring"), RUN_KEYS)
    }


def templates(**settings):
    found = objects(**settings).items()
    return {
        name.removeprefix("sums-"): each["spec"]["template"] for (kind, name), each in found if kind == "Deployment"
    }


def variables(template):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in template["spec"]["containers"][0]["env"]}


def test_live_settings_and_replicas_change_no_pod_and_other_settings_do():
    live = {"steps": 5, "adaptiveAsync": {"maxVersionGap": 2}, "rollout": {"replicas": 3}, "deadlineSeconds": 9}
    assert templates(**live) == templates()
    changed = templates(sampling={"maxTokens": 7})
    assert [role for role, template in templates().items() if template == changed[role]] == ["redis"]


def test_the_pods_run_file_is_a_valid_one_and_holds_no_password():
    settings = {"redis": {"url": "redis://:pa$(HOME)ss@host"}, "algorithm": {"learningRate": 3e-5}, "steps": 7}
    text = objects(**settings)["ConfigMap", "sums-run"]["data"]["run.yaml"]
    assert TrainingRun.model_validate(yaml.safe_load(text)).spec == make_spec(**settings | {"redis": {}})
    assert "redis" not in templates(**settings)
    assert variables(templates(**settings)["reward"])["HEADWAY_REDIS"] == "redis://:pa$$(HOME)ss@host"


def test_a_field_that_a_newer_crd_fills_in_is_passed_over_and_no_default_reaches_an_older_image():
    stored = make_spec().model_dump(exclude_none=True)
    stored["algorithm"]["newer"] = stored["reward"]["functions"][0]["newer"] = 1
    assert spec_of({"metadata": {"name": "sums"}, "spec": stored}) == make_spec()
    given = yaml.safe_load(objects()["ConfigMap", "sums-run"]["data"]["run.yaml"])["spec"]
    assert set(given) == {"model", "data", "reward", "steps"}


def test_every_way_into_a_runs_pods_names_who_may_take_it():
    policy = objects()["NetworkPolicy", "sums-run"]["spec"]
    assert all(rule["from"] for rule in policy["ingress"])
    for template in templates().values():
        assert policy["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()


def test_templates_merge_in_order_and_cannot_change_the_labels_that_select_a_pod():
    def template(value, **more):
        main = {"name": "main", "env": [{"name": "HOME", "value": value}]}
        return {"spec": {"containers": [main], "tolerations": [{"key": value}]}, **more}

    stolen = {"labels": {"headway.dev/run-uid": "another", "team": "a"}}
    made = templates(podTemplate=template("all"), trainer={"podTemplate": template("own", metadata=stolen)})
    assert [variables(made[role])["HOME"] for role in ("trainer", "reward")] == ["own", "all"]
    assert made["trainer"]["spec"]["tolerations"] == [{"key": "all"}, {"key": "own"}]
    assert made["trainer"]["spec"]["containers"][0]["command"] == ["headway", "service", "trainer"]
    labels = made["trainer"]["metadata"]["labels"]
    assert (labels["headway.dev/run-uid"], labels["team"]) == (RUN.uid, "a")


def test_a_volume_is_replaced_whole_and_null_removes_a_key():
    patch = {"spec": {"volumes": [{"name": "tmp", "ephemeral": {}}], "securityContext": {"runAsUser": None}}}
    pod = templates(podTemplate=patch)["reward"]["spec"]
    assert {"name": "tmp", "ephemeral": {}} in pod["volumes"] and "runAsUser" not in pod["securityContext"]


def test_pods_with_a_model_get_the_cache_shared_memory_and_threads_for_their_cores():
    """Pitfall 45."""
    gpu = {"resources": {"limits": {"nvidia.com/gpu": 1}, "requests": {"cpu": 4}}}
    made = templates(trainer=gpu, modelCache={"claimName": "models"})
    for role in ("trainer", "rollout"):
        assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in made[role]["spec"]["volumes"]
        assert {"name": "model-cache", "persistentVolumeClaim": {"claimName": "models"}} in made[role]["spec"][
            "volumes"
        ]
    assert variables(made["trainer"])["OMP_NUM_THREADS"] == {"resourceFieldRef": {"resource": "requests.cpu"}}
    assert "OMP_NUM_THREADS" not in variables(made["rollout"])


def test_the_reader_has_the_trainers_keys_and_not_its_gpu():
    main = {"name": "main", "envFrom": [{"secretRef": {"name": "s3"}}], "resources": {"limits": {"gpu": 1}}}
    template = {"spec": {"containers": [main, {"name": "sidecar"}], "nodeSelector": {"gpu": "yes"}}}
    pod = reader_pod("sums-fetch", None, trainers_template(make_spec(trainer={"podTemplate": template}), "i"))["spec"]
    (container,) = pod["containers"]
    assert container["envFrom"] == main["envFrom"]
    assert "gpu" not in container["resources"]["limits"] and "nodeSelector" not in pod


NAMES = st.from_regex(r"[a-z0-9]([a-z0-9]|[-.][a-z0-9]){0,31}", fullmatch=True)


@given(st.sets(NAMES, min_size=2), st.integers(0, 40))
def test_any_names_give_valid_and_distinct_services(names, padding):
    """Pitfall 46."""
    services = {RunRef("team", "x" * padding + name, "uid").child("controller") for name in names}
    assert len(services) == len(names)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,46}", name) for name in services)


KEYS = st.sampled_from(["spec", "containers", "env", "name", "volumes", "metadata", "labels"])
ANYTHING = st.recursive(st.none() | st.integers() | KEYS, lambda part: st.lists(part) | st.dictionaries(KEYS, part))


@given(st.dictionaries(KEYS, ANYTHING))
def test_a_template_of_any_shape_is_rendered_for_the_api_server_to_judge(patch):
    before = repr(patch)
    assert templates(podTemplate=patch)["trainer"]["metadata"]["labels"]["headway.dev/role"] == "trainer"
    assert merge({}, patch).keys() <= patch.keys() and repr(patch) == before


def test_the_operator_and_the_cluster_verbs_load_no_torch():
    program = "import sys, headway_operator.main, headway.cli.submit, headway.cli.fetch; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_secret_reaches_pods_only_by_reference_and_the_private_key_only_servers():
    made = objects(tls=True)
    secret = made.pop(("Secret", RUN_KEYS.name))["stringData"]
    assert not any(value in json.dumps(list(made.values())) for value in secret.values())
    for role, template in templates(tls=True).items():
        assert variables(template)["HEADWAY_SECRET"]["secretKeyRef"]["name"] == RUN_KEYS.name
        (items,) = (each["secret"]["items"] for each in template["spec"]["volumes"] if each["name"] == "tls")
        assert ("tls.key" in [item["key"] for item in items]) == (role in ("controller", "trainer", "redis"))


@pytest.mark.parametrize(("storage", "place"), [({}, "/origin/old"), ({"claimName": "kept"}, "/storage/old")])
def test_a_run_starts_from_a_claim_with_one_setting(storage, place):
    settings = {"startFrom": "pvc://kept/old", "storage": storage}
    assert (
        yaml.safe_load(objects(**settings)["ConfigMap", "sums-run"]["data"]["run.yaml"])["spec"]["startFrom"] == place
    )
    pod = templates(**settings)["trainer"]["spec"]
    (volume,) = (each for each in pod["volumes"] if each.get("persistentVolumeClaim", {}).get("claimName") == "kept")
    assert {"name": volume["name"], "mountPath": place.removesuffix("/old")} in pod["containers"][0]["volumeMounts"]
