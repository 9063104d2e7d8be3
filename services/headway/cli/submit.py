"""`headway submit`: send a run and its files to a cluster, and follow it."""

import base64
import hashlib
import itertools
import sys
import textwrap
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from headway.cli.bundle import bundle
from headway.cli.display import write_line
from headway.cli.kubectl import APPLY, RUNS, Kubectl, KubectlError
from headway.errors import BadInputError, RunFailedError
from headway.rollout.engines import ENGINES
from headway.runtime.sources import pack
from headway.spec.load import load_run
from headway.trainer.algorithms import build_algorithm
from headway_operator.merge import merge
from headway_operator.names import GROUP, Json, RunRef
from headway_operator.status import Status

_FILES_OF = f"{GROUP}/files-of"
_POLL_SECONDS = 2
_MOST_FAILED_POLLS = 30
_POLLS_BEFORE_DOUBT = 8


def submit(file: Path, overrides: Sequence[str], extra: Sequence[Path], kubectl: Kubectl) -> RunRef:
    run = load_run(file, overrides)
    build_algorithm(run.spec.algorithm)
    ENGINES[run.spec.rollout.engine]
    document, files = bundle(run, file.absolute().parent, extra)
    kubectl = replace(kubectl, namespace=kubectl.namespace or run.metadata.namespace)
    document["metadata"].pop("namespace", None)

    document["spec"]["suspend"] = run.spec.suspend  # Also when the file does not say, to resume a suspended run.
    parts = pack(files) if files else {}
    # Named by content: changed files then make new pods, and the old pods' files stay as they were.
    digest = hashlib.sha256(b"".join(parts.values())).hexdigest()[:10]
    names = [f"{run.metadata.name}-files-{digest}-{index}" for index in range(len(parts))]
    if names:
        document["spec"].setdefault("files", {}).setdefault("configMaps", []).extend(names)
    kubectl.log_in()
    try:
        kubectl.apply(document, "--dry-run=server")
    except KubectlError as error:
        raise BadInputError(f"the cluster would not take {file}: {error}") from None
    data = hashlib.sha256(files[train].read_bytes()) if (train := document["spec"]["data"]["train"]) in files else None
    existing = kubectl.get(RUNS, run.metadata.name) or {}
    _keep_the_data(document, data.hexdigest() if data else None, existing)
    _announce(document["spec"], files)

    # Files need an owner, so a new run comes before them. A live one is pointed at them only once they are there.
    ref = RunRef.of(existing or kubectl.apply(document))
    _send(ref, dict(zip(names, parts.items(), strict=True)), kubectl)
    if existing.get("status", {}).get("phase") == "Failed":
        # Only a changed spec starts a failed run again, and what was mended may be a Secret or a quota.
        kubectl.apply(merge(document, {"spec": {"suspend": True}}))
        kubectl.run("wait", RUNS, run.metadata.name, "--for=condition=Failed=False", "--timeout=120s")
    if existing:
        kubectl.apply(document)
        _remove_earlier_files(ref, names, kubectl)
    return ref


def follow(run: RunRef, kubectl: Kubectl) -> None:
    """Print the run's progress until it ends or is suspended. Raises if it fails."""
    kubectl, shown, failed_polls = replace(kubectl, namespace=run.namespace), Status(), 0
    for poll in itertools.count():
        try:
            body = kubectl.get(RUNS, run.name)
        except KubectlError:  # A run lasts longer than most laptops' connections.
            if (failed_polls := failed_polls + 1) == _MOST_FAILED_POLLS:
                raise
            time.sleep(_POLL_SECONDS)
            continue
        if not body or body["metadata"]["uid"] != run.uid:
            raise RunFailedError(f"{run.name} has been deleted")
        status, failed_polls = Status.model_validate(body.get("status", {})), 0
        if poll == _POLLS_BEFORE_DOUBT and not shown.phase:
            write_line(f"No operator has seen the run yet. Does one serve the namespace {run.namespace}?", sys.stderr)
        if status.observed_generation == body["metadata"]["generation"]:
            _show(shown, status, body["spec"]["steps"])
            shown = status
            if status.phase in ("Succeeded", "Suspended"):
                write_line(f"{status.message}. `headway fetch {run.name}` brings back the model", sys.stdout)
                return
            if status.failure:
                error = BadInputError if status.failure.reason in ("BadInput", "InvalidSpec") else RunFailedError
                raise error(f"the run failed: {status.failure.cause}")
        time.sleep(_POLL_SECONDS)


def _announce(spec: Json, files: Collection[str]) -> None:
    if files:
        write_line(f"Sending {textwrap.shorten(', '.join(files), 500)}", sys.stderr)
    named = [
        spec["model"]["name"],
        spec["data"]["train"],
        spec.get("startFrom", ""),
        *(each.get("python", "") for each in spec["reward"]["functions"]),
    ]
    for path in named:
        if path.startswith("/"):
            write_line(f"Not sending {path}: the pods must have it, on a volume or in their image", sys.stderr)


def _keep_the_data(document: Json, digest: str | None, existing: Json) -> None:
    """The API server holds the data's name still, and this its content, so that a live run is not failed by an edit."""
    key = f"{GROUP}/data-sha256"
    before = existing.get("metadata", {}).get("annotations", {}).get(key)
    if before and digest != before and existing.get("status", {}).get("step"):
        raise BadInputError(
            f"the run {document['metadata']['name']} has trained on other data; give this one another name"
        )
    if digest:
        document["metadata"].setdefault("annotations", {})[key] = digest


def _send(run: RunRef, parts: Mapping[str, tuple[str, bytes]], kubectl: Kubectl) -> None:
    metadata = {"labels": {_FILES_OF: run.name}, "ownerReferences": [run.reference()]}
    head = {"apiVersion": "v1", "kind": "ConfigMap", "immutable": True}
    config_maps = [
        head | {"metadata": metadata | {"name": name}, "binaryData": {key: base64.b64encode(part).decode()}}
        for name, (key, part) in parts.items()
    ]
    if config_maps:
        kubectl.run(*APPLY, "--validate=false", body={"apiVersion": "v1", "kind": "List", "items": config_maps})


def _remove_earlier_files(run: RunRef, names: Sequence[str], kubectl: Kubectl) -> None:
    sent = kubectl.run("get", "configmaps", f"--selector={_FILES_OF}={run.name}", "--output=name").split()
    if stale := [each for each in sent if each.removeprefix("configmap/") not in names]:
        kubectl.run("delete", "--ignore-not-found", *stale)


def _show(before: Status, status: Status, steps: int) -> None:
    if status.is_active and (status.phase, status.message) != (before.phase, before.message):
        write_line(": ".join(filter(None, [status.phase, status.message])), sys.stderr)
    if status.last_restart and status.last_restart != before.last_restart and not status.failure:
        write_line(status.last_restart, sys.stderr)
    if status.notice and status.notice != before.notice:
        write_line(f"warning: {status.notice}", sys.stderr)
    if status.step and status.step != before.step:
        figures = {"reward": status.reward, "staleness": status.staleness, "async ratio": status.async_ratio}
        parts = [f"{name} {value:.3f}" for name, value in figures.items() if value is not None]
        write_line("  ".join([f"step {status.step}/{steps}", *parts]), sys.stdout)
