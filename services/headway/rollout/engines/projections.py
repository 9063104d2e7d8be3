"""The engine's linear layers: those that read the same input make one product, on a CPU with weights packed once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from headway.policy import onednn

# In every model on the fast path that has them, they are called in this order.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_TYPICAL_ROWS = 64


class Projection:
    """The first layer to be called computes for all. Their weights become views of one, so updates reach it."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._widths = [layer.out_features for layer in layers]
        self._weight = _joined([layer.weight for layer in layers])
        self._bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
        self._packed: Tensor | None = None
        self._waiting: tuple[Tensor, ...] = ()
        self.refresh()
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = self._take if index else self._compute

    def refresh(self) -> None:
        """Packed weights are a second copy, so call this when the weights have changed."""
        if onednn.can_pack(self._weight):
            self._packed = onednn.pack(self._weight, _TYPICAL_ROWS)

    def _compute(self, rows: Tensor) -> Tensor:
        if self._packed is None:
            product = linear(rows, self._weight, self._bias)
        else:
            product = onednn.packed_linear(rows, self._packed, self._bias)
        if len(self._widths) == 1:
            return product
        self._waiting = product.split(self._widths, -1)
        return self._take(rows)

    def _take(self, rows: Tensor) -> Tensor:
        part, self._waiting = self._waiting[0], self._waiting[1:]
        return part


def fuse_projections(model: nn.Module) -> list[Projection]:
    """For inference only."""
    groups = []
    for module in model.modules():
        layers = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
        groups += [[layers.pop(name) for name in names] for names in _SIBLINGS if layers.keys() >= set(names)]
        groups += [[layer] for layer in layers.values()]
    return [Projection(layers) for layers in groups]


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    whole = torch.cat([each.detach() for each in parameters])
    for parameter, part in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return nn.Parameter(whole, requires_grad=False)  # The compiler takes a parameter's shape to be fixed.
