"""Parts that a run file chooses by name."""

import difflib
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from headway.errors import BadInputError

Part = TypeVar("Part")


def suggest(word: str, known: Iterable[str]) -> str:
    """Name the nearest known word, or list them all when none is near."""
    words = sorted(known)
    nearest = difflib.get_close_matches(word, words, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"known: {', '.join(words) or 'none'}"


class Registry(Generic[Part]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._parts: dict[str, Part] = {}

    def register(self, name: str) -> Callable[[Part], Part]:
        def add(part: Part) -> Part:
            if name in self._parts:
                raise ValueError(f"the {self._kind} '{name}' is already registered")
            self._parts[name] = part
            return part

        return add

    def __getitem__(self, name: str) -> Part:
        if name not in self._parts:
            raise BadInputError(f"unknown {self._kind} '{name}'; {suggest(name, self._parts)}")
        return self._parts[name]
