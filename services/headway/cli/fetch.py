"""`headway fetch`: bring a run's model and logs from a cluster."""

import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.cli.kubectl import RUNS, Kubectl, KubectlError
from headway.errors import BadInputError, RunFailedError
from headway.runtime import results
from headway.spec.models import Spec
from headway_operator.names import CONTAINER, IMAGE, RUN, Json, RunRef
from headway_operator.observe import Pod
from headway_operator.pods import claim_of, run_folder
from headway_operator.reader import reader_pod

_MARK = ".fetched"
_START_SECONDS = 600


def fetch(name: str, output: Path, image: str | None, kubectl: Kubectl) -> Json:
    """Return the run's result."""
    found = [entry for entry in results.NAMES if (output / entry).exists()]
    if found and not (output / _MARK).exists():
        raise BadInputError(f"{output} holds a {found[0]} that `headway fetch` did not put there; change --output")
    try:
        output.mkdir(parents=True, exist_ok=True)
        with _reader(name, image, kubectl) as (pod, location), tempfile.TemporaryDirectory(dir=output) as draft:
            _download(kubectl, pod, location, Path(draft, "results"))
            _put_in_place(Path(draft, "results"), output)
    except OSError as error:
        raise RunFailedError(f"cannot write to {output}: {error.strerror}") from None
    return dict(json.loads((output / "result.json").read_bytes()))


@contextmanager
def _reader(name: str, image: str | None, kubectl: Kubectl) -> Iterator[tuple[str, str]]:
    """A pod that can read the run's storage, and where that is."""
    if body := kubectl.get(RUNS, name):
        run, spec, status = RunRef.of(body), Spec.model_validate(body["spec"]), body.get("status", {})
        if not status.get("attempt"):
            raise BadInputError(f"the run {name} has not started, so there is nothing to fetch")
        location = run_folder(name, spec.storage.url)
        trainers = map(Pod.of, kubectl.select("pods", run.selector("trainer")))
        # A claim may allow only one node at a time, so while there is a trainer, that is the way in.
        if status["phase"] == "Running" and (live := [pod for pod in trainers if pod.address and not pod.leaving]):
            yield live[0].name, location
            return
        wanted = reader_pod(run.child("fetch"), image or status["image"], claim_of(run, spec), spec)
    elif claims := kubectl.select("persistentvolumeclaims", {RUN: name}):
        newest = max((claim["metadata"] for claim in claims), key=lambda claim: claim["creationTimestamp"])
        location = run_folder(name, None)
        wanted = reader_pod(newest["name"], image or newest["annotations"][IMAGE], newest["name"], None)
    else:
        raise BadInputError(f"there is no run named {name} in this namespace, nor a claim that one has left")

    pod = json.loads(kubectl.run("create", "--filename=-", "--output=json", body=wanted))["metadata"]["name"]
    try:
        _wait_for(pod, kubectl)
        yield pod, location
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


def _put_in_place(fetched: Path, output: Path) -> None:
    """File by file, so that what the user has added to an earlier fetch stays."""
    (output / _MARK).touch()
    shutil.copytree(fetched, output, copy_function=os.replace, dirs_exist_ok=True)
