"""Continuous batching: jobs join the decode batch as soon as there is room, and answers leave it as they end.

A GPU is given each step before the last one's tokens are read, so it never waits for the host. An answer that has
ended is then carried for one step more, whose token is dropped.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from headway.errors import RunFailedError
from headway.policy.module import Policy
from headway.rollout.engines.decoders import MOST_ROWS, PREFILL_TOKENS, make_decoder
from headway.rollout.engines.interface import Request
from headway.rollout.engines.job import Job
from headway.rollout.engines.projections import fuse_projections
from headway.rollout.engines.sampling import Sampled
from headway.runtime.timing import TimeSpent

TIME = TimeSpent("rollout", "The engine's time: to prefill, decode, load weights, and wait for work")

_TOKENS_AHEAD = 64
"""A job starts when all could grow by this much. Room for the longest answers would leave most of the cache empty."""
_MOST_TOKENS_OF_A_JOB = 32768
"""One that gave way is computed again in a single pass."""
_STEPS_BETWEEN_PREFILLS = 8
"""A prefill runs in no graph, so on a GPU even a short one takes as long as several decode steps."""


class Scheduler:
    def __init__(self, policy: Policy, cache_tokens: int) -> None:
        self.version = 0
        self._policy = policy
        self._projections = fuse_projections(policy) if policy.is_fast else []
        self._decoder = make_decoder(policy, cache_tokens)
        self._cache_tokens = cache_tokens
        self._most_rows = MOST_ROWS[policy.hardware.device.type]
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._unread: Sampled | None = None
        self._steps_since_prefill = 0

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running or self._unread)

    def parts_of(self, request: Request) -> list[slice]:
        """A job must be able to end with the cache to itself, so a larger request is split. Any thread may ask."""
        size = min(request.answers, self._most_rows, max(1, _MOST_TOKENS_OF_A_JOB // request.max_tokens))
        while (
            size > 1 and self._decoder.cached_tokens(len(request.prompt), size, request.max_tokens) > self._cache_tokens
        ):
            size = math.ceil(size / 2)
        return [slice(start, start + size) for start in range(0, request.answers, size)]

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        job.live.clear()
        self._forget(job)

    @torch.no_grad()
    def set_weights(self, tensors: Mapping[str, Tensor], version: int) -> None:
        """Copied in place, so tied weights stay tied and graphs stay right. Answers in flight keep their cache."""
        ours = self._policy.named_weights()
        if ours.keys() != tensors.keys():
            raise RunFailedError(f"the engine's and trainer's weights differ in {sorted(ours.keys() ^ tensors.keys())}")
        with TIME.on("load"):
            for name, weight in ours.items():
                weight.copy_(tensors[name])
            for projection in self._projections:
                projection.refresh()
            self._policy.hardware.synchronize()
        self.version = version

    @torch.no_grad()
    def step(self) -> None:
        """Start the jobs that fit, or else add one token to every live answer."""
        too_soon = self._policy.hardware.kernels and 0 < self._steps_since_prefill < _STEPS_BETWEEN_PREFILLS
        starting = [] if self._running and too_soon else self._admit()
        self._steps_since_prefill = 0 if starting else self._steps_since_prefill + 1
        with TIME.on("prefill" if starting else "decode"):
            self._make_room()
            self._decoder.keep_only(self._running)
            earlier, self._unread = self._unread, self._launch(starting) if self._running else None
            if not self._policy.hardware.kernels:
                earlier, self._unread = self._unread, None
            if earlier:
                self._read(earlier)
            if not self._running:
                self._decoder.keep_only([])

    def _admit(self) -> list[Job]:
        rows = sum(len(job.live) for job in self._running)
        cached = sum(self._cached(job, _TOKENS_AHEAD) for job in self._running)
        prefill, starting = 0, []
        while self._waiting and prefill < PREFILL_TOKENS[self._policy.hardware.device.type]:
            job = self._waiting[0]
            rows, cached = rows + len(job.live), cached + self._cached(job, _TOKENS_AHEAD)
            if self._running and (rows > self._most_rows or cached > self._cache_tokens):
                break
            prefill += len(job.request.prompt) + len(job.live) * job.length
            starting.append(self._waiting.popleft())
            self._running.append(job)
        return starting

    def _make_room(self) -> None:
        """The newest jobs give way. They keep their tokens, from which their cache is computed again."""
        while len(self._running) > 1 and sum(self._cached(job, 0) for job in self._running) > self._cache_tokens:
            self._waiting.appendleft(self._running.pop())

    def _cached(self, job: Job, ahead: int) -> int:
        length = min(job.length + ahead, job.request.max_tokens)
        return self._decoder.cached_tokens(len(job.request.prompt), len(job.live), length)

    def _launch(self, starting: Sequence[Job]) -> Sampled:
        jobs = starting or self._running
        logits_SV = self._decoder.prefill(jobs) if starting else self._decoder.decode(jobs, self._last_ids())
        sampled = Sampled(jobs, logits_SV, self.version, self._policy.hardware)
        for job in jobs:
            job.length += 1
        self._running = [job for job in self._running if job.length < job.request.max_tokens]
        return sampled

    def _last_ids(self) -> Tensor:
        """Those that are not read yet are taken on the device. Here they stand as minus their row, less one."""
        unread = {answer: ~row for row, (_, answer) in enumerate(self._unread.rows)} if self._unread else {}
        ids = [unread.get(answer) or answer.ids[-1] for job in self._running for answer in job.live]
        ids_S = self._policy.hardware.upload(np.array(ids))
        return torch.where(ids_S < 0, self._unread.ids_S[(~ids_S).clamp(min=0)], ids_S) if self._unread else ids_S

    def _read(self, sampled: Sampled) -> None:
        ids, logprobs = sampled.read()
        if not math.isfinite(sum(logprobs)):
            raise RunFailedError(f"the model's logits are not finite at version {sampled.version}")
        for (job, answer), token, logprob in zip(sampled.rows, ids, logprobs, strict=True):
            if answer in job.live:
                job.extend(answer, token, logprob, sampled.version)
                if not job.live:
                    self._forget(job)
                    job.on_done()

    def _forget(self, job: Job) -> None:
        for jobs in (self._running, self._waiting):
            if job in jobs:
                jobs.remove(job)
