"""What the operator knows of the cluster, run by run. It keeps digests and a few fields, never whole objects."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from headway_operator.digests import digest
from headway_operator.names import ROLE, ROLES, RUN_UID, Json
from headway_operator.observe import Exit, Pod, Problem, refusal_of_pods

Key = tuple[str, str]
"""A kind and a name."""


@dataclass(frozen=True)
class Live:
    """One object as it was last seen."""

    uid: str
    version: int
    content: bytes
    role: str | None = None
    refusal: Problem | None = None
    pod: Pod | None = None
    size: str | None = None
    """A claim's."""


@dataclass
class Family:
    """A run and its objects. Either may be seen first."""

    run: Json | None = None
    objects: dict[Key, Live] = field(default_factory=dict)
    trainer_exits: dict[str, Exit] = field(default_factory=dict)
    """The latest of each attempt. A pod's last event is often the only one with its last words."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def pods(self) -> list[Pod]:
        return [live.pod for _, live in sorted(self.objects.items()) if live.pod and live.pod.role in ROLES]


class Cache:
    def __init__(self) -> None:
        self.families: dict[tuple[str, str], Family] = defaultdict(Family)
        """By namespace and the run's uid: anyone can put that uid in a label, in a namespace of their own."""
        self.new_run = asyncio.Event()
        self._deleted: dict[str, dict[str, int]] = defaultdict(dict)
        """By kind, the version at which each uid went, until a list is taken after that."""
        self.watch_events: Counter[str] = Counter()

    def see(self, kind: str, body: Json, gone: bool = False) -> None:
        """From a watch, a list or a write's answer, in any order: the higher resource version wins."""
        metadata = body["metadata"]
        uid = metadata["uid"] if kind == "TrainingRun" else metadata.get("labels", {}).get(RUN_UID)
        if not uid:
            return
        family, key, live = self.families[metadata["namespace"], uid], (kind, metadata["name"]), _summary(kind, body)
        known = family.objects.get(key)
        if max(known.version if known else 0, self._deleted[kind].get(live.uid, 0)) > live.version:
            return
        if (pod := live.pod) and pod.role == "trainer" and pod.exit:
            earlier = family.trainer_exits.get(pod.attempt, pod.exit)
            family.trainer_exits[pod.attempt] = max(pod.exit, earlier, key=lambda each: each.at)
        if gone:
            self._deleted[kind][live.uid] = live.version
            self._forget(family, key)
            return
        family.objects[key] = live
        if kind == "TrainingRun":
            if not family.run:
                self.new_run.set()
            kept = ("namespace", "name", "uid", "generation", "resourceVersion", "deletionTimestamp")
            trimmed = {name: metadata[name] for name in kept if name in metadata}
            family.run = {"metadata": trimmed, "spec": body["spec"], "status": body.get("status", {})}
        if not known or replace(known, version=live.version) != live:
            family.changed.set()

    def keep_only(self, kind: str, uids: set[str], version: int) -> None:
        """After a whole list, taken at `version`. A watch that starts afresh tells of no deletion that it missed."""
        self._deleted[kind] = {uid: at for uid, at in self._deleted[kind].items() if at > version}
        for place, family in list(self.families.items()):
            for key, live in list(family.objects.items()):
                if key[0] == kind and live.uid not in uids and live.version <= version:
                    self._forget(family, key)
            if not family.objects:
                del self.families[place]

    def _forget(self, family: Family, key: Key) -> None:
        family.objects.pop(key, None)
        if key[0] == "TrainingRun":
            family.run = None
        family.changed.set()


def content_of(body: Json) -> bytes:
    """A digest of all that the operator sets, so it changes with drift and not with status."""
    ours = [body["metadata"].get(name) for name in ("labels", "ownerReferences", "deletionTimestamp")]
    return digest([*ours, body.get("spec"), body.get("data")])


def _summary(kind: str, body: Json) -> Live:
    metadata = body["metadata"]
    return Live(
        uid=metadata["uid"],
        version=int(metadata["resourceVersion"]),
        content=b"" if kind == "Pod" else content_of(body),
        role=metadata.get("labels", {}).get(ROLE),
        refusal=refusal_of_pods(body) if kind == "Deployment" else None,
        pod=Pod.of(body) if kind == "Pod" else None,
        size=body["spec"]["resources"]["requests"]["storage"] if kind == "PersistentVolumeClaim" else None,
    )
