"""The benchmarks' reward."""

import zlib


def coin(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    """0 or 1 by a hash of the text, so that nearly every group has to be trained on."""
    return [float(zlib.crc32(messages[-1]["content"].encode()) & 1) for messages in completions]
