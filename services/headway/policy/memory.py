"""How much memory an engine's cache and a trainer's packs may take, from the model and the device."""

from dataclasses import dataclass
from typing import Self

import torch

from headway.policy.module import Policy
from headway.runtime.service import Service

_GIB = 1 << 30
_HELD_BY_A_PROCESS = 1 * _GIB
"""A CUDA context, with its libraries and graphs."""
_ENGINE_SCRATCH_SHARE = 0.25
"""Of an engine's part, this much, and at most 3 GiB, is for a pass's activations and logits."""


@dataclass(frozen=True)
class Tenants:
    """The processes of a run that share one device."""

    engines: int
    trainer: bool

    @classmethod
    def beside(cls, service: Service) -> Self:
        if service.shares_its_device:
            return cls(service.spec.rollout.replicas, trainer=True)
        return cls(int(service.role == "rollout"), service.role == "trainer")


@dataclass(frozen=True)
class Budget:
    cache: int
    """For each engine."""
    activations: int
    trainer: int
    """All that the trainer may take."""


def stages_updates(device_bytes: int, weight_bytes: int) -> bool:
    """Whether an engine has room to take new weights onto its GPU while it goes on with the old ones."""
    return weight_bytes < device_bytes / 10


def split_gpu(device_bytes: int, parameters: int, itemsize: int, tenants: Tenants) -> Budget:
    """It depends on no reading of free memory, so processes that start at any time agree on it."""
    weights = parameters * itemsize
    engine = _HELD_BY_A_PROCESS + weights * (1 + stages_updates(device_bytes, weights))
    trainer = _HELD_BY_A_PROCESS + parameters * 16 + weights  # Weights, gradients, two moments, and a copy to compute.
    spare = max(0, 0.95 * device_bytes - tenants.engines * engine - tenants.trainer * trainer)
    part = spare / (bool(tenants.engines) + tenants.trainer)
    each = part / max(1, tenants.engines)
    # Packs differ in size, which leaves holes in torch's pool.
    return Budget(int(each - min(3 * _GIB, _ENGINE_SCRATCH_SHARE * each)), int(0.8 * part), int(trainer + part))


def cache_bytes(policy: Policy, tenants: Tenants) -> int:
    """Call it when the weights are loaded. What is free counts too, because another program may hold the rest."""
    free = policy.hardware.free_bytes()
    return int(0.2 * free if policy.hardware.is_cpu else min(0.8 * free, _budget(policy, tenants).cache))


def activation_bytes(policy: Policy, tenants: Tenants) -> int:
    """Call it when the weights are loaded, and the gradients and Adam's state are yet to come."""
    free = policy.hardware.free_bytes() - 4 * sum(weight.nbytes for weight in policy.parameters())
    return int(0.4 * free if policy.hardware.is_cpu else min(0.8 * free, _budget(policy, tenants).activations))


def confine_trainer(policy: Policy, tenants: Tenants) -> None:
    """torch's pool grows until the GPU is full. A trainer can halve its packs at a limit, and an engine cannot."""
    if tenants.engines and not policy.hardware.is_cpu:
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, _budget(policy, tenants).trainer / policy.hardware.gpu_bytes())
        )


def _budget(policy: Policy, tenants: Tenants) -> Budget:
    parameters = sum(weight.numel() for weight in policy.parameters())
    return split_gpu(policy.hardware.gpu_bytes(), parameters, policy.hardware.dtype.itemsize, tenants)
