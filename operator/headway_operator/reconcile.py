"""One run's task: look, decide, say so, act, and wait for a change."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from headway.errors import BadInputError
from headway.spec.load import spec_of
from headway.spec.models import Spec
from headway.wire.live_pb2 import Progress, Settings
from headway_operator import link
from headway_operator.api import Api, ApiAwayError, RefusedError
from headway_operator.apply import Applier
from headway_operator.cache import Cache
from headway_operator.decide import decide, refuse
from headway_operator.keys import RunKeys
from headway_operator.metrics import ERRORS
from headway_operator.names import RUN_TYPE, Json, RunRef
from headway_operator.observe import Pod, Problem
from headway_operator.render import Callers, render
from headway_operator.seen import Seen, Tally, current_pods, earlier_trainer
from headway_operator.status import Status
from headway_operator.story import Event, story

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_IDLE_SECONDS = 10
_SETTLE_SECONDS = 0.5
"""Changes come in bursts, and one pass can take a whole burst."""


@dataclass(frozen=True)
class Context:
    api: Api
    cache: Cache
    default_image: str
    callers: Callers
    key: bytes = field(repr=False)
    turns: asyncio.Semaphore
    """Bounds the requests in flight. Runs take turns in order, and none holds its turn while it waits for a pod."""


class Reconciler:
    def __init__(self, context: Context, run: RunRef) -> None:
        self._context = context
        self._run = run
        self._family = context.cache.families[run.namespace, run.uid]
        self._applier = Applier(context.api, context.cache, run)
        self._rendered: tuple[object, list[Json]] = None, []
        self._tally = Tally()
        self._keys = RunKeys.of(context.key, run)

    async def follow(self) -> None:
        """Until the run is deleted. Its objects then go by their owner references, with or without the operator."""
        failures = 0
        while (body := self._family.run) and "deletionTimestamp" not in body["metadata"]:
            self._family.changed.clear()
            try:
                status = await self._pass(body)
            except Exception as error:  # Whatever is wrong with one run must not end the operator, or the retries.
                expected = isinstance(error, ApiAwayError | RefusedError)
                log.warning("%s/%s: %s", self._run.namespace, self._run.name, error, exc_info=not expected)
                ERRORS.inc()
                failures += 1
                await asyncio.sleep(min(30, 0.25 * 2 ** min(failures, 10)))
                continue
            failures = 0
            await asyncio.sleep(_SETTLE_SECONDS)
            with suppress(TimeoutError):
                busy = status.phase in ("Starting", "Running") or self._applier.refusal
                await asyncio.wait_for(self._family.changed.wait(), _POLL_SECONDS if busy else _IDLE_SECONDS)

    async def _pass(self, body: Json) -> Status:
        before = Status.model_validate(body["status"])
        try:
            spec = spec_of(body)
        except BadInputError as error:
            async with self._context.turns:
                status = await self._publish(before, refuse(before, self._look(body, before, None), str(error)))
                await self._applier.remove_deployments(keep=[])
            return status

        progress = await self._sync(spec, before) if before.is_active else None
        async with self._context.turns:
            seen = await self._explained(self._look(body, before, progress))
            status = decide(self._run, spec, before, seen, self._context.default_image)
            # First, because pods carry the attempt's number, and are the only other witness of how it ended.
            await self._publish(before, status)
            if any(pod.problem and self._keys.name in pod.problem.message for pod in seen.pods):
                self._applier.doubt_the_secret()
            if status.is_active:
                await self._act(body, spec, status)
        if not status.is_active:
            if status.failure:
                await self._sync(spec, status)
            async with self._context.turns:
                await self._act(body, spec, status)
        if seen.refusal != self._applier.refusal:
            self._family.changed.set()
        return status

    def _look(self, body: Json, status: Status, progress: Progress | None) -> Seen:
        family, pods = self._family, self._family.pods
        deaths = self._tally.deaths(status, pods, progress)
        return Seen(
            generation=body["metadata"]["generation"],
            now=datetime.now(UTC).replace(microsecond=0),
            pods=pods,
            refusal=self._applier.refusal,
            refused_pods={live.role: live.refusal for live in family.objects.values() if live.role and live.refusal},
            progress=progress,
            trainer_exit=family.trainer_exits.get(str(status.attempt)),
            unreachable=self._tally.unreachable,
            deaths=deaths,
        )

    async def _explained(self, seen: Seen) -> Seen:
        """A pod whose volume cannot be mounted says only that it is being created. The reason is in an Event."""

        async def explained(pod: Pod) -> Pod:
            if pod.started or pod.problem or not pod.scheduled or (seen.now - pod.created).total_seconds() < 10:
                return pod
            about = f"involvedObject.kind=Pod,involvedObject.name={pod.name},type=Warning"
            async for events, _ in self._context.api.listing("Event", self._run.namespace, fieldSelector=about):
                for event in events:
                    # Other warnings hold nothing up, and scheduling is over.
                    if event["reason"].startswith("Failed") and event["reason"] != "FailedScheduling":
                        pod = replace(pod, problem=Problem(event["reason"], event["message"]))
            return pod

        return replace(seen, pods=[await explained(pod) for pod in seen.pods])

    async def _sync(self, spec: Spec, status: Status) -> Progress | None:
        """Give the controller and the trainer the live settings. Return the trainer's progress."""
        settings = Settings(
            run=self._run.run_id(status.attempt or 0),
            steps=spec.steps,
            adaptive_async_json=spec.adaptive_async.model_dump_json(exclude_defaults=True),
            waiting_for_pods=status.phase != "Running",
            failure=status.failure.cause if status.failure else "",
        )
        addresses = {pod.role: pod.address for pod in current_pods(status, self._family.pods) if pod.address}
        access = self._keys.access(spec.tls)
        called = [role for role in ("controller", "trainer") if role in addresses]
        calls = {role: link.sync(addresses[role], settings, access) for role in called}
        return dict(zip(calls, await asyncio.gather(*calls.values()), strict=True)).get("trainer")

    async def _act(self, body: Json, spec: Spec, status: Status) -> None:
        key = body["metadata"]["generation"], status.image, status.attempt
        if key != self._rendered[0]:
            objects = render(
                self._run, spec, status.image or "", status.attempt or 0, self._context.callers, self._keys
            )
            self._rendered = key, objects
        wanted = self._rendered[1]
        if not status.is_active or earlier_trainer(status, self._family.pods):
            # The claim is kept up because `deleteWithRun` may change. One that the user has deleted stays deleted.
            wanted = [each for each in wanted if each["kind"] == "PersistentVolumeClaim" and self._applier.exists(each)]
        await self._applier.remove_deployments(keep=wanted)
        await self._applier.apply(wanted)

        lifetime, ended = spec.ttl_seconds_after_finished, status.completion_time
        has_expired = ended and lifetime is not None and (datetime.now(UTC) - ended).total_seconds() >= lifetime
        latest = self._family.run
        # A refused claim may still have the owner reference that its user has just asked to be rid of.
        if (
            has_expired
            and not self._applier.refusal
            and latest
            and latest["metadata"]["generation"] == body["metadata"]["generation"]
        ):
            unchanged = {"uid": self._run.uid, "resourceVersion": latest["metadata"]["resourceVersion"]}
            await self._context.api.delete("TrainingRun", self._run.namespace, self._run.name, **unchanged)

    async def _publish(self, before: Status, status: Status) -> Status:
        if status != before:
            run = self._run
            metadata = {"namespace": run.namespace, "name": run.name, "uid": run.uid}
            written = RUN_TYPE | {"metadata": metadata, "status": status.model_dump(mode="json", exclude_none=True)}
            self._context.cache.see("TrainingRun", await self._context.api.apply(written, "status"))
            for event in story(before, status):
                await self._tell(event)
        return status

    async def _tell(self, event: Event) -> None:
        run, now = self._run, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        log.info("%s/%s: %s: %s", run.namespace, run.name, event.reason, event.message)
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": run.namespace, "generateName": f"{run.name}."},
            "involvedObject": run.reference() | {"namespace": run.namespace},
            "source": {"component": "headway-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        } | event._asdict()
        with suppress(RefusedError, ApiAwayError):  # The status has it too.
            await self._context.api.create(body)
