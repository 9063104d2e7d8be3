"""What rollout asks of an engine: token ids in; token ids, logprobs and versions out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    answers: int
    max_tokens: int
    temperature: float
    end_tokens: frozenset[int]
    seed: int


@dataclass(eq=False)
class Answer:
    """`finished` means that its last token is an end token. Otherwise it was cut off."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finished: bool = False


class Engine(Protocol):
    @property
    def progress(self) -> int:
        """A count that rises for as long as the engine gets work done."""

    async def run(self) -> None:
        """Work until cancelled."""

    async def generate(self, request: Request) -> list[Answer]:
        """Cancelling the call frees what it held."""

    async def update_weights(self, tensors: Mapping[str, Tensor], version: int) -> None:
        """On return, every token that is begun comes from these weights. Answers in flight go on."""
