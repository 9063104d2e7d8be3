"""The policy: a transformers model, and the two ways to score a pack with it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from headway.policy.attention import Attention, Sealed
from headway.policy.hardware import Hardware
from headway.policy.head import Scores, chunked_head, score_logits
from headway.policy.pack import Pack, Track
from headway.policy.tree_attention import tree_attention


class Policy(nn.Module):
    """The head is called inside `forward`, because a sharded model has its weights only within its root's call."""

    def __init__(self, model: Any, hardware: Hardware) -> None:
        super().__init__()
        self.model = model
        self.hardware = hardware
        self.is_fast = False
        """Whether the model runs on our attention and head. If not, it runs only as transformers wrote it."""
        self._recomputes = False
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def forward(self, pack: Pack, temperature: float) -> Scores:
        with self.hardware.autocast():
            if not self.is_fast:
                parts = [self._score_plainly(track, temperature) for track in pack.tracks]
                return Scores(*map(torch.cat, zip(*parts, strict=True)))
            ids_T, positions_T = map(self.hardware.upload, (pack.tree.ids_T, pack.tree.positions_T))
            hidden_TE = self.hidden_states(ids_T, positions_T, tree_attention(pack.tree, self.hardware))
        return chunked_head(hidden_TE, self.head.weight, pack, temperature, self.hardware, self._recomputes)

    def compile_layers(self) -> None:
        """All layers share the compiled code, so it costs the same for a deep model as for one layer."""
        for layer in self._layers():
            vars(layer)["forward"] = self.hardware.compiled(layer.forward)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Within it, each layer and the head are computed again in the backward pass.

        transformers' own switch works only in training mode, which would turn dropout on.
        """
        forwards = {layer: layer.forward for layer in self._layers()}
        for layer, forward in forwards.items():
            vars(layer)["forward"] = partial(checkpoint, forward, use_reentrant=False)
        self._recomputes = True
        try:
            yield
        finally:
            self._recomputes = False
            for layer, forward in forwards.items():
                vars(layer)["forward"] = forward

    @property
    def head(self) -> nn.Linear:
        head: nn.Linear = self.model.get_output_embeddings()
        return head

    @property
    def key_shape(self) -> tuple[int, int]:
        """A layer's key heads, and the size of one."""
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return getattr(config, "num_key_value_heads", None) or heads, head_size

    def hidden_states(self, ids_T: Tensor, positions_T: Tensor, attention: Attention) -> Tensor:
        """The fast path, up to the head."""
        # Given ids, some models look through them for padding, which makes the host wait for the device.
        embedded = self.model.get_input_embeddings()(ids_T[None])
        output = self.model.base_model(
            inputs_embeds=embedded, position_ids=positions_T[None], use_cache=False, headway_attention=Sealed(attention)
        )
        hidden_TE: Tensor = output.last_hidden_state.squeeze(0)
        return hidden_TE

    def plain_forward(self, ids_BT: Tensor, last: int, **options: Any) -> Any:
        """The model's own output. Its logits cover at least the `last` positions."""
        return self.model(input_ids=ids_BT, **options, **({"logits_to_keep": last} if self._trims_logits else {}))

    def named_weights(self) -> dict[str, Tensor]:
        """Under their transformers names. Tied weights appear once."""
        return dict(self.model.named_parameters())

    def _layers(self) -> list[nn.Module]:
        return [each for each in self.modules() if isinstance(each, GradientCheckpointingLayer)]

    def _score_plainly(self, track: Track, temperature: float) -> Scores:
        ids, places = track.ids, track.scored_places
        ids_T, places_K = self.hardware.upload(ids), self.hardware.upload(places)
        logits = self.plain_forward(ids_T[None, :-1], len(ids) - int(places[0]), use_cache=False).logits[0]
        return score_logits(logits[places_K - len(ids)], ids_T[places_K], temperature)
