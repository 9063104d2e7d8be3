"""`headway run`: check, download, launch, follow, and say how it ended."""

import json
import secrets
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from headway.cli.display import Display, write_line
from headway.cli.launcher import Launcher, check_redis
from headway.cli.preflight import check_run
from headway.cli.progress import LineFeed
from headway.cli.run_folder import take_run_folder
from headway.errors import BadInputError, ExplainedError, RunError, RunFailedError
from headway.runtime.storage.origin import find_origin
from headway.runtime.storage.presence import is_anothers
from headway.runtime.storage.run import RunStorage
from headway.spec.load import load_run
from headway.tasks.model_files import fetch_model

_POLL_SECONDS = 0.1


def run_locally(file: Path, output: str | None, overrides: Sequence[str]) -> int:
    """Return the exit status."""
    run, run_id = load_run(file, overrides), secrets.token_hex(8)
    spec, output = run.spec, (output or f"runs/{run.metadata.name}").rstrip("/") or "/"
    data = check_run(spec)
    with take_run_folder(output, run, run_id, data) as storage:
        done = storage.head.step
        has_a_model = storage.result().get("outcome") == "succeeded" and storage.store.names_in("model")
        if done >= spec.steps and has_a_model:
            print(f"This run has already finished, at step {done}. The model is in {output}/model")
            return 0
        if spec.start_from and not done:
            find_origin(spec.start_from)
        if spec.redis.url:
            check_redis(spec.redis.url)
        model_folder = fetch_model(spec.model)
        del data

        storage.clear_result()
        signals = _catch_signals()
        with Display(spec.steps, done) as display:
            if spec.storage.url and storage.store.folder:
                display.say(f"storage.url is for a cluster, so this run goes to {output}; --output takes a URL too")
            if not storage.store.folder:
                display.say(f"The services' logs are in {storage.workspace / 'logs'}")
            display.say(f"Resuming after step {done}, in {output}" if done else f"Loading {spec.model.name}")
            failure: RunError | None
            try:
                with (
                    closing(LineFeed(storage.workspace / "metrics.jsonl")) as feed,
                    Launcher(run, run_id, storage, model_folder, display.say) as launcher,
                ):
                    failure = _supervise(launcher, feed, display, signals)
            except OSError as error:
                failure = RunFailedError(f"cannot start the run's processes: {error}")
        return _conclude(storage, run_id, failure, signals)


def _catch_signals() -> list[int]:
    """From now on, signals that ask us to stop are only added to the list."""
    caught: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it.
            signal.signal(number, lambda received, _: caught.append(received))
    return caught


def _supervise(launcher: Launcher, feed: LineFeed, display: Display, signals: list[int]) -> RunError | None:
    def follow() -> None:
        time.sleep(_POLL_SECONDS)
        launcher.pass_on_notices()
        for step in map(json.loads, feed.poll()):
            launcher.step_finished(step["step"])
            display.show(step)

    failure = None
    try:
        while not launcher.has_succeeded() and not signals:
            launcher.restart_the_dead()
            launcher.excuse_the_wait()
            display.waiting_for(launcher.loading())
            follow()
    except RunError as error:
        failure = error
    if not launcher.has_succeeded():
        if signals:
            display.say("Stopping after a checkpoint. Press Ctrl-C again to stop without one.")
        launcher.begin_stopping()
        # make and some shells pass one Ctrl-C on a second time, so only a later one counts as another.
        time.sleep(0.3)
        heard = signals.count(signal.SIGINT)
        while not launcher.trainer_has_ended() and signals.count(signal.SIGINT) == heard:
            follow()
        failure = failure or launcher.failure_to_save()
    follow()
    return failure


def _conclude(storage: RunStorage, run_id: str, failure: RunError | None, signals: list[int]) -> int:
    place, found_with = storage.store.location, storage.head.run
    try:
        storage.history.catch_up()
        result = storage.result()
    except ExplainedError as error:
        raise RunFailedError(
            f"{failure or 'the run has ended'}\nIts storage cannot say where it stands: {error}"
        ) from None
    step = storage.head.step
    if (result.get("run"), result.get("outcome")) == (run_id, "succeeded"):
        write_line(f"Finished {step} steps. The model is in {place}/model", sys.stdout)
        return 0
    with suppress(ExplainedError):  # The disk may be full. The next start rebuilds the logs too.
        if storage.head.run in (found_with, run_id) and not is_anothers(storage.store, run_id):
            if storage.head.run == run_id:  # Otherwise no trainer has touched them, or trusted the history.
                with suppress(ExplainedError):  # They are larger than the result.
                    storage.rebuild_logs()
            storage.write_result("failed" if failure else "stopped", str(failure) if failure else None)
    if isinstance(failure, BadInputError):
        raise failure
    saved = f"Step {step} is saved in {place}; the same command resumes from it." if step else "No step was saved."
    write_line(f"The run failed: {failure}\n{saved}" if failure else f"Stopped. {saved}", sys.stderr)
    return 128 + signals[0] if signals and not failure else 1
