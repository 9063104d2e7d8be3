"""Sampling on the model's device, whose result the host reads only when it needs to.

Letters name dimensions: S sequences, V the vocabulary, N blocks of it, B a block's tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from headway.policy.hardware import Hardware
from headway.policy.head import LOG2_E, in_float32
from headway.rollout.engines.job import Job

_BLOCK = 128


class Sampled:
    """One more token for each live answer of the jobs."""

    def __init__(self, jobs: Sequence[Job], logits_SV: Tensor, version: int, hardware: Hardware) -> None:
        self.version = version
        self.rows = [(job, answer) for job in jobs for answer in job.live]
        seeds = np.array([seed for job in jobs for seed in job.live.values()], np.uint64)
        counts = [len(job.live) for job in jobs]
        sharpness = np.repeat([LOG2_E / job.request.temperature for job in jobs], counts)
        uniforms = uniform_pairs(seeds, np.repeat([job.length for job in jobs], counts))
        settings_S3 = hardware.upload(np.column_stack([sharpness, uniforms]).astype(np.float32))
        self.ids_S, logprobs_S = pick(logits_SV, settings_S3[:, :1], settings_S3[:, 1:], hardware)
        self._on_host = [each.to("cpu", non_blocking=True) for each in (self.ids_S, logprobs_S)]
        self._copied = None if hardware.is_cpu else torch.cuda.current_stream().record_event()

    def read(self) -> tuple[list[int], list[float]]:
        """The ids and their logprobs. It waits for these, and not for what the device was given after them."""
        if self._copied:
            self._copied.synchronize()
        return self._on_host[0].tolist(), self._on_host[1].tolist()


def uniform_pairs(seeds_S: NDArray[np.uint64], counts_S: NDArray[np.int64]) -> NDArray[np.float64]:
    """Two numbers above 0 and at most 1, from that place in each seed's SplitMix64 stream."""
    bits = seeds_S + (counts_S + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits.view(np.uint32).reshape(-1, 2) + 1.0) / 2**32


def pick(logits_SV: Tensor, sharpness_S1: Tensor, uniforms_S2: Tensor, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """Choose a block by its share and then a token in it, which takes no running sum over the whole vocabulary."""
    if missing := -logits_SV.shape[1] % _BLOCK:
        logits_SV = pad(logits_SV, (0, missing), value=-torch.inf)
    logits_SNB = logits_SV.unflatten(1, (-1, _BLOCK))
    torch._dynamo.mark_static(logits_SNB, [1, 2])
    top_S1, shares_SN = hardware.compiled(_block_shares)(logits_SNB, sharpness_S1.contiguous())
    block_S1 = _invert(shares_SN, uniforms_S2[:, :1])
    logits_SB = logits_SNB.gather(1, block_S1[..., None].expand(-1, 1, _BLOCK)).squeeze(1)
    lowered_SB = (logits_SB - top_S1) * sharpness_S1
    offset_S1 = _invert(lowered_SB.exp2(), uniforms_S2[:, 1:])
    logprobs_S = (lowered_SB.gather(1, offset_S1).squeeze(1) - shares_SN.sum(1).log2()) / LOG2_E
    return (block_S1 * _BLOCK + offset_S1).squeeze(1), logprobs_S


def _block_shares(logits_SNB: Tensor, sharpness_S1: Tensor) -> tuple[Tensor, Tensor]:
    top_S1 = logits_SNB.amax(2).amax(1, keepdim=True).float()
    return top_S1, in_float32(logits_SNB).sub_(top_S1[..., None]).mul_(sharpness_S1[..., None]).exp2_().sum(2)


def _invert(weights: Tensor, uniforms_S1: Tensor) -> Tensor:
    """A GPU's running sum may waver where it should be level, so a weight of zero is ruled out by name."""
    running = weights.cumsum(1) * (weights > 0)
    return (running >= uniforms_S1 * running.amax(1, keepdim=True)).to(torch.uint8).argmax(1, keepdim=True)
