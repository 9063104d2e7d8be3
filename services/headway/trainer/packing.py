"""Splitting a batch into packs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from headway.episodes.group import Segment
from headway.policy.module import Policy
from headway.trainer.samples import Sample

_EFFICIENT_TOKENS = {"cpu": 1024, "cuda": 16384}
_SHARE_OF_FREE_MEMORY = 0.4


@dataclass(frozen=True)
class PackSize:
    target: int
    """Groups are joined up to this many tokens. A larger pack is no faster for each token."""
    limit: int
    """A group is split only above this many, because each part computes the prompt again."""
    context_cost: float = 0.0
    """Each episode keeps a copy of its prompt's keys and values, at this share of a token for each token."""
    recompute_above: float = math.inf
    """A pack with more tokens than this, which is one long episode, keeps only each layer's input for the way back."""

    @classmethod
    def derive(cls, policy: Policy) -> Self:
        """Call it when the weights are loaded, and the gradients and Adam's state are yet to come."""
        if not policy.is_fast:  # Each episode is its own row, with its own full logits.
            return cls(1, 1)
        config, hardware = policy.model.config, policy.hardware
        inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
        kept_by_a_layer = 16 * config.hidden_size + 4 * inner
        bytes_per_token = 4 * config.num_hidden_layers * kept_by_a_layer
        free = hardware.free_bytes() - 4 * sum(weight.nbytes for weight in policy.parameters())
        limit = max(256, int(_SHARE_OF_FREE_MEMORY * free / bytes_per_token))
        target = min(limit, _EFFICIENT_TOKENS[hardware.device.type])
        return cls(target, limit, 2 * policy.key_width / kept_by_a_layer, recompute_above=limit)

    def too_large(self, pack: Sequence[Sample]) -> Self | None:
        """The size to try after that pack ran out of memory. None if nothing would make it smaller."""
        tokens = tokens_of(pack)
        if len(pack) == 1 and tokens > self.recompute_above:
            return None
        half = min(tokens, self.limit) // 2
        return replace(
            self, target=min(self.target, half), limit=half, recompute_above=min(self.recompute_above, tokens // 2)
        )


def tokens_of(pack: Sequence[Sample]) -> int:
    return _tokens({segment for sample in pack for segment in sample.track.path})


def split_into_packs(groups: Iterable[Sequence[Sample]], size: PackSize) -> Iterator[list[Sample]]:
    """An episode is never split: one that is over the limit by itself gets a pack of its own."""
    pack: list[Sample] = []
    total = 0.0
    for part, tokens in (piece for group in groups for piece in _parts(group, size)):
        if pack and total + tokens > size.target:
            yield pack
            pack, total = [], 0.0
        pack, total = pack + part, total + tokens
    if pack:
        yield pack


def _parts(group: Sequence[Sample], size: PackSize) -> Iterator[tuple[list[Sample], float]]:
    part: list[Sample] = []
    segments: set[Segment] = set()
    copies = 0.0
    for sample in group:
        copy = size.context_cost * _tokens(sample.track.path[:-1])
        if part and _tokens(segments.union(sample.track.path)) + copies + copy > size.limit:
            yield part, _tokens(segments) + copies
            part, segments, copies = [], set(), 0.0
        part.append(sample)
        copies += copy
        segments.update(sample.track.path)
    if part:
        yield part, _tokens(segments) + copies


def _tokens(segments: Iterable[Segment]) -> int:
    return sum(len(segment.ids) for segment in segments)
