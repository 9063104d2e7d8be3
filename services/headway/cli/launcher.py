"""Starting the four services and Redis on this machine, keeping them alive, and ending them."""

import asyncio
import json
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import grpc
import psutil
import redis
import yaml

from headway.cli.children import Child, RedisChild, ServiceChild
from headway.cli.progress import LineFeed
from headway.errors import BadInputError, RunFailedError
from headway.runtime.exchange import Exchange
from headway.runtime.processes import ProcessGroup
from headway.runtime.redis_server import ping, server_command, socket_url
from headway.runtime.rpc import Access
from headway.runtime.storage.run import RunStorage
from headway.spec.models import TrainingRun
from headway.wire.live_pb2 import Settings
from headway.wire.live_pb2_grpc import LiveStub

_PAUSES = (0, 1, 4)
"""The seconds before each restart. One more death with no new step fails the run."""


def check_redis(url: str) -> None:
    try:
        ping(url, 5)
    except (TypeError, ValueError):  # These errors quote parts of the URL, which may be parts of a password.
        raise BadInputError("redis.url is not valid; check its options, and percent-encode its password") from None
    except redis.RedisError as error:
        raise BadInputError(f"cannot use the server at redis.url: {error}") from None


class Launcher:
    def __init__(
        self, run: TrainingRun, run_id: str, storage: RunStorage, model_folder: Path, say: Callable[[str], None]
    ) -> None:
        spec, self._folder = run.spec, storage.workspace
        self._say = say
        self._furthest_step = 0
        self._is_saving = False
        self._own_redis = spec.redis.url
        self._run_id = run_id
        self._spec = spec
        self._excused_at = 0.0
        logs = self._folder / "logs"
        logs.mkdir(exist_ok=True)
        # mkdtemp's folder is for this user alone, and every socket is in it.
        scratch, secret = Path(tempfile.mkdtemp(prefix="headway-")), secrets.token_hex(32)
        self._group = ProcessGroup(scratch)
        self._notices = LineFeed(scratch / "notices")
        (scratch / "cores").mkdir()
        (scratch / "run.yaml").write_text(yaml.safe_dump(run.model_dump(exclude={"spec": {"redis"}})))
        wiring = {
            "HEADWAY_FILE": str(scratch / "run.yaml"),
            "HEADWAY_RUN_ID": run_id,
            "HEADWAY_SECRET": secret,
            "HEADWAY_OUTPUT": str(self._folder.absolute()) if storage.store.folder else storage.store.location,
            "HEADWAY_WORKSPACE": str(self._folder.absolute()),
            "HEADWAY_REDIS": self._own_redis or socket_url(scratch, secret),
            "HEADWAY_CONTROLLER": f"unix:{scratch}/controller",
            "HEADWAY_TRAINER": f"unix:{scratch}/trainer",
            "HEADWAY_MODEL": str(model_folder),
            "HEADWAY_CORES": str(scratch / "cores"),
            "HEADWAY_NOTICES": str(scratch / "notices"),
        }
        self._controller_address, self._access = wiring["HEADWAY_CONTROLLER"], Access(secret)
        names = ["trainer", "controller"]
        names += [f"{role}-{index}" for role in ("rollout", "reward") for index in range(getattr(spec, role).replicas)]
        self._services = [ServiceChild(name, wiring, self._group, logs, scratch, spec) for name in names]
        self._trainer = self._services[0]
        self._children: list[Child] = [*self._services]
        if not self._own_redis:
            command = server_command(scratch, secret, psutil.virtual_memory().total // 4)
            self._children.insert(0, RedisChild(command, wiring["HEADWAY_REDIS"], self._group, logs, spec))

    def __enter__(self) -> Self:
        for child in self._children:
            child.start()
        self._list_children()
        return self

    def __exit__(self, *exception: object) -> None:
        self._group.close()
        self._notices.close()
        (self._folder / "services.json").unlink(missing_ok=True)
        if self._own_redis:
            with suppress(redis.RedisError, TimeoutError):  # The keys also expire by themselves.
                asyncio.run(asyncio.wait_for(self._clear_redis(self._own_redis), 10))

    def loading(self) -> list[str]:
        """The services that are not ready yet."""
        return [service.name for service in self._services if not service.is_ready]

    def excuse_the_wait(self) -> None:
        """Loading has a deadline of its own, so the controller must not take it for a stall."""
        if not self.loading() or time.monotonic() - self._excused_at < 1:
            return
        spec, self._excused_at = self._spec, time.monotonic()
        adaptive = spec.adaptive_async.model_dump_json()
        settings = Settings(run=self._run_id, steps=spec.steps, adaptive_async_json=adaptive, waiting_for_pods=True)
        with suppress(grpc.RpcError), grpc.insecure_channel(self._controller_address) as channel:
            LiveStub(channel).Sync(settings, timeout=0.3, metadata=self._access.metadata)

    def pass_on_notices(self) -> None:
        for notice in self._notices.poll():
            self._say(f"warning: {notice.decode(errors='replace')}")

    def step_finished(self, step: int) -> None:
        """A step that is done again after a restart does not show that the fault has gone."""
        if step > self._furthest_step:
            self._furthest_step = step
            for child in self._children:
                child.deaths = 0

    def trainer_has_ended(self) -> bool:
        return self._trainer.process.poll() is not None

    def has_succeeded(self) -> bool:
        return self.trainer_has_ended() and self._trainer.last_words().progress.succeeded

    def restart_the_dead(self) -> None:
        """Raises when a service says that the run has failed, or keeps dying."""
        for child in self._children:
            if child.process.poll() is None or self.has_succeeded():
                continue
            if child.restart_at is None:
                child.restart_at = time.monotonic() + self._pause_for(child)
                self._say(f"Restarting {child.name}: {child.cause().splitlines()[-1]}")
            if time.monotonic() >= child.restart_at:
                child.start()
                self._list_children()

    def begin_stopping(self) -> None:
        """Tell the trainer to save and exit, and give it the whole machine for that."""
        # One that is not ready has trained nothing since it started.
        self._is_saving = not self.trainer_has_ended() and bool(self._trainer.is_ready or self._trainer.ask(1))
        if self._is_saving:
            self._trainer.process.terminate()
        else:
            self._trainer.process.kill()
        for service in self._services[1:]:
            service.process.kill()

    def failure_to_save(self) -> RunFailedError | None:
        if not (self._is_saving and self._trainer.process.poll()):
            return None
        return RunFailedError(f"the trainer did not save: {self._trainer.cause()}")

    def _pause_for(self, child: Child) -> float:
        status = child.process.returncode if isinstance(child, ServiceChild) else None
        if status == RunFailedError.exit_status:
            raise RunFailedError(child.cause())
        # Once the input has served for a step, it is more likely that a hub or a server is away for a moment.
        if status == BadInputError.exit_status and not self._furthest_step:
            raise BadInputError(child.cause())
        child.deaths += 1
        if child.deaths > len(_PAUSES):
            raise RunFailedError(
                f"{child.name} died {child.deaths} times without a new step (see {child.log}): {child.cause()}"
            )
        return _PAUSES[child.deaths - 1]

    def _list_children(self) -> None:
        listing: dict[str, dict[str, object]] = {child.name: {"pid": child.process.pid} for child in self._children}
        for service in self._services:
            listing[service.name]["url"] = f"http://127.0.0.1:{service.port}"
        draft = self._folder / "logs" / "services.json"
        with suppress(OSError):  # If the disk is full, the trainer says so.
            draft.write_text(json.dumps(listing, indent=2))
            draft.replace(self._folder / "services.json")

    async def _clear_redis(self, url: str) -> None:
        exchange = Exchange(url, self._run_id)
        await exchange.clear()
        await exchange.close()
