"""From a YAML file and `--set` options to a checked `TrainingRun` whose paths are absolute."""

from collections.abc import Hashable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from headway.errors import BadInputError
from headway.registry import suggest
from headway.spec.models import Spec, TrainingRun
from headway.spec.schema import keys_of, known_part, section_in
from headway.spec.section import Section

_MOST_BYTES = 1 << 20
_MOST_VALUES = 20_000
"""With each alias counted in full: nine lines of them can stand for a billion."""


def load_run(path: Path, overrides: Sequence[str] = (), base: Path | None = None) -> TrainingRun:
    """Relative paths start at `base`, which is the file's own folder unless it is given."""
    document = _read(path)
    for override in overrides:
        _override(document, override)
    document = _checked(document, str(path)).model_dump(exclude_unset=True)
    _resolve_paths(document["spec"], base or path.absolute().parent)
    return TrainingRun.model_validate(document)


def spec_of(stored: dict[str, Any]) -> Spec:
    """Of a run as the API server gives it."""
    head = {"apiVersion": "headway.dev/v1alpha1", "kind": "TrainingRun", "metadata": {"name": "stored"}}
    return _checked(head | {"spec": known_part(Spec, stored["spec"])}, stored["metadata"]["name"]).spec


def _checked(document: dict[str, Any], source: str) -> TrainingRun:
    try:
        return TrainingRun.model_validate(document)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also shows up as a missing one; the misspelling is the cause.
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        raise BadInputError(f"{source}: " + "; ".join(map(_explain, unknown or problems))) from None


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would silently drop a whole block of settings."""

    _values = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Count each value as it is read, and all that an alias stands for."""
        is_alias = self.check_event(yaml.AliasEvent)
        found = [node := super().compose_node(parent, index)]
        for each in found:
            self._values += 1
            if self._values > _MOST_VALUES:
                raise yaml.MarkedYAMLError(problem=f"it has over {_MOST_VALUES:,} values, which is the limit")
            if is_alias and isinstance(each, yaml.CollectionNode):
                if not each.end_mark:
                    raise yaml.MarkedYAMLError(problem="an alias stands within its own anchor")
                found += chain.from_iterable(each.value) if isinstance(each, yaml.MappingNode) else each.value
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        # A key with nothing after it, as when a block's lines are commented out, means the default.
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(text := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise BadInputError(f"{path} is over {_MOST_BYTES >> 20} MiB, which is the limit for a run file")
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except OSError as error:
        raise BadInputError(f"cannot read the run file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInputError(f"{path}{line}: {error.problem}") from None
    except RecursionError:
        raise BadInputError(f"{path} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInputError(f"{path} is not readable YAML: {str(error).splitlines()[0]}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise BadInputError(f"{path} must hold one TrainingRun, with apiVersion, kind, metadata and spec")
    return documents[0]


def _override(document: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals:
        raise BadInputError(f"--set {override}: expected PATH=VALUE, such as algorithm.groupSize=4")
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise BadInputError(f"--set {path}: the value is not valid YAML; put it in quotes") from None
    *parents, last = ["spec", *path.replace("[", ".").replace("]", "").split(".")]
    node: Any = document
    try:
        for key in parents:
            node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
        node[int(last) if isinstance(node, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise BadInputError(f"--set {path}: the run file has no such place") from None


def _explain(problem: ErrorDetails) -> str:
    location = problem["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key {path}; {suggest(str(location[-1]), keys_of(_section_at(location[:-1])))}"
        case "missing":
            return f"{path} is required"
        case "model_type":
            return f"{path} must be a block with keys from: {', '.join(keys_of(_section_at(location)))}"
        case _:
            return f"{path}: {problem['msg'].removeprefix('Value error, ')}"


def _section_at(location: Sequence[int | str]) -> type[Section]:
    section: type[Section] = TrainingRun
    for key in location:
        if isinstance(key, str):
            section = section_in(keys_of(section)[key]) or section
    return section


def _resolve_paths(spec: dict[str, Any], base: Path) -> None:
    def beside(name: str) -> Path:
        return base / (Path.home() / name[2:] if name.startswith("~/") else name)

    if "://" not in spec["data"]["train"]:
        spec["data"]["train"] = str(beside(spec["data"]["train"]))
    if spec.get("startFrom") and "://" not in spec["startFrom"]:
        spec["startFrom"] = str(beside(spec["startFrom"]))
    model = spec["model"]["name"]
    if model.startswith((".", "/", "~")) or beside(model).is_dir():
        spec["model"]["name"] = str(beside(model))
    for function in spec["reward"]["functions"]:
        if function.get("python"):
            function["python"] = str(beside(function["python"]))
