"""The demo's reward. It has TRL's signature: each argument is a list, with one entry for each answer."""

import re


def last_number(completions: list[list[dict[str, str]]], answer: list[str], **columns: object) -> list[float]:
    """1 when the reply's last number is the row's `answer`."""
    numbers = [re.findall(r"\d+", messages[-1]["content"]) for messages in completions]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]
