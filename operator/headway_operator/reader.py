"""A pod from which `headway fetch` reads run storage when the run has no trainer."""

from headway.spec.models import Spec
from headway_operator.merge import merge
from headway_operator.names import CONTAINER, Json
from headway_operator.pods import restricted_pod, storage_mount

_LIFETIME_SECONDS = 6 * 3600
"""It ends by itself, should the command that made it be killed."""
_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
_ESSENTIALS = ("imagePullSecrets", "securityContext", "tolerations")
_PLACEMENT = ("nodeSelector", "affinity", "resourceClaims", "runtimeClassName", "schedulerName", "initContainers")


def trainers_template(spec: Spec, image: str) -> Json:
    template = {"spec": {"containers": [{"name": CONTAINER, "image": image}]}}
    return dict(merge(merge(template, spec.pod_template or {}), spec.trainer.pod_template or {}))


def reader_essentials(spec: Spec, image: str) -> Json:
    """The part of that template which is no secret, and without which a reader might not start."""
    pod = trainers_template(spec, image).get("spec")
    kept = {key: pod[key] for key in _ESSENTIALS if isinstance(pod, dict) and key in pod}
    return {"spec": kept | {"containers": [{"name": CONTAINER, "image": image}]}}


def reader_pod(stem: str, claim: str | None, trainers: Json, image: str | None = None) -> Json:
    """It has the trainer's keys, account and tolerations, and neither its GPUs nor its other containers."""
    template = merge(merge(restricted_pod(""), storage_mount(claim) if claim else {}), trainers)
    main = next(each for each in template["spec"]["containers"] if each["name"] == CONTAINER)
    kept = {key: value for key, value in main.items() if not key.endswith("Probe") and key not in ("args", "lifecycle")}
    kept["image"] = image or kept["image"]
    pod = {key: value for key, value in template["spec"].items() if key not in _PLACEMENT} | {
        "containers": [kept | {"command": ["sleep", str(_LIFETIME_SECONDS)], "resources": _RESOURCES}],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _LIFETIME_SECONDS,
        "terminationGracePeriodSeconds": 1,
    }
    metadata = template.get("metadata", {}) | {"generateName": f"{stem}-"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}
