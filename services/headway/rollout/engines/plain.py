"""The decoder for any model: transformers' own forward pass and cache, one job at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from headway.errors import BadInputError
from headway.policy.module import Policy
from headway.rollout.engines.interface import Answer
from headway.rollout.engines.job import Job


@dataclass
class _State:
    keyword: str
    """What the model calls its cache. That differs between models, and between releases of transformers."""
    cache: Any
    rows: dict[Answer, int]


class PlainDecoder:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._device = policy.hardware.device
        self._states: dict[Job, _State] = {}

    def most_cached_tokens(self, job: Job) -> int:
        return len(job.live) * (len(job.request.prompt) + job.request.max_tokens)

    def prefill(self, jobs: Sequence[Job]) -> Tensor:
        return torch.cat([self._prefill(job) for job in jobs])

    def decode(self, jobs: Sequence[Job]) -> Tensor:
        return torch.cat([self._decode(job) for job in jobs])

    def release(self, job: Job) -> None:
        del self._states[job]

    def _prefill(self, job: Job) -> Tensor:
        output = self._policy.plain_forward(torch.tensor([job.request.prompt], device=self._device), 1, use_cache=True)
        keyword = next((name for name, value in output.items() if isinstance(value, Cache)), None)
        if keyword is None:
            raise BadInputError(f"a {self._policy.model.config.model_type} model keeps no cache to generate with")
        self._states[job] = _State(keyword, output[keyword], dict.fromkeys(job.live, 0))
        logits_1V: Tensor = output.logits[:, -1]
        return logits_1V

    def _decode(self, job: Job) -> Tensor:
        state = self._states[job]
        rows = {answer: row for row, answer in enumerate(job.live)}
        if rows != state.rows:  # Copy the prompt's row for each answer, or drop the rows of those that have ended.
            state.cache.reorder_cache(torch.tensor([state.rows[answer] for answer in job.live], device=self._device))
            state.rows = rows
        ids_S1 = torch.tensor([answer.ids[-1:] for answer in job.live], device=self._device)
        output = self._policy.plain_forward(ids_S1, 1, use_cache=True, **{state.keyword: state.cache})
        logits_SV: Tensor = output.logits[:, -1]
        return logits_SV
