"""A group: the episodes of one draw, as a tree of token segments in which shared prefixes stand once."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headway.wire import episodes_pb2 as wire

NO_PARENT = -1
Message = dict[str, Any]
Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens that follow those of `parent`. `logprobs` and `versions` mean something only where `trained` is set."""

    parent: int
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.trained) == len(self.logprobs) == len(self.versions):
            raise ValueError("a segment's arrays differ in length")

    @classmethod
    def given(cls, ids: ArrayLike, parent: int = NO_PARENT) -> Self:
        tokens = np.asarray(ids, "<i4")
        return cls(parent, tokens, np.zeros(len(tokens), bool), np.zeros(len(tokens), "<f4"), np.zeros_like(tokens))

    @classmethod
    def sampled(cls, parent: int, ids: ArrayLike, logprobs: ArrayLike, versions: ArrayLike) -> Self:
        tokens = np.asarray(ids, "<i4")
        return cls(parent, tokens, np.ones(len(tokens), bool), np.asarray(logprobs, "<f4"), np.asarray(versions, "<i4"))


@dataclass(frozen=True)
class Episode:
    """The path from a root to `leaf`. `transcript` is what followed the prompt; one not `finished` was cut off."""

    leaf: int
    finished: bool
    transcript: list[Message]


@dataclass(frozen=True, eq=False)
class Group:
    segments: list[Segment]
    episodes: list[Episode]
    row: Row
    extras: dict[str, NDArray[Any]] = field(default_factory=dict)

    def path(self, episode: Episode) -> list[int]:
        """The episode's segments, from its root."""
        path = [episode.leaf]
        while (parent := self.segments[path[-1]].parent) != NO_PARENT:
            path.append(parent)
        return path[::-1]

    def sampled_ids(self, episode: Episode) -> NDArray[np.int32]:
        segments = [self.segments[index] for index in self.path(episode)]
        return np.concatenate([segment.ids[segment.trained] for segment in segments])

    def sampled_versions(self) -> NDArray[np.int32]:
        """The version of every sampled token in the tree."""
        return np.concatenate([segment.versions[segment.trained] for segment in self.segments])

    def to_bytes(self) -> bytes:
        return wire.Group(
            segments=[
                wire.Segment(
                    parent=segment.parent,
                    ids=segment.ids.tobytes(),
                    trained=segment.trained.tobytes(),
                    logprobs=segment.logprobs.tobytes(),
                    versions=segment.versions.tobytes(),
                )
                for segment in self.segments
            ],
            episodes=[
                wire.Episode(leaf=each.leaf, finished=each.finished, transcript_json=json.dumps(each.transcript))
                for each in self.episodes
            ],
            row_json=json.dumps(self.row),
            extras={
                name: wire.Array(dtype=array.dtype.str, shape=array.shape, data=array.tobytes())
                for name, array in self.extras.items()
            },
        ).SerializeToString()

    @classmethod
    def from_bytes(cls, payload: bytes) -> Self:
        group = wire.Group.FromString(payload)
        return cls(
            segments=[
                Segment(
                    segment.parent,
                    np.frombuffer(segment.ids, "<i4"),
                    np.frombuffer(segment.trained, bool),
                    np.frombuffer(segment.logprobs, "<f4"),
                    np.frombuffer(segment.versions, "<i4"),
                )
                for segment in group.segments
            ],
            episodes=[Episode(each.leaf, each.finished, json.loads(each.transcript_json)) for each in group.episodes],
            row=json.loads(group.row_json),
            extras={
                name: np.frombuffer(array.data, array.dtype).reshape(tuple(array.shape))
                for name, array in group.extras.items()
            },
        )
