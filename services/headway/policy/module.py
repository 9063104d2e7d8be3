"""The policy: a transformers model, and the two ways to score a pack with it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from headway.policy.attention import Attention, TreeAttention
from headway.policy.hardware import Hardware
from headway.policy.head import Scores, chunked_head, score_logits
from headway.policy.pack import Pack, Track


class Policy(nn.Module):
    """The head is called inside `forward`, because a sharded model has its weights only within its root's call."""

    def __init__(self, model: Any, hardware: Hardware) -> None:
        super().__init__()
        self.model = model
        self.hardware = hardware
        self.is_fast = False
        """Whether the model runs on our attention and head. If not, it runs only as transformers wrote it."""
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def forward(self, pack: Pack, temperature: float) -> Scores:
        with self.hardware.autocast():
            if not self.is_fast:
                parts = [self._score_plainly(track, temperature) for track in pack.tracks]
                return Scores(*map(torch.cat, zip(*parts, strict=True)))
            hidden_TE = self.hidden_states(pack.ids_T, pack.positions_T, TreeAttention(pack.spans))
        hidden_KE = hidden_TE.index_select(0, pack.sources_K)
        return chunked_head(hidden_KE, self.head.weight, pack.targets_K, temperature, self.hardware.dtype)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Within it, each layer is computed again in the backward pass.

        transformers' own switch works only in training mode, which would turn dropout on.
        """
        layers = [each for each in self.modules() if isinstance(each, GradientCheckpointingLayer)]
        for layer in layers:
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    @property
    def head(self) -> nn.Linear:
        head: nn.Linear = self.model.get_output_embeddings()
        return head

    @property
    def key_width(self) -> int:
        """The numbers in one token's keys, in one layer."""
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return int((getattr(config, "num_key_value_heads", None) or heads) * head_size)

    def hidden_states(self, ids_T: Tensor, positions_T: Tensor, attention: Attention) -> Tensor:
        """The fast path, up to the head."""
        output = self.model.base_model(
            input_ids=ids_T[None], position_ids=positions_T[None], use_cache=False, headway_attention=attention
        )
        hidden_TE: Tensor = output.last_hidden_state.squeeze(0)
        return hidden_TE

    def plain_forward(self, ids_BT: Tensor, last: int, **options: Any) -> Any:
        """The model's own output. Its logits cover at least the `last` positions."""
        return self.model(input_ids=ids_BT, **options, **({"logits_to_keep": last} if self._trims_logits else {}))

    def named_weights(self) -> dict[str, Tensor]:
        """Under their transformers names. Tied weights appear once."""
        return dict(self.model.named_parameters())

    def _score_plainly(self, track: Track, temperature: float) -> Scores:
        device = self.hardware.device
        ids_T = torch.from_numpy(np.concatenate([segment.ids for segment in track.path], dtype=np.int64)).to(device)
        scored = np.concatenate([segment.trained & (segment in track.scored) for segment in track.path])
        places_K = torch.from_numpy(np.flatnonzero(scored)).to(device)
        logits = self.plain_forward(ids_T[None, :-1], len(scored) - int(places_K[0]), use_cache=False).logits[0]
        return score_logits(logits[places_K - len(scored)], ids_T[places_K], temperature)
