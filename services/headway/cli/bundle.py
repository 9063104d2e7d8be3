"""Which of this machine's files a run needs on a cluster, and what the run file calls them there."""

import ast
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from headway.errors import BadInputError
from headway.runtime.sources import check_size
from headway.spec.models import TrainingRun
from headway.tasks.data import Dataset
from headway_operator.names import Json


def bundle(run: TrainingRun, base: Path, extra: Sequence[Path]) -> tuple[Json, dict[str, Path]]:
    """The run as it is applied, and its files by name. `run` has absolute paths, and `base` is its file's folder.

    A path outside that folder with nothing at it is taken to be on one of the pods' volumes, and stays as it is.
    """
    document, files = run.model_dump(exclude_unset=True, exclude_none=True), dict[str, Path]()
    spec = document["spec"]
    if Path(spec["model"]["name"]).is_relative_to(base):
        raise BadInputError(
            f"the model {spec['model']['name']} is a folder of this machine, and too large to send; give a hub name, "
            "or the absolute path at which a volume of the pod template has it"
        )

    def send(path: Path) -> str:
        if not path.is_file():
            raise BadInputError(f"there is no file {path}")
        name = _name_of(path, base)
        if files.setdefault(name, path).resolve() != path.resolve():
            raise BadInputError(f"{path} and {files[name]} would have the same name on the cluster; move one")
        return name

    def is_here(name: str) -> bool:
        # With `files.configMaps`, a file need not be on this machine at all.
        return "://" not in name and (Path(name).is_file() or (Path(name).is_relative_to(base) and not run.spec.files))

    def as_written(name: str) -> str:
        return str(Path(name).relative_to(base)) if Path(name).is_relative_to(base) else name

    train = spec["data"]["train"]
    spec["data"]["train"] = send(Path(train)) if is_here(train) else as_written(train)
    for function in spec["reward"]["functions"]:
        file, _, name = function.get("python", "").rpartition(":")
        if file and is_here(file):
            function["python"] = f"{send(Path(file))}:{name}"
            for module in _imported_beside(Path(file), Path(file).parent, set()):
                send(module)
        elif file:
            function["python"] = f"{as_written(file)}:{name}"
    for path in extra:
        for found in _visible_files(path) if path.is_dir() else [path]:
            send(found.absolute())
    check_size(files.values())
    if spec["data"]["train"] in files:
        Dataset(train)
    return document, files


def _visible_files(folder: Path) -> Iterator[Path]:
    """Not `.env`, `.git` and their like: whoever may view the namespace can read a ConfigMap."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name != "__pycache__":
            yield from _visible_files(path) if path.is_dir() and not path.is_symlink() else [path] * path.is_file()


def _name_of(path: Path, base: Path) -> str:
    """Files keep their places relative to the run file, and to one another, without naming this machine's folders."""
    parts = Path(os.path.relpath(path, base)).parts
    return "/".join("up" if part == ".." else part for part in parts)


def _imported_beside(file: Path, root: Path, found: set[Path]) -> Iterator[Path]:
    """The modules under `root` that the file imports, directly or not. None of them is run."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError) as error:
        raise BadInputError(f"cannot read {file} as Python: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = Path(file, *[".."] * node.level) if node.level else root
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            for place in (Path(os.path.normpath(start), *parts[:depth]) for depth in range(1, len(parts) + 1)):
                for module in (place.with_name(f"{place.name}.py"), place / "__init__.py"):
                    if module.is_file() and module not in found:
                        found.add(module)
                        yield module
                        yield from _imported_beside(module, root, found)
