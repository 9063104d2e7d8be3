"""The pod template of each role."""

import math
from functools import reduce

from headway.runtime.environment import DEFAULT_ENVIRONMENT
from headway.runtime.rpc import AUTHORITY, CERTIFICATE, KEY
from headway.spec.cluster import Pods, Resources
from headway.spec.models import Spec
from headway_operator.digests import digest, without_defaults
from headway_operator.keys import SECRET
from headway_operator.merge import merge
from headway_operator.names import ATTEMPT, CONTAINER, GROUP, GRPC_PORT, HTTP_PORT, REDIS_PORT, Json, RunRef

POD_CONTRACT = 2
"""It rises when pods come to need something of their image that an earlier one lacks."""

_USER = 10001
_SMALL = Resources(requests={"cpu": "100m", "memory": "256Mi"})
_SECONDS_TO_SAVE = 900
_LIVE = ("steps", "adaptiveAsync")
_PROBE_SECONDS = 5


def service_settings(spec: Spec) -> Json:
    """What the services read of a run file. Replica counts and all that shapes pods are left out.

    So are defaults: a run keeps its image through an upgrade, and that image would refuse a setting that is new.
    """
    whole = ("model", "data", "steps", "seed", "stall_seconds", "algorithm", "sampling", "adaptive_async", "checkpoint")
    read: Json = dict.fromkeys(whole, True) | {"rollout": {"engine"}, "trainer": {"profile_steps"}}
    read["reward"] = {"functions", "timeout_seconds", "max_error_share"}
    return without_defaults(spec, include=read) | ({"startFrom": _origin(spec)[1]} if spec.start_from else {})


def _origin(spec: Spec) -> tuple[Json | None, str | None]:
    """What the trainer must mount to reach `startFrom`, and the place as it then sees it."""
    scheme, _, place = (spec.start_from or "").partition("://")
    if scheme != "pvc":
        return None, spec.start_from
    claim, _, folder = place.partition("/")
    if claim == spec.storage.claim_name:  # A pod may not name one claim twice.
        return None, f"/storage/{folder}"
    return _mount(
        "origin", "/origin", persistentVolumeClaim={"claimName": claim, "readOnly": True}
    ), f"/origin/{folder}"


def run_folder(name: str, url: str | None) -> str:
    """As the trainer's pod sees it."""
    return url or f"/storage/{name}"


def claim_of(run: RunRef, spec: Spec) -> str | None:
    return None if spec.storage.url else spec.storage.claim_name or run.claim


def pod_template(run: RunRef, spec: Spec, role: str, image: str, attempt: int, secret: str) -> Json:
    settings: Pods = getattr(spec, role)
    return _joined(
        restricted_pod(image),
        _container(resources=(settings.resources or _SMALL).model_dump(exclude_none=True)),
        _keys(secret, spec, role),
        _redis(spec) if role == "redis" else _service(run, spec, role, attempt),
        _model_loader(spec, settings.resources or Resources()) if role in ("trainer", "rollout") else None,
        _files(spec.files.config_maps) if spec.files and role in ("controller", "reward") else None,
        {"spec": {"terminationGracePeriodSeconds": _SECONDS_TO_SAVE}} if role == "trainer" else None,
        storage_mount(claim) if role == "trainer" and (claim := claim_of(run, spec)) else None,
        _origin(spec)[0] if role == "trainer" else None,
        spec.pod_template,
        settings.pod_template,
        {"metadata": {"labels": run.labels(role) | {ATTEMPT: str(attempt)}}},
    )


def restricted_pod(image: str) -> Json:
    """It meets the restricted Pod Security Standard, and can write only to its volumes."""
    pod = {
        "automountServiceAccountToken": False,
        # A Service named `headway-redis` would otherwise set variables that look like ours.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    container = _container(
        image=image,
        # Python asks the passwd file for what these two do not say, and the user id need not be in it.
        env=_variables(HOME="/tmp", USER="headway"),
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext={
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    )
    return _joined({"spec": pod}, container, _mount("tmp", "/tmp", emptyDir={}))


def storage_mount(claim: str) -> Json:
    return _mount("storage", "/storage", persistentVolumeClaim={"claimName": claim})


def _keys(secret: str, spec: Spec, role: str) -> Json:
    variable = {"name": "HEADWAY_SECRET", "valueFrom": {"secretKeyRef": {"name": secret, "key": SECRET}}}
    if not spec.tls:
        return _container(env=[variable])
    # Only servers get the private key, and so no pod that runs a user's rewards.
    names = [AUTHORITY] if role in ("rollout", "reward") else [AUTHORITY, CERTIFICATE, KEY]
    files = {"secretName": secret, "items": [{"key": name, "path": name} for name in names]}
    return _joined(_container(env=[variable, *_variables(HEADWAY_TLS="/tls")]), _mount("tls", "/tls", secret=files))


def _probes(spec: Spec) -> Json:
    def probe(path: str, period: int, **rest: int) -> Json:
        return {"httpGet": {"path": path, "port": HTTP_PORT}, "periodSeconds": period, **rest}

    failures = max(2, math.ceil(spec.silence_seconds / _PROBE_SECONDS))
    # A service that is not ready has nothing to save, and one that gives no answer cannot, so they get no time for it.
    deadly = {"timeoutSeconds": _PROBE_SECONDS, "terminationGracePeriodSeconds": 1}
    return {
        # Loading a library can keep a service from answering for minutes. The operator's own deadline comes first.
        "startupProbe": probe("/readyz", 1, failureThreshold=min(spec.startup_seconds, 1 << 30) + 60, **deadly),
        "readinessProbe": probe("/readyz", 2, timeoutSeconds=10),
        "livenessProbe": probe("/healthz", _PROBE_SECONDS, failureThreshold=failures, **deadly),
    }


def _redis(spec: Spec) -> Json:
    # With no limit, this is the node's memory.
    memory = {"name": "HEADWAY_MEMORY", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}}
    return _container(
        command=["headway", "redis", str(REDIS_PORT)],
        env=[*_variables(HEADWAY_HTTP=f":{HTTP_PORT}"), memory],
        ports=[{"name": "redis", "containerPort": REDIS_PORT}],
        **_probes(spec),
    )


def _service(run: RunRef, spec: Spec, role: str, attempt: int) -> Json:
    def address(other: str, port: int) -> str:
        return f"{run.host(other)}:{port}"

    variables = _variables(
        **DEFAULT_ENVIRONMENT,
        HEADWAY_FILE="/etc/headway/run.yaml",
        HEADWAY_RUN_ID=run.run_id(attempt),
        HEADWAY_OUTPUT=run_folder(run.name, spec.storage.url),
        HEADWAY_CONTROLLER=address("controller", GRPC_PORT),
        HEADWAY_TRAINER=address("trainer", GRPC_PORT),
        HEADWAY_LISTEN=f"[::]:{GRPC_PORT}",
        HEADWAY_HTTP=f":{HTTP_PORT}",
        HEADWAY_TERMINATION_LOG="/dev/termination-log",
    )
    if secret := spec.redis.url_secret:
        variables.append({"name": "HEADWAY_REDIS", "valueFrom": {"secretKeyRef": secret.model_dump()}})
    elif spec.redis.url:
        variables += _variables(HEADWAY_REDIS=spec.redis.url)
    else:
        place = f":$(HEADWAY_SECRET)@{address('redis', REDIS_PORT)}"
        url = f"rediss://{place}?ssl_ca_certs=/tls/{AUTHORITY}" if spec.tls else f"redis://{place}"
        variables.append({"name": "HEADWAY_REDIS", "value": url})
    container = _container(
        command=["headway", "service", role],
        env=variables,
        ports=[{"name": "metrics", "containerPort": HTTP_PORT}],
        **_probes(spec),
    )
    # Services read their settings once, so a change to any but the live ones must make new pods.
    read_once = {key: value for key, value in service_settings(spec).items() if key not in _LIVE}
    return _joined(
        {"metadata": {"annotations": {f"{GROUP}/settings": digest(read_once).hex()[:16]}}},
        container,
        _mount("run-file", "/etc/headway", configMap={"name": run.child("run")}),
    )


def _model_loader(spec: Spec, resources: Resources) -> Json:
    variables = _variables(HF_HUB_CACHE="/cache")
    if spec.model_cache:  # In their usual place, under /tmp, compiled kernels would go with the pod.
        variables += _variables(TORCHINDUCTOR_CACHE_DIR="/cache/kernels", TRITON_CACHE_DIR="/cache/kernels/triton")
    # torch starts a thread for each core of the node, however few of them the pod may use.
    if bounds := [name for name in ("limits", "requests") if "cpu" in (getattr(resources, name) or {})]:
        cores = {"resourceFieldRef": {"resource": f"{bounds[0]}.cpu"}}
        variables.append({"name": "OMP_NUM_THREADS", "valueFrom": cores})
    cache = {"persistentVolumeClaim": spec.model_cache.model_dump()} if spec.model_cache else {"emptyDir": {}}
    return _joined(
        _container(env=variables),
        _mount("model-cache", "/cache", **cache),
        _mount("shm", "/dev/shm", emptyDir={"medium": "Memory"}),
    )


def _files(config_maps: list[str]) -> Json:
    sources = [{"configMap": {"name": name}} for name in config_maps]
    return _joined(
        _container(env=_variables(HEADWAY_SOURCES="/sources")),
        _mount("sources", "/sources", projected={"sources": sources}),
    )


def _container(**fields: object) -> Json:
    return {"spec": {"containers": [{"name": CONTAINER, **fields}]}}


def _mount(name: str, path: str, **source: object) -> Json:
    volume = {"spec": {"volumes": [{"name": name, **source}]}}
    return _joined(volume, _container(volumeMounts=[{"name": name, "mountPath": path}]))


def _variables(**values: str) -> list[Json]:
    """The kubelet expands `$(NAME)` in a value unless the dollar is doubled."""
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in values.items()]


def _joined(*parts: Json | None) -> Json:
    return dict(reduce(merge, filter(None, parts)))
