"""The masked correction: importance weights inside a trust band, and none outside it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.spec import models
from headway.trainer.algorithms.parts import CORRECTIONS

if TYPE_CHECKING:
    from torch import Tensor


@CORRECTIONS.register("masked")
def masked(ratio_K: Tensor, settings: models.Correction) -> Tensor:
    return ratio_K * ((ratio_K >= settings.low) & (ratio_K <= settings.high))
