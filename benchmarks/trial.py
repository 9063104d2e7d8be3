"""One piece of work, described in the same way for Headway and for its peer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    model: str
    data: str
    prompts_per_step: int
    max_tokens: int
    peer_micro_batch: int = 8
    """The peer's fastest setting that is known."""
    group_size: int = 8
    reward: str = "benchmarks.rewards:coin"
    learning_rate: float = 1e-6
    steps: int = 10
    seed: int = 0
    on_gpu: bool = False
    goal: float | None = None
    """If set, the measure is the time until the mean reward of five steps reaches it."""
