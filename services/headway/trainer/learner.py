"""One training step: advantages, packs, a gradient, an update."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headway.errors import RunFailedError
from headway.policy.loading import trial_pack
from headway.policy.module import Policy
from headway.policy.onednn import train_through_onednn
from headway.policy.pack import Pack
from headway.spec.models import Spec
from headway.trainer.algorithms import build_algorithm
from headway.trainer.algorithms.parts import Tokens
from headway.trainer.measures import Metrics, Observed, measure
from headway.trainer.packing import PackSize, split_into_packs, tokens_of
from headway.trainer.samples import Sample, ScoredGroup, samples_of
from headway.wire.control_pb2 import Drift

log = logging.getLogger(__name__)

_MOST_BAD_GRADIENTS_IN_A_ROW = 3
_STEPS_WITH_SMALL_PACKS = 20
"""Memory may have run out only because an engine on the same device had a peak."""
# The mean logprob gap that rounding can explain, with room to spare.
_AGREEMENT = {torch.float32: 0.05, torch.bfloat16: 0.25}


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    drift: Drift | None


class Learner:
    def __init__(self, policy: Policy, spec: Spec, pack_size: PackSize) -> None:
        self.policy = policy
        self._spec = spec
        self._algorithm = build_algorithm(spec.algorithm)
        self._pack_size = self._full_pack_size = pack_size
        self._small_packs_until = 0
        self.optimizer = torch.optim.AdamW(
            policy.parameters(),
            spec.algorithm.learning_rate,
            betas=(spec.algorithm.adam_beta1, spec.algorithm.adam_beta2),
            weight_decay=spec.algorithm.weight_decay,
            fused=True,
        )
        self._bad_gradients = 0
        if policy.is_fast and policy.hardware.compiler:
            self._compile()
        elif policy.is_fast and policy.hardware.dtype == torch.float32:
            train_through_onednn(policy)

    def step(
        self,
        batch: Sequence[ScoredGroup],
        version: int,
        pace: Callable[[], None] = lambda: None,
        before_update: Callable[[], None] = lambda: None,
    ) -> StepResult:
        """Train on the batch, from weights of `version`.

        `pace` is called many times in both passes. If it or `before_update` raises, no weight has changed.
        """
        settings = self._spec.algorithm
        learning_rate = settings.learning_rate * min(1, (version + 1) / max(1, settings.warmup_steps))
        try:
            loss, observed = self.accumulate_gradient(batch, version, pace)
            if observed:
                self._check_agreement(observed)
                before_update()
            norm = self.update(learning_rate) if observed else 0.0
        finally:
            self.optimizer.zero_grad()
        metrics, drift = measure(batch, version, observed)
        metrics |= {
            "loss": loss,
            "grad_norm": norm,
            "update_skipped": not math.isfinite(norm),
            "learning_rate": learning_rate,
        }
        return StepResult(metrics, drift)

    def accumulate_gradient(
        self, batch: Sequence[ScoredGroup], version: int, pace: Callable[[], None] = lambda: None
    ) -> tuple[float, Observed | None]:
        groups = samples_of(batch, self._algorithm.estimator)
        batch_tokens = sum(sample.track.scored_tokens for group in groups for sample in group)
        batch_episodes = sum(map(len, groups))
        if self._algorithm.loss.needs_advantage:
            groups = [[sample for sample in group if sample.advantage] for group in groups]

        def paced(saved: Tensor) -> Tensor:
            pace()
            return saved.detach()

        backward = partial(self._backward, version=version, batch_tokens=batch_tokens, batch_episodes=batch_episodes)
        if version >= self._small_packs_until:
            self._pack_size = self._full_pack_size
        # Every layer saves tensors and takes them back, so these hooks reach into both passes of any model.
        with torch.autograd.graph.saved_tensors_hooks(paced, paced):
            while (results := self._try_packs(groups, backward)) is None:
                self.optimizer.zero_grad()
                self._small_packs_until = version + _STEPS_WITH_SMALL_PACKS
        if not results:
            return 0.0, None
        return torch.stack([loss for loss, _ in results]).sum().item(), Observed.joined(
            [observed for _, observed in results]
        )

    def update(self, learning_rate: float) -> float:
        """Apply the gradient, unless it is not finite. Return its norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self._spec.algorithm.max_grad_norm).item()
        self._bad_gradients = 0 if math.isfinite(norm) else self._bad_gradients + 1
        if self._bad_gradients == _MOST_BAD_GRADIENTS_IN_A_ROW:
            raise RunFailedError(f"the gradient was NaN or infinite in {self._bad_gradients} steps in a row")
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        return norm

    def _compile(self) -> None:
        """Now, and not while the first batch grows stale. The compiler tunes for the first size that it sees."""
        self.policy.compile_layers()
        context = self.policy.model.config.max_position_embeddings
        pack = trial_pack(self.policy, max(4, min(self._pack_size.target // 3, context // 2, 1024)))
        with suppress(torch.OutOfMemoryError):  # The first step then finds a size that fits.
            self.policy(pack, self._spec.sampling.temperature).logprobs_K.sum().backward()
        self.optimizer.zero_grad()

    def _try_packs(
        self, groups: Sequence[Sequence[Sample]], backward: Callable[[Sequence[Sample]], tuple[Tensor, Observed]]
    ) -> list[tuple[Tensor, Observed]] | None:
        """None if memory ran out. The pack size is then smaller, and part of a gradient is left behind."""
        results = []
        for samples in split_into_packs(groups, self._pack_size):
            try:
                with (
                    self.policy.recomputing() if tokens_of(samples) > self._pack_size.recompute_above else nullcontext()
                ):
                    results.append(backward(samples))
            except torch.OutOfMemoryError:
                if not (smaller := self._pack_size.too_large(samples)):
                    raise RunFailedError(
                        f"one episode of {tokens_of(samples):,} tokens does not fit in memory, even with its "
                        "activations recomputed; lower sampling.maxTokens, or use a smaller model"
                    ) from None
                log.warning("a pack of %d tokens ran out of memory; trying %s", tokens_of(samples), smaller)
                self._pack_size = smaller
                return None
        return results

    def _backward(
        self, samples: Sequence[Sample], version: int, batch_tokens: int, batch_episodes: int
    ) -> tuple[Tensor, Observed]:
        upload, tracks = self.policy.hardware.upload, [sample.track for sample in samples]
        lengths = [track.scored_tokens for track in tracks]
        logprobs_K, entropy_K = self.policy(Pack.of(tracks), self._spec.sampling.temperature)
        sampled_K = upload(np.concatenate([track.sampled_logprobs for track in tracks]))
        advantages_K = upload(np.repeat([sample.advantage for sample in samples], lengths).astype(np.float32))
        log_ratio_K = (logprobs_K.detach() - sampled_K).clamp(-20, 20)
        weights_K = self._algorithm.correction(log_ratio_K.exp(), self._spec.algorithm.correction)
        loss = self._algorithm.loss.compute(
            Tokens(
                logprobs_K=logprobs_K,
                entropy_K=entropy_K,
                sampled_logprobs_K=sampled_K,
                advantages_K=advantages_K,
                weights_K=weights_K,
                episode_lengths=lengths,
                step=version + 1,
                batch_tokens=batch_tokens,
                batch_episodes=batch_episodes,
            )
        )
        loss.backward()
        fresh_K = torch.from_numpy(np.repeat([(track.versions == version).all() for track in tracks], lengths))
        return loss.detach(), Observed(log_ratio_K, entropy_K.detach(), weights_K == 0, fresh_K)

    def _check_agreement(self, observed: Observed) -> None:
        if not observed.fresh_K.any():
            return
        gap = observed.log_ratio_K[observed.fresh_K].abs().mean().item()
        # Rounding has outliers, so the mean of a handful of tokens gets more room.
        if gap > _AGREEMENT[self.policy.hardware.dtype] * max(1, 4 / math.sqrt(observed.fresh_K.sum())):
            raise RunFailedError(
                f"the engine and the trainer disagree: with the same weights, their logprobs differ by {gap:.3g} on "
                "average, so the gradient would be wrong. If this is rounding, set model.precision to float32"
            )
