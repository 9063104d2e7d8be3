"""Walking the run file's models."""

from typing import Any, get_args

from pydantic.fields import FieldInfo

from headway.spec.section import Section


def keys_of(section: type[Section]) -> dict[str, FieldInfo]:
    """A section's fields, under the keys that a run file uses."""
    return {field.alias or name: field for name, field in section.model_fields.items()}


def known_part(section: type[Section], given: Any) -> Any:
    """Without the keys that this release does not know, which a newer CRD fills in with their defaults."""
    if isinstance(given, list):
        return [known_part(section, item) for item in given]
    inner = {key: section_in(field) for key, field in keys_of(section).items() if key in given}
    return {key: known_part(held, given[key]) if held else given[key] for key, held in inner.items()}


def section_in(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, by itself or in a list."""
    candidates = [field.annotation]
    for held in candidates:
        if isinstance(held, type) and issubclass(held, Section):
            return held
        candidates += get_args(held)
    return None
