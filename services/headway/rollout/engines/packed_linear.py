"""Linear layers whose weights are laid out for oneDNN ahead of time.

A plain product lays its weights out again on every call, and with a decode step's few rows that is much of its cost.
"""

import platform
from functools import partial

import torch
from torch import Tensor, nn

from headway.policy.module import Policy

_TYPICAL_ROWS = 64


def pack_linear_layers(policy: Policy) -> None:
    """For inference only. Each layer gets a second copy of its weights, so call this again when they change."""
    hardware = policy.hardware
    if not (policy.is_fast and hardware.is_cpu and platform.machine() == "x86_64"):
        return
    if not torch.backends.mkldnn.is_available():
        return
    if hardware.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for layer in policy.modules():
        if type(layer) is nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
            layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]


def _linear(packed: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
    return product
