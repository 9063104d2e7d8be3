"""`headway fetch`: bring a run's model and logs from a cluster."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from headway.cli.display import write_line
from headway.cli.kubectl import RUNS, Kubectl, KubectlError
from headway.errors import BadInputError, RunFailedError
from headway.runtime.storage import results
from headway.spec.load import spec_of
from headway_operator.names import CONTAINER, READER, RUN, Json, RunRef
from headway_operator.observe import Pod
from headway_operator.pods import claim_of, run_folder
from headway_operator.reader import reader_pod, trainers_template
from headway_operator.seen import current_pods
from headway_operator.status import Status

_CLAIMS = "persistentvolumeclaims"
_MARK = ".fetched.json"
_START_SECONDS = 600
_TRIES = 3


@dataclass(frozen=True)
class _Source:
    origin: str
    """Tells this run folder from every other."""
    location: str
    reader: Json
    trainer: str | None = None
    """A claim may allow only one node at a time, so while there is a trainer, its pod is the way in."""


def fetch(name: str, output: Path, claim: str | None, image: str | None, kubectl: Kubectl) -> Json:
    """Return the run's result."""
    kubectl.log_in()
    try:
        for tries_left in reversed(range(_TRIES)):
            source = _left_behind(name, claim, image, kubectl) if claim else _find(name, image, kubectl)
            earlier = _fetched_before(output, source)
            output.mkdir(parents=True, exist_ok=True)
            with _pod_for(source, kubectl) as pod, tempfile.TemporaryDirectory(dir=output) as draft:
                try:
                    _download(kubectl, pod, source.location, Path(draft, "results"))
                except KubectlError:
                    # A trainer may exit, or retire the checkpoint, in the middle of it.
                    if source.trainer and tries_left:
                        continue
                    raise
                _put_in_place(Path(draft, "results"), output, source, earlier)
                break
    except OSError as error:
        raise RunFailedError(f"cannot write to {output}: {error.strerror}") from None
    return dict(json.loads((output / "result.json").read_bytes()))


def _find(name: str, image: str | None, kubectl: Kubectl) -> _Source:
    if not (body := kubectl.get(RUNS, name)):
        return _left_behind(name, None, image, kubectl)
    run, spec, status = RunRef.of(body), spec_of(body), Status.model_validate(body.get("status", {}))
    if not status.image:
        raise BadInputError(f"the run {name} has not started, so there is nothing to fetch")
    claim, location = claim_of(run, spec), run_folder(name, spec.storage.url)
    trainers = current_pods(status, [Pod.of(pod) for pod in kubectl.select("pods", run.selector("trainer"))])
    return _Source(
        origin=f"{run.namespace}/{claim}/{name}" if claim else location,
        location=location,
        reader=reader_pod(run.child("fetch"), claim, trainers_template(spec, status.image), image),
        trainer=next((pod.name for pod in trainers if pod.address and status.is_active), None),
    )


def _left_behind(name: str, claim: str | None, image: str | None, kubectl: Kubectl) -> _Source:
    found = [kubectl.get(_CLAIMS, claim)] if claim else kubectl.select(_CLAIMS, {RUN: name})
    if not (claims := [each["metadata"] for each in found if each]):
        raise BadInputError(
            f"there is no claim named {claim}"
            if claim
            else f"there is no run named {name} in this namespace, nor a claim that the operator made for one. If it "
            "had a claim of yours, give --claim and --image; if it had storage.url, its files are there"
        )
    newest = max(claims, key=lambda each: each["creationTimestamp"])
    if not (template := newest.get("annotations", {}).get(READER)) and not image:
        raise BadInputError(f"the operator did not make the claim {claim}, so give --image as well")
    write_line(f"Reading the claim {newest['name']}, made at {newest['creationTimestamp']}", sys.stderr)
    reader = reader_pod("headway-fetch", newest["name"], json.loads(template or "{}"), image)
    return _Source(f"{newest['namespace']}/{newest['name']}/{name}", run_folder(name, None), reader)


def _fetched_before(output: Path, source: _Source) -> list[str]:
    """The files of an earlier fetch of this same run, which are the only ones that may be replaced."""
    found = [entry for entry in results.NAMES if (output / entry).exists()]
    mark = json.loads((output / _MARK).read_bytes()) if (output / _MARK).exists() else {}
    if found and (mark.get("origin") != source.origin or (output / "history").exists()):
        raise BadInputError(f"{output} holds the {found[0]} of another run; change --output")
    return list(mark["files"]) if found else []


@contextmanager
def _pod_for(source: _Source, kubectl: Kubectl) -> Iterator[str]:
    if source.trainer:
        yield source.trainer
        return
    pod = json.loads(kubectl.run("create", "--filename=-", "--output=json", body=source.reader))["metadata"]["name"]
    try:
        write_line(f"Starting the pod {pod}, to read the run's storage", sys.stderr)
        _wait_for(pod, kubectl)
        yield pod
    finally:
        kubectl.run("delete", "pod", pod, "--wait=false", "--ignore-not-found")


def _wait_for(name: str, kubectl: Kubectl) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while body := kubectl.get("pod", name):
        pod = Pod.of(body)
        if pod.address:
            return
        hopeless = pod.over or (pod.problem and pod.problem.reason == "ImagePullFailed")
        if hopeless or time.monotonic() > deadline:
            cause = pod.problem.message if pod.problem else pod.exit.words.cause if pod.exit else "it is still pending"
            raise RunFailedError(f"the pod that reads the run's storage did not start: {cause}")
        time.sleep(0.5)
    raise RunFailedError("the pod that reads the run's storage was deleted")


def _download(kubectl: Kubectl, pod: str, location: str, folder: Path) -> None:
    command = kubectl.command("exec", pod, f"--container={CONTAINER}", "--", "headway", "send-results", location)
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        assert process.stdout
        try:
            results.receive(process.stdout, folder)
        except tarfile.TarError as error:
            process.communicate()
            errors.seek(0)
            raise KubectlError(
                f"cannot fetch the run: {errors.read().decode(errors='replace').strip() or error}"
            ) from None
        finally:
            process.kill()


def _put_in_place(fetched: Path, output: Path, source: _Source, earlier: list[str]) -> None:
    """File by file, so that what the user has added to an earlier fetch stays."""
    files = [path.relative_to(fetched).as_posix() for path in fetched.rglob("*") if path.is_file()]
    (output / _MARK).write_text(json.dumps({"origin": source.origin, "files": files}))
    for name in set(earlier) - set(files):
        (output / name).unlink(missing_ok=True)
    shutil.copytree(fetched, output, copy_function=os.replace, dirs_exist_ok=True)
