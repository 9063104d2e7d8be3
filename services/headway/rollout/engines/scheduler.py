"""Continuous batching: jobs join the decode batch as soon as there is room, and answers leave it as they end."""

from collections import deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from headway.errors import RunFailedError
from headway.policy.head import log_distribution
from headway.policy.module import Policy
from headway.rollout.engines.job import Decoder, Job
from headway.rollout.engines.packed_linear import pack_linear_layers
from headway.rollout.engines.paged import PagedDecoder
from headway.rollout.engines.plain import PlainDecoder

# Past this many rows a matrix product is no faster for each row, and more would only delay the oldest groups.
_MOST_ROWS = {"cpu": 128, "cuda": 1024}
_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}
_CACHE_SHARE_OF_FREE_MEMORY = 0.2


class Scheduler:
    def __init__(self, policy: Policy, cache_tokens: int | None = None) -> None:
        self.version = 0
        self._policy = policy
        pack_linear_layers(policy)
        self._decoder: Decoder = PagedDecoder(policy) if policy.is_fast else PlainDecoder(policy)
        self._cache_tokens = cache_tokens or _cache_tokens(policy)
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        elif job in self._running:
            self._leave(job)

    @torch.no_grad()
    def set_weights(self, tensors: Mapping[str, Tensor], version: int) -> None:
        """Copied in place, so tied weights stay tied. Answers in flight keep their cache."""
        ours = self._policy.named_weights()
        if ours.keys() != tensors.keys():
            raise RunFailedError(f"the engine's and trainer's weights differ in {sorted(ours.keys() ^ tensors.keys())}")
        for name, weight in ours.items():
            weight.copy_(tensors[name])
        pack_linear_layers(self._policy)
        self.version = version

    @torch.inference_mode()
    def step(self) -> None:
        """Start the jobs that fit, or else add one token to every live answer."""
        if starting := self._admit():
            answers = torch.tensor([len(job.live) for job in starting], device=self._policy.hardware.device)
            self._sample(starting, self._decoder.prefill(starting).repeat_interleave(answers, dim=0))
        else:
            self._sample(list(self._running), self._decoder.decode(self._running))

    def _admit(self) -> list[Job]:
        """Take jobs in order. Room for their longest answers is set aside, so a job never has to give way."""
        device = self._policy.hardware.device.type
        rows = sum(len(job.live) for job in self._running)
        cached = sum(map(self._decoder.most_cached_tokens, self._running))
        prefill = 0
        starting = []
        while self._waiting and rows < _MOST_ROWS[device] and prefill < _PREFILL_TOKENS[device]:
            job = self._waiting[0]
            cached += self._decoder.most_cached_tokens(job)
            if self._running and cached > self._cache_tokens:
                break
            rows, prefill = rows + len(job.live), prefill + len(job.request.prompt)
            starting.append(self._waiting.popleft())
            self._running.append(job)
        return starting

    def _sample(self, jobs: Sequence[Job], logits_SV: Tensor) -> None:
        temperatures = [[job.request.temperature] for job in jobs for _ in job.live]
        uniforms = [[uniform] for job in jobs for uniform in job.next_uniforms()]
        logprobs_SV = log_distribution(logits_SV, torch.tensor(temperatures, device=logits_SV.device))
        ids_S1 = pick(logprobs_SV, torch.tensor(uniforms, device=logits_SV.device))
        logprobs_S = logprobs_SV.gather(1, ids_S1).squeeze(1)
        if not logprobs_S.isfinite().all():
            raise RunFailedError(f"the model's logits are not finite at version {self.version}")
        ids, logprobs, start = ids_S1.squeeze(1).tolist(), logprobs_S.tolist(), 0
        for job in jobs:
            rows = slice(start, start + len(job.live))
            job.extend(ids[rows], logprobs[rows], self.version)
            start = rows.stop
            if not job.live:
                self._leave(job)
                job.on_done()

    def _leave(self, job: Job) -> None:
        self._running.remove(job)
        self._decoder.release(job)


def pick(logprobs_SV: Tensor, uniforms_S1: Tensor) -> Tensor:
    """Sample by inverting the cumulative distribution, which takes one random number a row, not one a logit."""
    cumulative_SV = logprobs_SV.exp().cumsum_(-1)
    # Above zero and at most the total, so that a token of no probability is never the first to reach it.
    reach_S1 = (1 - uniforms_S1).clamp_(min=2**-24) * cumulative_SV[:, -1:]
    return torch.searchsorted(cumulative_SV, reach_S1).clamp_(max=logprobs_SV.shape[1] - 1)


def _cache_tokens(policy: Policy) -> int:
    layers = policy.model.config.get_text_config().num_hidden_layers
    bytes_per_token = 2 * layers * policy.key_width * PagedDecoder.cache_dtype(policy).itemsize
    return int(_CACHE_SHARE_OF_FREE_MEMORY * policy.hardware.free_bytes() / bytes_per_token)
