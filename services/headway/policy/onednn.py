"""Matrix products on an x86 CPU by oneDNN, on weights that are first laid out as its kernels read them.

torch's own float32 product is MKL's, which lays weights out anew for each block of rows and is slow on AMD's cores.
"""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_PRESENT = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def can_pack(weight: Tensor) -> bool:
    return (
        _PRESENT and weight.is_cpu and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def pack(weight: Tensor, typical_rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), typical_rows)
    return packed


def packed_linear(rows: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
    return result


def times_transposed(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` on any device, with no gradient. In bfloat16, torch goes to oneDNN by itself."""
    if weight.dtype == torch.float32 and len(rows) >= 256 and can_pack(weight):  # Fewer do not repay the packing.
        return packed_linear(rows, pack(weight, len(rows)))
    return rows @ weight.T


def train_through_onednn(model: nn.Module) -> None:
    """For a model that computes in float32."""
    for layer in model.modules():
        if type(layer) is nn.Linear and can_pack(layer.weight):
            vars(layer)["forward"] = partial(_linear, layer)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    rows: Tensor = _Product.apply(inputs.flatten(0, -2), layer.weight)  # type: ignore[no-untyped-call]
    outputs: Tensor = rows.unflatten(0, inputs.shape[:-1])
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return times_transposed(rows, weight)

    @staticmethod
    def backward(ctx: Any, by_result: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        return times_transposed(by_result, weight.T), by_result.T @ rows
