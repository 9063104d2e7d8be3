"""`headway run`: check, download, launch, follow, and say how it ended."""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from headway.cli.display import Display, write_line
from headway.cli.launcher import Launcher, check_redis
from headway.cli.preflight import check_run
from headway.cli.progress import StepFeed
from headway.cli.run_folder import take_run_folder
from headway.errors import BadInputError, RunError
from headway.runtime.storage import RunStorage
from headway.spec.load import load_run
from headway.spec.models import TrainingRun
from headway.tasks.model_files import fetch_model

_POLL_SECONDS = 0.1


def run_locally(file: Path, output: Path | None, overrides: Sequence[str]) -> int:
    """Return the exit status."""
    run = load_run(file, overrides)
    spec, output = run.spec, output or Path("runs") / run.metadata.name
    data = check_run(spec)
    with take_run_folder(output, spec, data) as storage:
        done = storage.head.step
        if done >= spec.steps:
            if not _has_succeeded(output) or not (output / "model").is_dir():
                storage.rebuild_logs()
                storage.publish_model()
                storage.write_result("succeeded")
            print(f"This run has already finished, at step {done}. The model is in {output / 'model'}")
            return 0
        if spec.redis.url:
            check_redis(spec.redis.url)
        model_folder = fetch_model(spec.model)
        del data

        storage.clear_result()
        signals = _catch_signals()
        with Display(spec.steps, done) as display:
            display.say(f"Resuming after step {done}, in {output}" if done else f"Loading {spec.model.name}")
            failure = _supervise(run, output, model_folder, display, signals)
        return _conclude(output, failure, signals)


def _has_succeeded(folder: Path) -> bool:
    result = RunStorage(folder).read_json("result.json") if (folder / "result.json").exists() else None
    return isinstance(result, dict) and result.get("outcome") == "succeeded"


def _catch_signals() -> list[int]:
    """From now on, signals that ask us to stop are only added to the list."""
    caught: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it.
            signal.signal(number, lambda received, _: caught.append(received))
    return caught


def _supervise(run: TrainingRun, output: Path, model: Path, display: Display, signals: list[int]) -> RunError | None:
    finished = partial(_has_succeeded, output)

    def follow() -> None:
        time.sleep(_POLL_SECONDS)
        for step in feed.poll():
            launcher.step_finished(step["step"])
            display.show(step)

    failure = None
    with closing(StepFeed(output / "metrics.jsonl")) as feed, Launcher(run, output, model, display.say) as launcher:
        try:
            while not finished() and not signals:
                launcher.restart_the_dead(finished)
                display.waiting_for(launcher.loading())
                follow()
        except RunError as error:
            failure = error
        if not finished():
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


def _conclude(folder: Path, failure: RunError | None, signals: list[int]) -> int:
    storage = RunStorage(folder)
    step = storage.head.step
    if _has_succeeded(folder):
        message, status = f"Finished {step} steps. The model is in {folder / 'model'}", 0
    else:
        storage.rebuild_logs()
        storage.write_result("failed" if failure else "stopped", str(failure) if failure else None)
        if isinstance(failure, BadInputError):
            raise failure
        saved = f"Step {step} is saved in {folder}; the same command resumes from it." if step else "No step was saved."
        message, status = (
            (f"The run failed: {failure}\n{saved}", 1) if failure else (f"Stopped. {saved}", 128 + signals[0])
        )
    write_line(message, sys.stderr if status else sys.stdout)
    return status
