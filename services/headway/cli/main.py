"""The verbs. Each imports what it needs when it is called, so that `--help` is quick."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from headway.errors import BadInputError, RunError

app = typer.Typer(
    help="Asynchronous reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunFile = Annotated[Path, typer.Argument(metavar="FILE", help="A TrainingRun file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change a setting below `spec`, such as algorithm.groupSize=4."),
]


class Role(StrEnum):
    CONTROLLER = "controller"
    ROLLOUT = "rollout"
    REWARD = "reward"
    TRAINER = "trainer"


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status if isinstance(error, BadInputError) else 1) from None


@app.callback()
def _set_defaults() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@app.command()
def run(
    file: RunFile,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. [default: runs/NAME]")] = None,
    overrides: Overrides = None,
) -> None:
    """Train on this machine. With the same run folder again, it resumes."""
    from headway.cli.run import run_locally

    with _reporting_errors():
        raise typer.Exit(run_locally(file, output, overrides or []))


@app.command()
def validate(file: RunFile, overrides: Overrides = None) -> None:
    """Check a run file, with its data, rewards and model. No weights are downloaded."""
    from headway.cli.preflight import check_run
    from headway.spec.load import load_run

    with _reporting_errors():
        training_run = load_run(file, overrides or [])
        data = check_run(training_run.spec)
    spec = training_run.spec
    print(
        f"{file} is valid: {spec.steps} steps of {spec.algorithm.prompts_per_step} prompts with "
        f"{spec.algorithm.group_size} answers each, from {len(data):,} rows, on {spec.model.name}"
    )


@app.command()
def info() -> None:
    """Show the versions in use, and the device and precision that a run would get."""
    from headway.cli.info import describe_machine

    for name, value in describe_machine().items():
        print(f"{name:<14}{value}")


@app.command()
def service(
    role: Annotated[Role, typer.Argument(metavar="ROLE", help="controller, rollout, reward or trainer.")],
    file: Annotated[Path, typer.Option(envvar="HEADWAY_FILE", help="The run file.")],
    run_id: Annotated[str, typer.Option(envvar="HEADWAY_RUN_ID", help="The same for all services of one run.")],
    output: Annotated[Path, typer.Option(envvar="HEADWAY_OUTPUT", help="The run folder.")],
    redis: Annotated[str, typer.Option(envvar="HEADWAY_REDIS", help="The Redis server's URL.")],
    controller: Annotated[str, typer.Option(envvar="HEADWAY_CONTROLLER", help="The controller's gRPC address.")],
    trainer: Annotated[str, typer.Option(envvar="HEADWAY_TRAINER", help="The trainer's gRPC address.")],
    http: Annotated[str, typer.Option(envvar="HEADWAY_HTTP", help="HOST:PORT for /metrics, /healthz and /readyz.")],
    model: Annotated[Path | None, typer.Option(envvar="HEADWAY_MODEL", help="The model, if downloaded.")] = None,
    cores: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_CORES", help="A folder through which services share a CPU.")
    ] = None,
    termination_log: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_TERMINATION_LOG", help="Where to write the cause of a failure.")
    ] = None,
) -> None:
    """Run one of the four services. `headway run` does this for you."""
    import asyncio

    from headway.runtime.service import Service, host
    from headway.spec.load import load_run

    with _reporting_errors():
        spec = load_run(file).spec
    hosted = Service(role, spec, run_id, output, redis, controller, trainer, model, cores)
    status = asyncio.new_event_loop().run_until_complete(host(hosted, http, termination_log))
    sys.stdout.flush()
    # A thread may be deep in a forward pass that nobody wants any more, and a normal exit would wait for it.
    os._exit(status)
