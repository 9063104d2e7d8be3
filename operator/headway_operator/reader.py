"""A pod from which `headway fetch` reads run storage when the run has no trainer."""

from headway.spec.models import Spec
from headway_operator.merge import merge
from headway_operator.names import CONTAINER, Json
from headway_operator.pods import restricted_pod, storage_mount

_LIFETIME_SECONDS = 6 * 3600
"""It ends by itself, should the command that made it be killed."""
_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
_PLACEMENT = ("nodeSelector", "affinity", "resourceClaims", "runtimeClassName", "schedulerName", "initContainers")


def reader_pod(stem: str, image: str, claim: str | None, spec: Spec | None) -> Json:
    """It has the trainer's keys, account and tolerations, and neither its GPUs nor its other containers."""
    template = merge(restricted_pod(image), storage_mount(claim) if claim else {})
    for patch in (spec.pod_template, spec.trainer.pod_template) if spec else ():
        template = merge(template, patch or {})
    main = next(each for each in template["spec"]["containers"] if each["name"] == CONTAINER)
    kept = {key: value for key, value in main.items() if not key.endswith("Probe") and key not in ("args", "lifecycle")}
    pod = {key: value for key, value in template["spec"].items() if key not in _PLACEMENT} | {
        "containers": [kept | {"command": ["sleep", str(_LIFETIME_SECONDS)], "resources": _RESOURCES}],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _LIFETIME_SECONDS,
        "terminationGracePeriodSeconds": 1,
    }
    metadata = template.get("metadata", {}) | {"generateName": f"{stem}-"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}
