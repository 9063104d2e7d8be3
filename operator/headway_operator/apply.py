"""Making a run's objects what they should be, with no request when they already are."""

import time
from collections.abc import Sequence

from headway_operator.api import Api, RefusedError
from headway_operator.cache import Cache, Key, content_of
from headway_operator.digests import digest
from headway_operator.merge import merge
from headway_operator.names import RUN_UID, Json, RunRef
from headway_operator.observe import Problem

_LONGEST_PAUSE_SECONDS = 60


class Applier:
    """The API server adds defaults and rewrites quantities, so an object cannot be compared with what was sent.

    It is compared with what the API server answered when it was last applied.
    """

    def __init__(self, api: Api, cache: Cache, run: RunRef) -> None:
        self.refusal: Problem | None = None
        self._api = api
        self._cache = cache
        self._run = run
        self._objects = cache.families[run.namespace, run.uid].objects
        self._applied: dict[Key, tuple[bytes, bytes]] = {}
        self._refused: dict[Key, tuple[bytes, float, Problem]] = {}
        self._pause = 1.0
        self._has_made_the_secret = False

    async def apply(self, wanted: Sequence[Json]) -> None:
        refusals = []
        for body in wanted:
            key = body["kind"], body["metadata"]["name"]
            if refusal := await self._apply(key, body):
                refusals.append(refusal)
                if key not in self._objects:  # The run cannot start, so the pods after this would only hold GPUs.
                    break
        self.refusal = refusals[0] if refusals else None
        if not refusals:
            self._pause = 1.0

    async def remove_deployments(self, keep: Sequence[Json]) -> None:
        names = {body["metadata"]["name"] for body in keep if body["kind"] == "Deployment"}
        for (kind, name), live in list(self._objects.items()):
            if kind == "Deployment" and name not in names and name == self._run.child(live.role or ""):
                await self._api.delete(kind, self._run.namespace, name, uid=live.uid)
                self._objects.pop((kind, name), None)

    def doubt_the_secret(self) -> None:
        """The operator may not read Secrets, so it learns that one is gone only from a pod that cannot start."""
        self._has_made_the_secret = False

    def exists(self, body: Json) -> bool:
        return (body["kind"], body["metadata"]["name"]) in self._objects

    async def _apply(self, key: Key, body: Json) -> Problem | None:
        live = self._objects.get(key)
        if live and live.size:  # A claim grows by hand. Asking for the old size would get the whole apply refused.
            body = merge(body, {"spec": {"resources": {"requests": {"storage": live.size}}}})
        sent = digest(body)
        if live and self._applied.get(key) == (sent, live.content):
            return None
        if (refused := self._refused.get(key)) and refused[0] == sent and time.monotonic() < refused[1]:
            return refused[2]
        try:
            if key[0] == "Secret":
                await self._make_the_secret(body)
                return None
            if not live:
                await self._check_free(key)
            answer = await self._api.apply(body)
        except RefusedError as error:
            problem = Problem("ObjectRefused", f"{' '.join(key)}: {error}"[:2000])
            self._refused[key] = sent, time.monotonic() + self._pause, problem
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            return problem
        self._cache.see(key[0], answer)
        self._applied[key] = sent, content_of(answer)
        return None

    async def _make_the_secret(self, body: Json) -> None:
        if not self._has_made_the_secret:
            await self._api.create_if_absent(body)
            self._has_made_the_secret = True

    async def _check_free(self, key: Key) -> None:
        """A forced apply would take over whatever has the name, which the run's author may have no right to touch."""
        if key[1] == self._run.claim or not (found := await self._api.get(key[0], self._run.namespace, key[1])):
            return
        metadata = found["metadata"]
        owners = [owner["uid"] for owner in metadata.get("ownerReferences", [])]
        if self._run.uid not in (*owners, metadata.get("labels", {}).get(RUN_UID)):
            raise RefusedError(409, "it exists already, and is not this run's")
