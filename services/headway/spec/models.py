"""The one definition of a run file.

A CRD's schema must be structural, so there are no unions here: a variant is a `name` with optional fields.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator
from pydantic.alias_generators import to_camel

Count = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class Model(Section):
    name: Text
    """A Hugging Face hub name, or a folder, with safetensors weights and a tokenizer."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What to compute in. `auto` is bfloat16 where the hardware has it natively. Trained weights stay in float32."""


class Data(Section):
    train: Text
    """A JSONL file whose rows have `prompt` (text or messages) or `question`, and any other columns."""


class RewardFunction(Section):
    name: Text | None = None
    """A built-in reward: `math`. Beside `python`, it is only a label."""
    python: Text | None = None
    """Your own function with TRL's signature, as `FILE.py:function`."""
    weight: float = 1.0
    """This function's factor in the sum."""

    @model_validator(mode="after")
    def _names_a_function(self) -> Self:
        if self.name is None and self.python is None:
            raise ValueError("give `name` for a built-in reward, or `python: FILE.py:function`")
        if self.python is not None and not all(self.python.rpartition(":")):
            raise ValueError(f"`python` must look like FILE.py:function, not '{self.python}'")
        return self


class Reward(Section):
    functions: Annotated[list[RewardFunction], Field(min_length=1)]
    """An answer's reward is the weighted sum of these."""
    timeout_seconds: Positive = 120
    """How long the functions may take over one group before their process is killed."""
    replicas: Count = 1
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
    group_size: Count = 8
    """Answers sampled for each prompt."""
    prompts_per_step: Count = 8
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


class Sampling(Section):
    max_tokens: Count = 512
    """The longest answer. Where the model's context has less room than this after a prompt, that room is the limit."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """Logits are divided by this, in the engine and in the trainer."""
    top_p: float = 1.0
    """Must be 1: a sampler that cuts off the tail does not follow the policy that is trained."""

    @field_validator("top_p")
    @classmethod
    def _keeps_the_tail(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError("must be 1 for training, or importance ratios would be wrong; lower `temperature` instead")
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
    keep: Count = 2
    """How many of the newest checkpoints are kept."""


class Rollout(Section):
    replicas: Count = 1
    """The number of rollout services, each with its own copy of the model."""
    engine: Text = "builtin"
    """A registered engine: `builtin`."""


class Trainer(Section):
    replicas: Annotated[StrictInt, Field(ge=1, le=1)] = 1
    """The number of trainer ranks. Only 1 is supported."""


class Redis(Section):
    url: Annotated[str, Field(pattern=r"^(redis|rediss|unix)://")] | None = None
    """A Redis or Valkey server of your own. Without it, `headway run` starts an embedded one."""


class Spec(Section):
    model: Model
    data: Data
    reward: Reward
    steps: Count
    """How many batches to train on."""
    seed: Annotated[StrictInt, Field(ge=0, lt=2**32)] = 0
    """Fixes the order of the rows, and the random numbers of each draw's answers."""
    stall_seconds: Annotated[float, Field(ge=3)] = 900
    """The run fails when the trainer has waited this long with no progress. An idle lease lapses in a third of it."""
    algorithm: Algorithm = Algorithm()
    sampling: Sampling = Sampling()
    adaptive_async: AdaptiveAsync = AdaptiveAsync()
    checkpoint: Checkpoint = Checkpoint()
    rollout: Rollout = Rollout()
    trainer: Trainer = Trainer()
    redis: Redis = Redis()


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
