"""Merging a user's pod template into ours, much as `kubectl patch` would."""

from typing import Any

_ITEM_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_REPLACED_WHOLE = ("command", "args")


def merge(base: Any, patch: Any, key: str = "") -> Any:
    """Blocks merge key by key, and named items by name. Other lists are joined. Neither argument is changed.

    A patch of the wrong shape simply wins: the API server then says what is wrong with it, better than we could.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {name: merge(base.get(name), value, name) for name, value in patch.items()}
        return {name: value for name, value in merged.items() if value is not None}
    if not (isinstance(base, list) and isinstance(patch, list)) or key in _REPLACED_WHOLE:
        return patch
    items = list(base)
    for item in patch:
        name = _name(item, key)
        same = (index for index, ours in enumerate(items) if name is not None and _name(ours, key) == name)
        if (index := next(same, None)) is None:
            items.append(item)
        else:  # A variable has one value and a volume one source, so only containers can be given in part.
            items[index] = merge(items[index], item) if key.lower().endswith("containers") else item
    return items


def _name(item: Any, key: str) -> Any:
    return item.get(_ITEM_KEYS.get(key)) if isinstance(item, dict) else None
