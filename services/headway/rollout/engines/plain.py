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

    def cached_tokens(self, prompt: int, answers: int, length: int) -> int:
        return answers * (prompt + length)

    def prefill(self, jobs: Sequence[Job]) -> Tensor:
        return torch.cat([self._prefill(job) for job in jobs])

    def decode(self, jobs: Sequence[Job], ids_S: Tensor) -> Tensor:
        return torch.cat(list(map(self._decode, jobs, ids_S[:, None].split([len(job.live) for job in jobs]))))

    def keep_only(self, jobs: Sequence[Job]) -> None:
        self._states = {job: self._states[job] for job in jobs if job in self._states}

    def _prefill(self, job: Job) -> Tensor:
        """Answers that have not begun share one row."""
        rows = {answer: row if job.length else 0 for row, answer in enumerate(job.live)}
        sequences = {row: [*job.request.prompt, *answer.ids] for answer, row in rows.items()}
        output = self._policy.plain_forward(torch.tensor([*sequences.values()], device=self._device), 1, use_cache=True)
        keyword = next((name for name, value in output.items() if isinstance(value, Cache)), None)
        if keyword is None:
            raise BadInputError(f"a {self._policy.model.config.model_type} model keeps no cache to generate with")
        self._states[job] = _State(keyword, output[keyword], rows)
        logits_SV: Tensor = output.logits[:, -1].expand(len(rows), -1)
        return logits_SV

    def _decode(self, job: Job, ids_S1: Tensor) -> Tensor:
        state = self._states[job]
        rows = {answer: row for row, answer in enumerate(job.live)}
        if rows != state.rows:  # Copy the prompt's row for each answer, or drop the rows of those that have ended.
            state.cache.reorder_cache(torch.tensor([state.rows[answer] for answer in job.live], device=self._device))
            state.rows = rows
        output = self._policy.plain_forward(ids_S1, 1, use_cache=True, **{state.keyword: state.cache})
        logits_SV: Tensor = output.logits[:, -1]
        return logits_SV
