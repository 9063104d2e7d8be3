"""Write the generated files, or with --check, fail if any is out of date."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import get_origin

from headway.spec.models import Section, TrainingRun
from headway.spec.schema import keys_of, section_in

ROOT = Path(__file__).parent.parent
HEADING = """# The run file

<!-- Generated from services/headway/spec/models.py by `make generate`. -->

A run file is YAML; [the demo's](../examples/sums/run.yaml) is a complete one. Paths are relative to the run file, also
when given by `--set`. An unknown or repeated key is an error, and a key with no value means its default.

| Key | Default | Meaning |
|---|---|---|
"""


def reference_rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for key, field in keys_of(section).items():
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace("`null`", "")
            yield f"| `{prefix}{key}` | {default} | {field.description} |\n"
        if inner := section_in(field):
            yield from reference_rows(inner, f"{prefix}{key}{'[]' if get_origin(field.annotation) is list else ''}.")


def compiled_protos() -> dict[Path, str]:
    protos = sorted(str(path.relative_to(ROOT / "protos")) for path in (ROOT / "protos").rglob("*.proto"))
    plugins = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as out:
        messages = [f"--python_out={out}", f"--mypy_out=quiet:{out}"]
        stubs = [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"]
        for proto in protos:
            has_service = "\nservice " in (ROOT / "protos" / proto).read_text()
            command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *messages, *stubs * has_service, proto]
            subprocess.run(command, cwd=ROOT / "protos", env=os.environ | {"PATH": plugins}, check=True)
        return {ROOT / "services" / path.relative_to(out): path.read_text() for path in Path(out).rglob("*.py*")}


def main() -> None:
    files = compiled_protos() | {ROOT / "docs" / "run-file.md": HEADING + "".join(reference_rows(TrainingRun))}
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date: {', '.join(str(path.relative_to(ROOT)) for path in stale)}. Run `make generate`.")
    for path in stale:
        path.write_text(files[path])


if __name__ == "__main__":
    main()
