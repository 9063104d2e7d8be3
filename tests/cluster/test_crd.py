"""What the API server takes and refuses, with no operator."""

import json

import pytest
import yaml
from pydantic import ValidationError

from headway.spec.models import Spec
from headway.spec.schema import keys_of
from headway_operator.status import Status
from tests.support.cluster import ROOT, Namespace, document, eventually, parked

DEFAULT = Namespace("default")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"stpes": 3}, 'unknown field "spec.stpes"'),
        ({"steps": 0}, "spec.steps"),
        ({"algorithm": {"promptsPerStep": 65537}}, "less than or equal to 65536"),
        ({"model": {}}, "spec.model.name: Required"),
        ({"adaptiveAsync": {"minAsyncRatio": 1}}, "minAsyncRatio is above maxAsyncRatio"),
        ({"algorithm": {"correction": {"high": 1}}}, "greater than 1"),
        ({"sampling": {"topP": 0.9}}, "importance ratios would be wrong"),
        ({"reward": {"functions": [{"weight": 2}]}}, "give `name` for a built-in reward"),
        ({"reward": {"functions": [{"python": "/rewards.py"}]}}, "FILE.py:function"),
        ({"storage": {"url": "s3://bucket/run", "claimName": "mine"}}, "not both"),
        ({"storage": {"claimName": "mine", "deleteWithRun": True}}, "only to a claim that the operator makes"),
        ({"storage": {"url": "s3://key:secret@bucket/run"}}, "spec.storage.url"),
        ({"redis": {"url": "redis://mine", "urlSecret": {"name": "a", "key": "b"}}}, "not both"),
        ({"trainer": {"resources": {"limits": {"memory": "8 GB"}}}}, "limits.memory"),
    ],
)
def test_the_api_server_and_the_command_line_refuse_the_same_files(spec, words):
    run = document("bad", **spec)
    assert words in DEFAULT.attempt("apply", "--dry-run=server", "--filename=-", body=run).stderr
    with pytest.raises(ValidationError):
        Spec.model_validate(run["spec"])


def test_a_file_that_names_local_files_is_sent_to_submit():
    refusal = DEFAULT.attempt("apply", "--dry-run=server", "--filename", ROOT / "examples/sums/run.yaml").stderr
    assert refusal.count("use `headway submit`") == 2


@pytest.mark.parametrize("sample", sorted((ROOT / "manifests" / "samples").iterdir()), ids=lambda path: path.stem)
def test_each_sample_is_taken_and_gets_the_command_lines_defaults(sample):
    *_, given = yaml.safe_load_all(sample.read_text())
    stored = json.loads(DEFAULT.kubectl("apply", "--dry-run=server", "--output=json", "--filename", sample))
    spec = stored.get("items", [stored])[-1]["spec"]
    assert Spec.model_validate(spec) == Spec.model_validate(given["spec"])
    assert spec["adaptiveAsync"]["targetStaleness"] == 0.15 and spec["rollout"]["replicas"] >= 1


def test_what_a_checkpoint_depends_on_cannot_change(space):
    space.apply(parked("run", suspend=True))
    for path, spec in {
        "spec.seed": {"seed": 1},
        "spec.data": {"data": {"train": "/other"}},
        "spec.algorithm": {"algorithm": {"learningRate": 0.5}},
        "spec.model.name": {"model": {"name": "other"}},
        "spec.model.revision": {"model": {"revision": "v2"}},
        "spec.storage.size": {"storage": {"size": "1Gi"}},
        "spec.storage.claimName": {"storage": {"claimName": "other"}},
    }.items():
        refusal = space.attempt("patch", "trainingrun", "run", "--type=merge", "-p", json.dumps({"spec": spec})).stderr
        assert f"{path}: " in refusal and "cannot change" in refusal
    added = json.dumps({"spec": {"startFrom": "s3://bucket/other"}})
    assert "can only be removed" in space.attempt("patch", "trainingrun", "run", "--type=merge", "-p", added).stderr
    space.apply(parked("second", suspend=True, startFrom="pvc://claim/run"))
    space.edit("second", startFrom=None)
    space.edit(
        "run",
        steps=20,
        data={"train": "/d?signature=new"},
        model={"precision": "float32"},
        storage={"deleteWithRun": True},
    )


def test_every_status_field_reads_back_and_shows_in_its_column(space, operator_process):
    """Pitfall 41."""
    when = "2030-01-02T03:04:05Z"
    condition = {"type": "Ready", "status": "True", "reason": "R", "message": "m", "observedGeneration": 1}
    status = {
        **{"phase": "Running", "message": "m", "observedGeneration": 1, "attempt": 2, "image": "i", "step": 7},
        **{"reward": 0.25, "staleness": 0.125, "asyncRatio": 0.5, "lastRestart": "r", "claimName": "c"},
        **{"startTime": when, "completionTime": when, "rolloutReplicas": 3, "rolloutSelector": "a=b"},
        "conditions": [condition | {"lastTransitionTime": when}],
        "lastCheckpoint": {"step": 5, "path": "p"},
        "failure": {"reason": "R", "cause": "c", "specDigest": "d"},
        "defaultImage": "d",
        "notice": "n",
        "podContract": 2,
    }
    assert set(status) == set(keys_of(Status))
    space.apply(parked("run"))
    written = json.dumps({"status": Status.model_validate(status).model_dump(mode="json")})
    space.kubectl("patch", "trainingrun", "run", "--subresource=status", "--type=merge", "-p", written)
    assert space.get("trainingrun", "run")["status"] == status
    head, row = space.kubectl("get", "trainingruns").splitlines()
    assert head.split() == ["NAME", "PHASE", "STEP", "REWARD", "STALENESS", "ASYNC", "RATIO", "AGE"]
    assert row.split()[:-1] == ["run", "Running", "7", "0.25", "0.125", "0.5"]


def test_kubectl_explains_a_field():
    explained = eventually(lambda: DEFAULT.attempt("explain", "trainingrun.spec.adaptiveAsync.maxVersionGap").stdout)
    assert "No token is trained on more than" in explained


def test_a_run_takes_the_right_to_make_its_pods_and_its_claim(space):
    def grant(name, resource):
        space.kubectl("create", "role", name, "--verb=create,get,patch", f"--resource={resource}")
        space.kubectl("create", "rolebinding", name, f"--role={name}", "--user=researcher")

    def refusal(*arguments, body=None):
        return space.attempt("--as=researcher", *arguments, "--dry-run=server", body=body).stderr

    space.apply(parked("theirs", suspend=True))
    grant("runs", "trainingruns")
    eventually(lambda: "may create pods" in refusal("create", "--filename=-", body=parked("run")), 30)
    assert "may create pods" in refusal("patch", "trainingrun", "theirs", "--type=merge", '-p={"spec":{"image":"x"}}')
    assert not refusal("label", "trainingrun", "theirs", "team=a")
    grant("pods", "pods")
    assert "makes a claim" in refusal("create", "--filename=-", body=parked("run"))
    assert not refusal("create", "--filename=-", body=parked("run", storage={"claimName": "mine"}))
