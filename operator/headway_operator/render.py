"""From a run to its Kubernetes objects. A pure function."""

import json
from typing import NamedTuple

import yaml

from headway.spec.models import Spec
from headway_operator.keys import RunKeys
from headway_operator.names import GRPC_PORT, HTTP_PORT, KINDS, READER, REDIS_PORT, ROLES, RUN_TYPE, Json, RunRef
from headway_operator.pods import pod_template, service_settings
from headway_operator.reader import reader_essentials

_NAMESPACE_NAME = "kubernetes.io/metadata.name"
_OPERATOR_LABELS = {"app.kubernetes.io/name": "headway-operator"}


class Callers(NamedTuple):
    """The namespaces from which calls may reach a run's pods."""

    operator: str
    metrics: str


def replicas_of(spec: Spec) -> dict[str, int]:
    """For each role that the run has."""
    own_redis = spec.redis.url or spec.redis.url_secret
    return {role: getattr(getattr(spec, role), "replicas", 1) for role in ROLES if role != "redis" or not own_redis}


def render(run: RunRef, spec: Spec, image: str, attempt: int, callers: Callers, keys: RunKeys) -> list[Json]:
    """In the order to apply them: what pods need comes before any pod."""
    replicas = replicas_of(spec)
    ports = {"controller": GRPC_PORT, "trainer": GRPC_PORT, "redis": REDIS_PORT}
    return [
        *([_claim(run, spec, image)] if spec.storage.needs_a_claim else []),
        _object(run, "Secret", keys.name, stringData=keys.content),
        _run_file(run, spec),
        _network_policy(run, callers),
        *(_service(run, role, port) for role, port in ports.items() if role in replicas),
        *(
            _deployment(run, role, count, pod_template(run, spec, role, image, attempt, keys.name))
            for role, count in replicas.items()
        ),
    ]


def _object(run: RunRef, kind: str, name: str, role: str | None = None, **content: object) -> Json:
    owner = run.reference() | {"controller": True, "blockOwnerDeletion": True}
    metadata = {"name": name, "namespace": run.namespace, "labels": run.labels(role), "ownerReferences": [owner]}
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata, **content}


def _claim(run: RunRef, spec: Spec, image: str) -> Json:
    storage = spec.storage
    wanted: Json = {"accessModes": [storage.access_mode], "resources": {"requests": {"storage": storage.size}}}
    if storage.storage_class_name:
        wanted["storageClassName"] = storage.storage_class_name
    claim = _object(run, "PersistentVolumeClaim", run.claim, spec=wanted)
    claim["metadata"]["annotations"] = {READER: json.dumps(reader_essentials(spec, image), sort_keys=True)}
    if not storage.delete_with_run:
        del claim["metadata"]["ownerReferences"]
    return claim


def _run_file(run: RunRef, spec: Spec) -> Json:
    text = yaml.safe_dump(RUN_TYPE | {"metadata": {"name": run.name}, "spec": service_settings(spec)})
    return _object(run, "ConfigMap", run.child("run"), data={"run.yaml": text})


def _network_policy(run: RunRef, callers: Callers) -> Json:
    own_pods = {"matchLabels": run.selector()}
    operator, metrics = ({"namespaceSelector": {"matchLabels": {_NAMESPACE_NAME: name}}} for name in callers)
    ingress = [
        {"from": [{"podSelector": own_pods}]},
        {"from": [operator | {"podSelector": {"matchLabels": _OPERATOR_LABELS}}], "ports": [{"port": GRPC_PORT}]},
        {"from": [metrics], "ports": [{"port": HTTP_PORT}]},
    ]
    policy = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    return _object(run, "NetworkPolicy", run.child("run"), spec=policy)


def _service(run: RunRef, role: str, port: int) -> Json:
    # Headless, because there is one pod behind it, and weights should not pass through a proxy.
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": run.selector(role),
        "ports": [{"name": role, "port": port}],
    }
    return _object(run, "Service", run.child(role), role, spec=service)


def _deployment(run: RunRef, role: str, replicas: int, template: Json) -> Json:
    # No surge: on a full cluster, a successor can start only on its predecessor's GPU.
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "50%"}}
    deployment = {
        "replicas": replicas,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": run.selector(role)},
        "strategy": rolling if role in ("rollout", "reward") else {"type": "Recreate"},
        "template": template,
    }
    return _object(run, "Deployment", run.child(role), role, spec=deployment)
