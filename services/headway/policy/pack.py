"""A pack: episodes laid out as one row of tokens with no padding, in which a shared segment stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from headway.episodes.group import Segment


@dataclass(frozen=True)
class Track:
    """One episode's segments from its root, and those of them whose trained tokens are scored for this episode."""

    path: Sequence[Segment]
    scored: Sequence[Segment]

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
class Span:
    """A stretch of the row that attends to the `context` spans, in that order, and causally to itself."""

    length: int
    context: tuple[int, ...] = ()


@dataclass(frozen=True)
class Pack:
    """T tokens go in; the K trained tokens come out, in the order of the tracks."""

    tracks: Sequence[Track]
    spans: list[Span]
    ids_T: Tensor
    positions_T: Tensor
    sources_K: Tensor
    """For each trained token, the place in the row that predicts it."""
    targets_K: Tensor

    @classmethod
    def of(cls, tracks: Sequence[Track], device: torch.device) -> Self:
        continued = {segment for track in tracks for segment in track.path[:-1]}
        placed: dict[Segment, tuple[int, np.ndarray]] = {}
        spans: list[Span] = []
        ids, positions, sources, targets = [], [], [], []
        end = 0
        for track in tracks:
            context: tuple[int, ...] = ()
            position, last_place = 0, -1
            for segment in track.path:
                if segment not in placed:
                    # Nothing is predicted from an episode's last token, so it need not be computed.
                    length = len(segment.ids) - (segment not in continued)
                    placed[segment] = len(spans), np.arange(end, end + len(segment.ids))
                    spans.append(Span(length, context))
                    ids.append(segment.ids[:length])
                    positions.append(np.arange(position, position + length))
                    end += length
                span, places = placed[segment]
                if segment in track.scored:
                    sources.append(np.append(last_place, places[:-1])[segment.trained])
                    targets.append(segment.ids[segment.trained])
                context, position, last_place = (*context, span), position + len(places), places[-1]

        def joined(parts: Sequence[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)

        return cls(tracks, spans, joined(ids), joined(positions), joined(sources), joined(targets))
