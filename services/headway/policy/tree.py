"""Sequences as one row of tokens with no padding, in which whatever they begin with in common stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """The row is in depth-first order, so a token is seen by those from its own place up to its `end`."""

    ids_T: Indices
    positions_T: Indices
    ends_T: Indices
    places: list[Indices]
    """For each sequence, where its tokens stand in the row."""

    @classmethod
    def of(cls, sequences: Sequence[ArrayLike]) -> Self:
        arrays = [np.asarray(sequence, np.int64) for sequence in sequences]
        ids, positions, ends = np.empty((3, sum(map(len, arrays))), np.int64)
        path = np.empty(0, np.int64)
        places, length = [path] * len(arrays), 0
        # Once they are sorted, a sequence has no more in common with any earlier one than with the last.
        for index in sorted(range(len(arrays)), key=lambda each: arrays[each].tobytes()):
            sequence = arrays[index]
            shared = _common_length(ids[path], sequence)
            ends[path[shared:]] = length
            new = np.arange(length, length := length + len(sequence) - shared)
            ids[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
            places[index] = path = np.concatenate([path[:shared], new])
        ends[path] = length
        return cls(ids[:length], positions[:length], ends[:length], places)

    def __len__(self) -> int:
        return len(self.ids_T)

    def ancestors(self, place: int) -> Indices:
        """All that the tokens from this place on can see of those before it."""
        return np.flatnonzero(self.ends_T[:place] > place)


def _common_length(first: Indices, second: Indices) -> int:
    return int(np.append(first[: len(second)] == second[: len(first)], False).argmin())
