"""Splitting a batch into packs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from headway.episodes.group import Segment
from headway.policy.module import Policy
from headway.policy.tree_attention import CONTEXT_COPIES
from headway.trainer.samples import Sample

_EFFICIENT_TOKENS = {"cpu": 2048, "cuda": 16384}


@dataclass(frozen=True)
class PackSize:
    target: int
    """Groups are joined up to this many tokens. A larger pack is no faster for each token."""
    limit: int
    """A group is split only above this many, because each part computes the prompt again."""
    recompute_above: float = math.inf
    """A pack with more tokens than this, which is one long episode, keeps only each layer's input for the way back."""

    @classmethod
    def derive(cls, policy: Policy, activation_bytes: int) -> Self:
        if not policy.is_fast:  # Each episode is its own row, with its own full logits.
            return cls(1, 1)
        limit = max(256, activation_bytes // _kept_bytes_per_token(policy))
        return cls(min(limit, _EFFICIENT_TOKENS[policy.hardware.device.type]), limit, recompute_above=limit)

    def too_large(self, pack: Sequence[Sample]) -> Self | None:
        """The size to try after that pack ran out of memory. None if nothing would make it smaller."""
        tokens = tokens_of(pack)
        if len(pack) == 1 and tokens > self.recompute_above:
            return None
        half = min(tokens, self.limit) // 2
        return replace(
            self, target=min(self.target, half), limit=half, recompute_above=min(self.recompute_above, tokens // 2)
        )


def _kept_bytes_per_token(policy: Policy) -> int:
    """For the backward pass. The residual stream and its norms are in float32 whatever the precision."""
    config, hardware, (key_heads, head_size) = policy.model.config, policy.hardware, policy.key_shape
    queries, keys = config.num_attention_heads * head_size, key_heads * head_size
    inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
    if hardware.compiler:  # It keeps little but the inputs of products.
        wide, narrow = 3 * config.hidden_size, 2 * config.hidden_size + 4 * queries + 3 * keys + 3 * inner
    else:
        wide = 8 * config.hidden_size + 2 * (queries + keys)
        narrow = 5 * config.hidden_size + 3 * queries + 2 * (1 + CONTEXT_COPIES) * keys + 4 * inner
    size = hardware.dtype.itemsize
    return int(config.num_hidden_layers * (4 * wide + size * narrow) + size * config.vocab_size)


def tokens_of(pack: Sequence[Sample]) -> int:
    return _tokens({segment for sample in pack for segment in sample.track.path})


def split_into_packs(groups: Iterable[Sequence[Sample]], size: PackSize) -> Iterator[list[Sample]]:
    """An episode is never split: one that is over the limit by itself gets a pack of its own."""
    pack: list[Sample] = []
    total = 0
    for part, tokens in (piece for group in groups for piece in _parts(group, size)):
        if pack and total + tokens > size.target:
            yield pack
            pack, total = [], 0
        pack, total = pack + part, total + tokens
    if pack:
        yield pack


def _parts(group: Sequence[Sample], size: PackSize) -> Iterator[tuple[list[Sample], int]]:
    part: list[Sample] = []
    segments: set[Segment] = set()
    for sample in group:
        if part and _tokens(segments.union(sample.track.path)) > size.limit:
            yield part, _tokens(segments)
            part, segments = [], set()
        part.append(sample)
        segments.update(sample.track.path)
    if part:
        yield part, _tokens(segments)


def _tokens(segments: Iterable[Segment]) -> int:
    return sum(len(segment.ids) for segment in segments)
