"""A pack: the episodes of one forward pass, and which of their tokens are scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from headway.episodes.group import Segment
from headway.policy.tree import Indices, Tree


@dataclass(frozen=True)
class Track:
    """One episode's segments from its root, and those of them whose trained tokens are scored for this episode."""

    path: Sequence[Segment]
    scored: Sequence[Segment]

    @property
    def ids(self) -> Indices:
        return np.concatenate([segment.ids for segment in self.path], dtype=np.int64)

    @property
    def scored_places(self) -> Indices:
        return np.flatnonzero(np.concatenate([segment.trained & (segment in self.scored) for segment in self.path]))

    @property
    def sampled_logprobs(self) -> np.ndarray:
        return np.concatenate([segment.logprobs[segment.trained] for segment in self.scored])

    @property
    def versions(self) -> np.ndarray:
        return np.concatenate([segment.versions[segment.trained] for segment in self.scored])

    @property
    def scored_tokens(self) -> int:
        return sum(int(segment.trained.sum()) for segment in self.scored)


@dataclass(frozen=True)
class Pack:
    """The tree's tokens go in; the K trained tokens come out, in the order of the tracks."""

    tracks: Sequence[Track]
    tree: Tree
    sources_K: Indices
    """For each trained token, the place in the tree that predicts it."""
    targets_K: Indices

    @classmethod
    def of(cls, tracks: Sequence[Track]) -> Self:
        ids, scored = [track.ids for track in tracks], [track.scored_places for track in tracks]
        # Nothing is predicted from an episode's last token, so it need not be computed.
        tree = Tree.of([each[:-1] for each in ids])
        sources = [places[each - 1] for places, each in zip(tree.places, scored, strict=True)]
        targets = [tokens[each] for tokens, each in zip(ids, scored, strict=True)]
        return cls(tracks, tree, np.concatenate(sources), np.concatenate(targets))
