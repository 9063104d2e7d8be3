"""A request inside the built-in engine, and what the scheduler asks of a decoder."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from headway.rollout.engines.interface import Answer, Request


class Job:
    """Its answers start together, so those still `live` all have the same length."""

    def __init__(self, request: Request, on_done: Callable[[], object] = lambda: None) -> None:
        self.request = request
        self.on_done = on_done
        self.answers = [Answer() for _ in range(request.answers)]
        self.live = list(self.answers)
        self._random = np.random.default_rng(request.seed)

    def next_uniforms(self) -> list[float]:
        """One for each live answer. They depend on the seed alone, not on what else is in the batch."""
        drawn = dict(zip(self.answers, self._random.random(len(self.answers)).tolist(), strict=True))
        return [drawn[answer] for answer in self.live]

    def extend(self, ids: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        for answer, token, logprob in zip(self.live, ids, logprobs, strict=True):
            answer.ids.append(token)
            answer.logprobs.append(logprob)
            answer.versions.append(version)
            answer.finished = token in self.request.end_tokens
        self.live = [each for each in self.live if not each.finished and len(each.ids) < self.request.max_tokens]


class Decoder(Protocol):
    """Runs the model and keeps its cache. Nothing is shared between jobs, so no job sees an older version's prefix."""

    def most_cached_tokens(self, job: Job) -> int:
        """What the job's cache comes to if every live answer runs to its limit."""

    def prefill(self, jobs: Sequence[Job]) -> Tensor:
        """Compute each prompt once. Return a row of logits for each job."""

    def decode(self, jobs: Sequence[Job]) -> Tensor:
        """Feed the last token of every live answer of every running job. Return a row of logits for each."""

    def release(self, job: Job) -> None: ...
