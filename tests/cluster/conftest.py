"""These tests run under `make test-cluster`, which gives them a cluster of their own."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import yaml

from tests.support.api_proxy import ApiProxy
from tests.support.cluster import CHART, IMAGE, Namespace, eventually, helm
from tests.support.runs import HEADWAY


@pytest.fixture(scope="session", autouse=True)
def chart():
    if socket.gethostname() != "test-node":
        pytest.exit("These tests change the whole cluster, so they run only under `make test-cluster`.")
    home = Namespace("headway")
    if not home.get("namespace", "headway"):
        home.create()
    image = ["--set=image.repository=localhost/headway", "--set=image.tag=test"]
    helm("upgrade", "--install", "headway", CHART, "--namespace=headway", "--force-conflicts", *image)
    home.kubectl("wait", "--for=condition=Established", "crd/trainingruns.headway.dev")
    return home


@pytest.fixture
def space():
    made = Namespace(f"test-{secrets.token_hex(3)}").create()
    yield made
    made.kubectl("delete", "trainingruns", "--all", "--wait=false")
    made.kubectl("delete", "namespace", made.name, "--wait=false", "--ignore-not-found")


def scale_operator(chart, replicas):
    chart.kubectl("scale", "deployment/headway-operator", f"--replicas={replicas}")
    if replicas:
        chart.kubectl("rollout", "status", "deployment/headway-operator", "--timeout=180s")
    else:
        eventually(lambda: not chart.kubectl("get", "pods", "--output=name"))


@pytest.fixture
def operator_process(chart, space, tmp_path):
    """Runs the operator outside a pod, so that it needs no node, with the rights that the chart gives it."""
    scale_operator(chart, 0)
    cluster = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())["clusters"][0]["cluster"]

    @contextmanager
    def start(*options, account=(chart, "headway-operator")):
        token = account[0].kubectl("create", "token", account[1]).strip()
        proxy = ApiProxy(cluster["server"], cluster["certificate-authority"], token)
        with proxy.serving() as url:
            config = {
                "current-context": "proxy",
                "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
                "clusters": [{"name": "proxy", "cluster": {"server": url}}],
                "users": [{"name": "proxy", "user": {"token": "unused"}}],
            }
            (tmp_path / "kubeconfig").write_text(json.dumps(config))
            command = [
                *HEADWAY,
                "operator",
                f"--image={IMAGE}",
                "--namespace=headway",
                "--http=127.0.0.1:8089",
                *options,
            ]
            with subprocess.Popen(command, env=os.environ | {"KUBECONFIG": str(tmp_path / "kubeconfig")}) as process:

                def probe(path):
                    try:
                        return requests.get(f"http://127.0.0.1:8089/{path}", timeout=5).ok
                    except requests.ConnectionError:
                        assert process.poll() is None

                try:
                    eventually(lambda: probe("readyz"), 60)
                    yield SimpleNamespace(api=proxy, probe=probe)
                finally:
                    process.kill()

    return start


@pytest.fixture
def operator_pod(chart, node):
    """The operator as the chart runs it. Call it with 0 or 1 to stop or start it."""
    scale_operator(chart, 1)
    return lambda replicas: scale_operator(chart, replicas)


@pytest.fixture(scope="session")
def node(chart, tiny_model):
    """A namespace whose claim `models` holds a tiny model, since pods can download nothing here."""
    if not chart.kubectl("get", "nodes", "--output=name"):
        pytest.skip("the cluster has no node")
    space = Namespace(f"runs-{secrets.token_hex(3)}").create()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(tiny_model(), Path(folder, "tiny"))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        anywhere = {
            "nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]
        }
        shared = {"storageClassName": space.name, "accessModes": ["ReadWriteMany"]}
        volume = {"capacity": {"storage": "1Gi"}, "local": {"path": folder}, "nodeAffinity": {"required": anywhere}}
        claim = {"resources": {"requests": {"storage": "1Gi"}}}
        space.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": space.name}, "spec": shared | volume},
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": "models"},
                "spec": shared | claim,
            },
        )
        yield space
        space.kubectl("delete", "namespace", space.name, "--wait=false")
