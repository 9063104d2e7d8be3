"""The blocks of a run file that only a cluster uses."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from headway.spec.section import Section, Text

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
QUANTITY_PATTERN = r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[mkMGTP])?$"
Quantity = Annotated[str, Field(pattern=QUANTITY_PATTERN)]
PodTemplate = dict[str, Any]
STORE_URL_PATTERN = r"^(s3|gs|az)://[^/@]+/.+"

_ONE_PLACE = "give `url` or `claimName`, not both"
_NOT_OURS = "`deleteWithRun` applies only to a claim that the operator makes, so not with `url` or `claimName`"


class Resources(Section):
    requests: dict[str, Quantity] | None = None
    """As in a container, such as `{cpu: 4, memory: 32Gi}`."""
    limits: dict[str, Quantity] | None = None
    """As in a container, such as `{nvidia.com/gpu: 1}`."""


class Pods(Section):
    resources: Resources | None = None
    """Cluster only. What each pod of this role requests, and is limited to."""
    pod_template: PodTemplate | None = None
    """Cluster only. Merged into this role's pods, after `spec.podTemplate`."""


class Storage(Section):
    url: Annotated[str, Field(pattern=STORE_URL_PATTERN, max_length=4096)] | None = None
    """The run folder on an object store, such as `s3://bucket/runs/sums`. Keys come from the trainer's environment."""
    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim of your own. The run folder is the folder in it with the run's name."""
    size: Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?[MGTP]i?$", max_length=20)] = "100Gi"
    """The size of the claim that the operator makes when neither is given. To grow it later, edit the claim."""
    storage_class_name: ObjectName | None = None
    """That claim's class. Without it, the cluster's default."""
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] = "ReadWriteOnce"
    """That claim's access mode. Only the trainer mounts it."""
    delete_with_run: bool = False
    """Whether deleting the run deletes that claim, and with it the model."""

    immutable: ClassVar = ("url", "claimName", "size", "storageClassName", "accessMode")
    rules: ClassVar = {
        "!(has(self.url) && has(self.claimName))": _ONE_PLACE,
        "!self.deleteWithRun || !(has(self.url) || has(self.claimName))": _NOT_OURS,
    }

    @property
    def needs_a_claim(self) -> bool:
        return not (self.url or self.claim_name)

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if self.url and self.claim_name:
            raise ValueError(_ONE_PLACE)
        if self.delete_with_run and not self.needs_a_claim:
            raise ValueError(_NOT_OURS)
        return self


class ModelCache(Section):
    claim_name: ObjectName
    """A claim that the trainer and rollout pods of any number of runs keep hub models and compiled kernels in."""


class Files(Section):
    config_maps: Annotated[list[ObjectName], Field(min_length=1, max_length=100)]
    """ConfigMaps whose keys are the files that relative paths name. `headway submit` fills this in."""


class SecretKey(Section):
    name: ObjectName
    """The Secret's name."""
    key: Text
    """The key in it."""
