"""The built-in rewards. They have TRL's signature, like a user's own."""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from headway.registry import Registry

RewardFunction = Callable[..., Any]
REWARDS: Registry[RewardFunction] = Registry("reward function")

_MARKED_ANSWER = re.compile(r"####[ \t]*([^\n#]+)")
_NUMBER = re.compile(r"-?\$?\d[\d,]*(\.\d+)?\.?")


@REWARDS.register("math")
def math(completions: list[str | list[dict[str, Any]]], answer: list[Any], **columns: Any) -> list[float | None]:
    """1 when the final answer equals the row's `answer`, which may be a worked solution that ends in `#### 72`."""
    return [_check(_text(completion), right) for completion, right in zip(completions, answer, strict=True)]


def _text(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def _check(reply: str, right: Any) -> float | None:
    from math_verify import parse, verify  # It takes seconds to import, which `headway validate` should not pay.

    # Python writes a small float as 1e-07, which LaTeX reads as 1 times e, less 7.
    written = format(Decimal(repr(right)), "f") if isinstance(right, float) else str(right)
    if right is None or not (expected := _parse_expected(written)):
        return None
    reply = reply.rpartition("</think>")[2]
    if "<think>" in reply:
        return 0.0
    # `####` also starts a Markdown heading, so it marks the answer only when a number is all that follows.
    marked = [found.strip() for found in _MARKED_ANSWER.findall(reply) if _NUMBER.fullmatch(found.strip())]
    return float(verify(expected, parse(marked[-1] if marked else reply)))


@lru_cache(maxsize=256)
def _parse_expected(answer: str) -> Any:
    from math_verify import parse

    answer = answer.rpartition("####")[2].strip()
    has_delimiters = "\\boxed" in answer or answer.replace("\\$", "").count("$") >= 2
    return parse(answer if has_delimiters or not answer else f"\\boxed{{{answer}}}")
