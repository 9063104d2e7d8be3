"""The one definition of a run file.

A CRD's schema must be structural, so there are no unions here: a variant is a `name` with optional fields.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from headway.spec.cluster import Files, ModelCache, Pods, PodTemplate, SecretKey, Storage
from headway.spec.section import Count, Positive, Section, Share, Text

_NO_FUNCTION = "give `name` for a built-in reward, or `python: FILE.py:function`"
_CUT_TAIL = "must be 1 for training, or importance ratios would be wrong; lower `temperature` instead"
_ONE_URL = "give `url` or `urlSecret`, not both"
_NO_FILES = "is a relative path: use `headway submit`, or name a ConfigMap that holds it in files.configMaps"
_Replicas = Annotated[StrictInt, Field(ge=1, le=4096)]


class Model(Section):
    name: Text
    """A Hugging Face hub name, or a folder, with safetensors weights and a tokenizer."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What to compute in. `auto` is bfloat16 where the hardware has it natively. Trained weights stay in float32."""
    gpu_kernels: bool = True
    """On a GPU, use Triton attention, compiled layers and CUDA graphs. Turn it off only to rule them out in a fault."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model, with your rights. Pin `revision` to a commit if you do."""

    immutable: ClassVar = ("name", "revision")


class Data(Section):
    train: Text
    """A JSONL file's path or HTTP URL. Rows have `prompt` (text or messages) or `question`, and any other columns."""

    rules: ClassVar = {
        "self.train.split('?')[0] == oldSelf.train.split('?')[0]": (
            "train cannot change, but for a URL's query, because the run's checkpoints depend on it"
        )
    }


class RewardFunction(Section):
    name: Text | None = None
    """A built-in reward: `math`. Beside `python`, it is only a label."""
    python: Text | None = None
    """Your own function with TRL's signature, as `FILE.py:function`."""
    weight: float = 1.0
    """This function's factor in the sum."""

    rules: ClassVar = {
        "has(self.name) || has(self.python)": _NO_FUNCTION,
        "!has(self.python) || self.python.matches('^.+:[^:]+$')": "`python` must look like FILE.py:function",
    }

    @model_validator(mode="after")
    def _names_a_function(self) -> Self:
        if self.name is None and self.python is None:
            raise ValueError(_NO_FUNCTION)
        if self.python is not None and not all(self.python.rpartition(":")):
            raise ValueError(f"`python` must look like FILE.py:function, not '{self.python}'")
        return self


class Reward(Pods):
    functions: Annotated[list[RewardFunction], Field(min_length=1, max_length=100)]
    """An answer's reward is the weighted sum of these."""
    timeout_seconds: Positive = 120
    """How long the functions may take over one group before their process is killed."""
    max_error_share: Share = 0.1
    """The run fails when more than this share of answers is left out for want of a reward, five steps in a row."""
    replicas: _Replicas = 1
    """The number of reward services."""


class Correction(Section):
    name: Text = "masked"
    """How stale tokens are corrected for. `masked` weights each by its probability ratio, trainer over sampler."""
    low: Annotated[float, Field(ge=0, lt=1)] = 0.125
    """A token whose ratio is under this gets no weight."""
    high: Annotated[float, Field(gt=1)] = 8.0
    """A token whose ratio is over this gets no weight."""


class Algorithm(Section):
    name: Text = "grpo"
    """A registered algorithm: `grpo`."""
    group_size: Annotated[StrictInt, Field(ge=1, le=4096)] = 8
    """Answers sampled for each prompt."""
    prompts_per_step: Annotated[StrictInt, Field(ge=1, le=65536)] = 8
    """Groups in each step's batch."""
    learning_rate: Annotated[float, Field(ge=0)] = 1e-6
    """AdamW's learning rate, once it is warmed up."""
    warmup_steps: Annotated[StrictInt, Field(ge=0)] = 10
    """The learning rate rises evenly over this many steps. Without that, Adam gives the first batches most weight."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """How much of AdamW's mean gradient carries over to the next step."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The same for its mean squared gradient."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """A gradient with a larger norm is scaled down to this."""
    correction: Correction = Correction()
    """How the gap between the sampler's weights and the trainer's is allowed for."""


class Sampling(Section):
    max_tokens: Count = 512
    """The longest answer. Where the model's context has less room than this after a prompt, that room is the limit."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """Logits are divided by this, in the engine and in the trainer."""
    top_p: float = 1.0
    """Must be 1: a sampler that cuts off the tail does not follow the policy that is trained."""

    rules: ClassVar = {"self.topP == 1.0": f"topP {_CUT_TAIL}"}

    @field_validator("top_p")
    @classmethod
    def _keeps_the_tail(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError(_CUT_TAIL)
        return top_p


class AdaptiveAsync(Section):
    target_staleness: Share = 0.15
    """The staleness that the controller steers towards."""
    min_async_ratio: Share = 0.1
    """The lowest async ratio, and the one that a run starts at."""
    max_async_ratio: Share = 0.9
    """The highest async ratio. With both ratios 0 the run is synchronous."""
    max_version_gap: Annotated[StrictInt, Field(ge=0, le=1000)] = 5
    """No token is trained on more than this many versions after it was sampled."""

    rules: ClassVar = {"self.minAsyncRatio <= self.maxAsyncRatio": "minAsyncRatio is above maxAsyncRatio"}

    @model_validator(mode="after")
    def _ratios_are_ordered(self) -> Self:
        if self.min_async_ratio > self.max_async_ratio:
            raise ValueError(
                f"minAsyncRatio ({self.min_async_ratio:g}) is above maxAsyncRatio ({self.max_async_ratio:g})"
            )
        return self


class Checkpoint(Section):
    every_steps: Count = 10
    """Steps between checkpoints. One is also saved at the end, and when the run is stopped."""
    every_minutes: Positive = 15
    """A checkpoint is also due this long after the last one, so that slow steps put little at risk."""
    keep: Count = 2
    """How many of the newest checkpoints are kept. A damaged one is skipped for the one before."""
    keep_models: bool = False
    """Keep the `model/` of every older checkpoint too."""


class Rollout(Pods):
    replicas: _Replicas = 1
    """The number of rollout services, each with its own copy of the model."""
    engine: Text = "builtin"
    """A registered engine: `builtin`."""


class Trainer(Pods):
    replicas: Annotated[StrictInt, Field(ge=1, le=1)] = 1
    """The number of trainer ranks. Only 1 is supported."""
    profile_steps: Annotated[list[Count], Field(max_length=100)] | None = None
    """Steps whose training pass is written to the run folder's `traces/`, as a torch profiler trace."""


class Redis(Pods):
    url: Annotated[str, Field(pattern=r"^(redis|rediss|unix)://")] | None = None
    """A Redis or Valkey server of your own. Without it, the run gets one to itself."""
    url_secret: SecretKey | None = None
    """Cluster only. A Secret that holds such a URL, for one with a password."""

    rules: ClassVar = {"!(has(self.url) && has(self.urlSecret))": _ONE_URL}

    @model_validator(mode="after")
    def _names_one_server(self) -> Self:
        if self.url and self.url_secret:
            raise ValueError(_ONE_URL)
        return self


class Spec(Section):
    model: Model
    """The model that training starts from."""
    data: Data
    """The prompts."""
    reward: Reward
    """How answers are scored."""
    steps: Count
    """How many batches to train on."""
    start_from: Text | None = None
    """Take the first weights from another run of this model: its run folder or one checkpoint, as a path or URL."""
    seed: Annotated[StrictInt, Field(ge=0, lt=2**32)] = 0
    """Fixes the order of the rows, and the random numbers of each draw's answers."""
    stall_seconds: Annotated[float, Field(ge=3)] = 900
    """The run fails after this long with no progress, or no storage. A stuck part is restarted after a third of it."""
    startup_seconds: Count = 1800
    """How long a service may take to get ready. A local one is then restarted; on a cluster, the run fails."""
    algorithm: Algorithm = Algorithm()
    """How rewards become updates."""
    sampling: Sampling = Sampling()
    """How answers are sampled."""
    adaptive_async: AdaptiveAsync = AdaptiveAsync()
    """How far generation may run ahead of training."""
    checkpoint: Checkpoint = Checkpoint()
    """When the run is saved."""
    rollout: Rollout = Rollout()
    """The services that generate answers."""
    trainer: Trainer = Trainer()
    """The service that updates the weights."""
    controller: Pods = Pods()
    """The service that reads the data and hands out work."""
    redis: Redis = Redis()
    """The server that carries groups between the services."""
    image: Text | None = None
    """Cluster only. The image of every pod. Without it, the operator's default when the run starts."""
    pod_template: PodTemplate | None = None
    """Cluster only. Merged into the pods of every role. Headway's container is named `main`."""
    files: Files | None = None
    """Cluster only. Where the data and Python files come from."""
    storage: Storage = Storage()
    """Cluster only. Where checkpoints, logs and the model are kept."""
    model_cache: ModelCache | None = None
    """Cluster only. Without it, each pod downloads the model for itself."""
    suspend: bool = False
    """Cluster only. While true, the run is saved and has no pods."""
    tls: bool = False
    """Cluster only. Encrypt gRPC and the run's own Redis, with certificates that the operator makes."""
    deadline_seconds: Count | None = None
    """Cluster only. The run is saved and fails this long after it started or resumed."""
    ttl_seconds_after_finished: Annotated[StrictInt, Field(ge=0, lt=2**31)] | None = None
    """Cluster only. The run is deleted this long after it succeeds or fails. See `storage.deleteWithRun`."""

    immutable: ClassVar = ("seed", "algorithm")
    rules: ClassVar = {
        "has(self.files) || self.data.train.matches('^(/|https?://)')": f"data.train {_NO_FILES}",
        "has(self.files) || self.reward.functions.all(f, !has(f.python) || f.python.startsWith('/'))": (
            f"a reward's file {_NO_FILES}"
        ),
        "!has(self.startFrom) || self.startFrom.matches('^(/|(s3|gs|az)://[^/@]+/.|pvc://[-.a-z0-9]+/.)')": (
            "on a cluster, startFrom is an object store's URL, pvc://CLAIM/FOLDER, or an absolute path"
        ),
        "!has(self.startFrom) || (has(oldSelf.startFrom) && self.startFrom == oldSelf.startFrom)": (
            "startFrom can only be removed, because the run's checkpoints depend on it; start a run with another name"
        ),
    }

    @property
    def patience_seconds(self) -> float:
        """How long a stage of a service may make no progress."""
        return max(5, self.stall_seconds / 3)

    @property
    def silence_seconds(self) -> float:
        """How long a running service may leave its health check unanswered."""
        return min(60, self.patience_seconds)


class Metadata(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=253)]
    """The run's name. The default output folder is `runs/NAME`."""
    namespace: Text | None = None
    """Ignored by a local run."""
    labels: dict[str, str] | None = None
    """Ignored by a local run."""
    annotations: dict[str, str] | None = None
    """Ignored by a local run."""


class TrainingRun(Section):
    api_version: Literal["headway.dev/v1alpha1"]
    """The version of this format."""
    kind: Literal["TrainingRun"]
    """The kind of resource."""
    metadata: Metadata
    spec: Spec
    """What to train, and on what."""

    rules: ClassVar = {"size(self.metadata.name) <= 63": "a run's name may have 63 characters at most"}
