"""The verbs. Each imports what it needs when it is called, so that `--help` is quick."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from headway.errors import BadInputError, ExplainedError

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
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME", help="As for kubectl.")]
KubeContext = Annotated[str | None, typer.Option("--context", metavar="NAME", help="As for kubectl.")]
TlsFolder = Annotated[
    Path | None, typer.Option(envvar="HEADWAY_TLS", help="A folder with ca.crt, and for a server tls.crt and tls.key.")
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
    except ExplainedError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status if isinstance(error, BadInputError) else 1) from None


def _secret() -> str:
    """It is no option, because anyone can read a command line."""
    if not (secret := os.environ.get("HEADWAY_SECRET")):
        raise BadInputError("HEADWAY_SECRET must hold a secret that all services of the run share")
    return secret


@app.callback()
def _set_defaults() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@app.command()
def run(
    file: RunFile,
    output: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The run folder, or a URL like s3://BUCKET/DIR. [default: runs/NAME]"),
    ] = None,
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
        spec = load_run(file, overrides or []).spec
        data = check_run(spec)
        if spec.start_from and not spec.start_from.startswith("pvc://"):
            from headway.runtime.storage.origin import find_origin

            find_origin(spec.start_from)
    print(
        f"{file} is valid: {spec.steps} steps of {spec.algorithm.prompts_per_step} prompts with "
        f"{spec.algorithm.group_size} answers each, from {len(data):,} rows, on {spec.model.name}"
    )


@app.command()
def submit(
    file: RunFile,
    overrides: Overrides = None,
    include: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Another file or folder that the rewards need.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not follow the run.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Send a run to a cluster, with its data and Python files, and follow it. Ctrl-C leaves it running."""
    from headway.cli import submit as verb
    from headway.cli.kubectl import Kubectl

    with _reporting_errors():
        kubectl = Kubectl(namespace, context)
        submitted = verb.submit(file, overrides or [], include or [], kubectl)
        print(f"Submitted {submitted.name} to the namespace {submitted.namespace}", file=sys.stderr)
        if not detach:
            verb.follow(submitted, kubectl)


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The run's name. It may have been deleted.")],
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put it. [default: runs/NAME]")] = None,
    claim: Annotated[str | None, typer.Option(metavar="NAME", help="The claim of a run that is gone.")] = None,
    image: Annotated[str | None, typer.Option(help="A Headway image to read with. [default: the run's]")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Bring back the model and logs of a run on a cluster. Of an unfinished run, those of its last checkpoint."""
    from headway.cli import fetch as verb
    from headway.cli.kubectl import Kubectl

    folder = output or Path("runs") / name
    with _reporting_errors():
        result = verb.fetch(name, folder, claim, image, Kubectl(namespace, context))
    saved = f"The model of step {result['step']} is in {folder / 'model'}" if result["step"] else "No step was saved"
    print(f"{saved} (outcome: {result['outcome']})")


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
    output: Annotated[str, typer.Option(envvar="HEADWAY_OUTPUT", help="The run folder, or its URL.")],
    redis: Annotated[str, typer.Option(envvar="HEADWAY_REDIS", help="The Redis server's URL.")],
    controller: Annotated[str, typer.Option(envvar="HEADWAY_CONTROLLER", help="The controller's gRPC address.")],
    trainer: Annotated[str, typer.Option(envvar="HEADWAY_TRAINER", help="The trainer's gRPC address.")],
    http: Annotated[str, typer.Option(envvar="HEADWAY_HTTP", help="HOST:PORT for /metrics, /healthz and /readyz.")],
    listen: Annotated[
        str | None, typer.Option(envvar="HEADWAY_LISTEN", help="Where to serve gRPC, if not at its own address.")
    ] = None,
    sources: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_SOURCES", help="Mounted ConfigMaps that hold the run's files.")
    ] = None,
    model: Annotated[Path | None, typer.Option(envvar="HEADWAY_MODEL", help="The model, if downloaded.")] = None,
    cores: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_CORES", help="A folder through which services share a CPU.")
    ] = None,
    termination_log: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_TERMINATION_LOG", help="Where to write the cause of a failure.")
    ] = None,
    notices: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_NOTICES", help="A file for warnings that the user must see.")
    ] = None,
    workspace: Annotated[
        Path | None, typer.Option(envvar="HEADWAY_WORKSPACE", help="A folder for files bound for an object store.")
    ] = None,
    tls: TlsFolder = None,
) -> None:
    """Run one of the four services, with the run's secret in HEADWAY_SECRET.

    `headway run` and the operator do this for you.
    """
    import asyncio
    import tempfile

    from headway.runtime.host import host
    from headway.runtime.rpc import Access
    from headway.runtime.service import Service
    from headway.runtime.sources import unpack
    from headway.spec.load import load_run

    with _reporting_errors():
        files = Path(tempfile.gettempdir(), "files")
        if sources:
            unpack(sources, files)
        spec = load_run(file, base=files if sources else None).spec
        access = Access.of(_secret(), tls)
    hosted = Service(role, spec, run_id, access, output, redis, controller, trainer, listen, model, cores, workspace)
    status = asyncio.new_event_loop().run_until_complete(host(hosted, http, termination_log, notices))
    with suppress(OSError):
        sys.stdout.flush()
    # A thread may be deep in a forward pass that nobody wants any more, and a normal exit would wait for it.
    os._exit(status)


@app.command()
def operator(
    image: Annotated[str, typer.Option(help="The image of runs that name none.")],
    namespace: Annotated[str, typer.Option(help="The operator's own namespace, which runs let calls in from.")],
    metrics_namespace: Annotated[str, typer.Option(help="Where runs may be scraped from.")] = "monitoring",
    watch_namespace: Annotated[str | None, typer.Option(help="Serve only this namespace.")] = None,
    http: Annotated[str, typer.Option(help="HOST:PORT for /metrics, /healthz and /readyz.")] = "127.0.0.1:8080",
    sweep_seconds: Annotated[float, typer.Option(min=1, help="How often to list what the watches may miss.")] = 120,
) -> None:
    """Run the Kubernetes operator. The Helm chart does this for you."""
    import asyncio

    from headway_operator.main import operate
    from headway_operator.render import Callers

    asyncio.run(operate(image, Callers(namespace, metrics_namespace), watch_namespace, http, sweep_seconds))


@app.command(hidden=True)
def redis(
    port: int,
    http: Annotated[str, typer.Option(envvar="HEADWAY_HTTP")],
    memory: Annotated[int, typer.Option(envvar="HEADWAY_MEMORY", help="The pod's, in bytes.")],
    tls: TlsFolder = None,
) -> None:
    """Be a run's Redis pod, so that a run needs only one image."""
    import asyncio

    from headway.runtime.redis_server import keep

    with _reporting_errors():
        raise typer.Exit(asyncio.run(keep(port, http, _secret(), memory, tls)))


@app.command(hidden=True)
def send_results(location: str) -> None:
    """The far end of `headway fetch`."""
    from headway.runtime.storage.results import send
    from headway.runtime.storage.run import RunStorage

    with _reporting_errors():
        send(RunStorage(location), sys.stdout.buffer)
