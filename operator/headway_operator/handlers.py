"""kopf's part: it watches, and its handlers only note what they see.

kopf never retries an event handler, and its other handlers, timers and daemons put a finalizer on each run, which
would keep the run and its namespace from being deleted once the operator is uninstalled.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import kopf

from headway_operator.api import PAGE
from headway_operator.cache import Cache
from headway_operator.names import KINDS, RUN_UID, WATCHED


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf copies each event's object several times for a diff, which only its other kinds of handler use."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return kopf.BodyEssence()


def registry_for(cache: Cache) -> kopf.OperatorRegistry:
    def noting(kind: str) -> Callable[..., Awaitable[None]]:
        async def note(event: Any, **_: Any) -> None:
            cache.watch_events[kind] += 1
            cache.see(kind, event["object"], gone=event["type"] == "DELETED")

        return note

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in WATCHED:
        kopf.on.event(*KINDS[kind], id=kind, registry=registry)(noting(kind))
    return registry


def watch_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It needs the right to list namespaces and CRDs.
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.queueing.idle_timeout = 0.1  # An idle worker holds its object's last event.
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.watching.chunk_size = PAGE
    settings.watching.server_timeout = 60
    settings.watching.client_timeout = 70
    for kind in WATCHED:
        if kind != "TrainingRun":
            settings.watching.label_selectors[KINDS[kind]] = RUN_UID
    return settings
