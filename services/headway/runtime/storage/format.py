"""The version of what a run stores, which each of its JSON files carries."""

import json
from collections.abc import Mapping
from typing import Any

from headway.errors import BadInputError

FORMAT_VERSION = 2


class DamagedError(BadInputError):
    """A stored file is not as it was written."""


def encode_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT_VERSION, **document}, indent=2).encode() + b"\n"


def decode_json(content: bytes, name: str) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(content)
        is_later = document["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{name} is damaged, or is not Headway's") from None
    if is_later:
        raise BadInputError(f"{name} has format {document['format']}, which needs a newer Headway than this one")
    return document
