"""A request inside the built-in engine, and what the scheduler asks of a decoder."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from headway.rollout.engines.interface import Answer, Request


class Job:
    """A request's answers, or a `part` of them. They start together, so those still `live` have the same length."""

    def __init__(
        self, request: Request, on_done: Callable[[], object] = lambda: None, part: slice = slice(None)
    ) -> None:
        self.request = request
        self.on_done = on_done
        seeds = np.random.SeedSequence(request.seed).generate_state(request.answers, np.uint64)[part].tolist()
        self.live: dict[Answer, int] = {Answer(): seed for seed in seeds}
        """With each one's seed, so that its tokens do not depend on what else is in the batch."""
        self.answers = list(self.live)
        self.length = 0
        """Of each live answer, counting a token that the device is still at work on."""

    def extend(self, answer: Answer, token: int, logprob: float, version: int) -> None:
        answer.ids.append(token)
        answer.logprobs.append(logprob)
        answer.versions.append(version)
        answer.finished = token in self.request.end_tokens
        if answer.finished or len(answer.ids) == self.request.max_tokens:
            del self.live[answer]


class Decoder(Protocol):
    """Runs the model and keeps its cache. No job reads another's cache, so none sees an older version's prefix."""

    def cached_tokens(self, prompt: int, answers: int, length: int) -> int:
        """The room that a job of these sizes takes in the cache."""

    def prefill(self, jobs: Sequence[Job]) -> Tensor:
        """Compute each prompt, and whatever its answers have so far. Return a row of logits for each live answer."""

    def decode(self, jobs: Sequence[Job], ids_S: Tensor) -> Tensor:
        """Feed one token to each live answer of all the jobs in the cache. Return a row of logits for each."""

    def keep_only(self, jobs: Sequence[Job]) -> None:
        """Free the cache of other jobs, and of answers that have ended."""
