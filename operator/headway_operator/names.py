"""What a run's objects are called and labelled, and where the API server keeps each kind."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

Json = dict[str, Any]

GROUP, VERSION = "headway.dev", "v1alpha1"
RUN, RUN_UID, ROLE, ATTEMPT = (f"{GROUP}/{key}" for key in ("run", "run-uid", "role", "attempt"))
READER = f"{GROUP}/reader"
"""An annotation of a run's claim, with what a pod needs to read it when the run is gone."""
ROLES = ("trainer", "controller", "redis", "rollout", "reward")
CONTAINER = "main"
GRPC_PORT, HTTP_PORT, REDIS_PORT = 50051, 8080, 6379

KINDS = {
    "TrainingRun": (f"{GROUP}/{VERSION}", "trainingruns"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "ConfigMap": ("v1", "configmaps"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "Service": ("v1", "services"),
    "Deployment": ("apps/v1", "deployments"),
    "Pod": ("v1", "pods"),
    "Event": ("v1", "events"),
    "Secret": ("v1", "secrets"),
}
RUN_TYPE = {"apiVersion": KINDS["TrainingRun"][0], "kind": "TrainingRun"}
WATCHED = tuple(kind for kind in KINDS if kind not in ("Event", "Secret"))

_LONGEST_STEM = 36
"""With `-controller` and a ReplicaSet's and a pod's suffixes, that makes 63 at most."""


@dataclass(frozen=True)
class RunRef:
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, run: Json) -> Self:
        metadata = run["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"])

    def child(self, suffix: str) -> str:
        """A valid name for any kind of object. A Service's must be short, start with a letter and hold no dot."""
        stem = re.sub(r"^(?=\d)", "run-", self.name).replace(".", "-")
        if stem != self.name or len(stem) > _LONGEST_STEM:
            stem = f"{stem[: _LONGEST_STEM - 9]}-{hashlib.sha256(self.name.encode()).hexdigest()[:8]}"
        return f"{stem}-{suffix}"

    def host(self, role: str) -> str:
        return f"{self.child(role)}.{self.namespace}.svc"

    @property
    def claim(self) -> str:
        """A new run with an old name must neither resume from the old run's model nor replace it."""
        return self.child(self.uid[:8])

    def run_id(self, attempt: int) -> str:
        return f"{self.uid}-{attempt}"

    def selector(self, role: str | None = None) -> dict[str, str]:
        return {RUN_UID: self.uid} | ({ROLE: role} if role else {})

    def labels(self, role: str | None = None) -> dict[str, str]:
        return {"app.kubernetes.io/name": "headway", RUN: self.name} | self.selector(role)

    def reference(self) -> dict[str, str]:
        return RUN_TYPE | {"name": self.name, "uid": self.uid}
