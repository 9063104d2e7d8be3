"""Walking the run file's models."""

from typing import get_args

from pydantic.fields import FieldInfo

from headway.spec.section import Section


def keys_of(section: type[Section]) -> dict[str, FieldInfo]:
    """A section's fields, under the keys that a run file uses."""
    return {field.alias or name: field for name, field in section.model_fields.items()}


def section_in(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, by itself or in a list."""
    candidates = [field.annotation]
    for held in candidates:
        if isinstance(held, type) and issubclass(held, Section):
            return held
        candidates += get_args(held)
    return None
