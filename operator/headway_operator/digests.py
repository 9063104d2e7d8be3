"""Telling whether something has changed."""

import hashlib
import json
from typing import Any

from headway.spec.models import Spec
from headway_operator.names import Json


def digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def without_defaults(spec: Spec, **selection: Any) -> Json:
    """An upgrade that adds a setting leaves this as it was. `selection` is pydantic's `include` or `exclude`."""
    return {key: value for key, value in spec.model_dump(exclude_defaults=True, **selection).items() if value != {}}
