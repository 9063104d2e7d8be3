"""The fast decoder: one forward pass for all jobs, and each prompt's cache held once for its whole group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headway.policy.attention import TreeAttention
from headway.policy.module import Policy
from headway.policy.pack import Span
from headway.rollout.engines.interface import Answer
from headway.rollout.engines.job import Job
from headway.rollout.engines.paged_attention import Reading, paged_attention
from headway.rollout.engines.pages import Chain, PagePool


class PagedDecoder:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._prompt_pool = PagePool(64, self.cache_dtype(policy))
        self._answer_pool = PagePool(32, self.cache_dtype(policy))
        self._prompts: dict[Job, Chain] = {}
        self._answers: dict[Answer, Chain] = {}

    @staticmethod
    def cache_dtype(policy: Policy) -> torch.dtype:
        """On a CPU, attention's small products gain nothing from bfloat16."""
        return torch.float32 if policy.hardware.is_cpu else policy.hardware.dtype

    def most_cached_tokens(self, job: Job) -> int:
        return len(job.request.prompt) + len(job.live) * job.request.max_tokens

    def prefill(self, jobs: Sequence[Job]) -> Tensor:
        prompts = [job.request.prompt for job in jobs]
        slots: list[int] = []
        for job, prompt in zip(jobs, prompts, strict=True):
            self._prompts[job] = Chain(start=0)
            slots += self._prompt_pool.extend(self._prompts[job], len(prompt))
        slots_T = self._tensor(slots)
        within_prompts = TreeAttention([Span(len(prompt)) for prompt in prompts])

        def attention(
            layer: int, query_QTD: Tensor, key_HTD: Tensor, value_HTD: Tensor, scale: float, window: int | None
        ) -> Tensor:
            self._prompt_pool.write(layer, slots_T, key_HTD, value_HTD)
            return within_prompts(layer, query_QTD, key_HTD, value_HTD, scale, window)

        ids_T = self._tensor([token for prompt in prompts for token in prompt])
        positions_T = self._tensor([position for prompt in prompts for position in range(len(prompt))])
        last_places = self._tensor([len(prompt) for prompt in prompts]).cumsum(0) - 1
        return self._policy.head.forward(self._policy.hidden_states(ids_T, positions_T, attention)[last_places])

    def decode(self, jobs: Sequence[Job]) -> Tensor:
        live = {answer: job for job in jobs for answer in job.live}
        self._answer_pool.free([self._answers.pop(answer) for answer in list(self._answers) if answer not in live])
        slots, positions = [], []
        prompt_readers: dict[Chain, list[int]] = {self._prompts[job]: [] for job in jobs}
        answer_readers: dict[Chain, list[int]] = {}
        for row, (answer, job) in enumerate(live.items()):
            chain = self._answers.setdefault(answer, Chain(start=len(job.request.prompt)))
            positions.append(chain.start + chain.length)
            slots += self._answer_pool.extend(chain, 1)
            prompt_readers[self._prompts[job]].append(row)
            answer_readers[chain] = [row]
        slots_S, positions_S = self._tensor(slots), self._tensor(positions)
        readings = [
            Reading(self._prompt_pool, prompt_readers, positions_S),
            Reading(self._answer_pool, answer_readers, positions_S),
        ]

        def attention(
            layer: int, query_QTD: Tensor, key_HTD: Tensor, value_HTD: Tensor, scale: float, window: int | None
        ) -> Tensor:
            self._answer_pool.write(layer, slots_S, key_HTD, value_HTD)
            query_SHGD = query_QTD.transpose(0, 1).unflatten(1, (len(key_HTD), -1)).to(self._answer_pool.dtype) * scale
            return paged_attention(readings, layer, query_SHGD, window).flatten(1, 2).to(value_HTD.dtype)

        ids_S = self._tensor([answer.ids[-1] for answer in live])
        return self._policy.head.forward(self._policy.hidden_states(ids_S, positions_S, attention))

    @torch.inference_mode()
    def release(self, job: Job) -> None:
        """Its answers' pages are freed with the others that have ended, at the next decode step."""
        self._prompt_pool.free([self._prompts.pop(job)])

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._policy.hardware.device)
