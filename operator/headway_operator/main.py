"""The operator's process: kopf's watches, a list now and then, and a task for each run."""

import asyncio
import logging
import os

import kopf
from kubernetes.aio import client, config
from prometheus_client import REGISTRY

from headway.runtime.health import health_server
from headway.runtime.redaction import log_without_secrets
from headway_operator.api import Api
from headway_operator.cache import Cache
from headway_operator.handlers import registry_for, watch_settings
from headway_operator.keys import operator_key
from headway_operator.metrics import Fleet
from headway_operator.names import RunRef
from headway_operator.reconcile import Context, Reconciler
from headway_operator.render import Callers
from headway_operator.sweep import Sweeper

_TURNS = 8


async def operate(image: str, callers: Callers, watched_namespace: str | None, http: str, sweep_seconds: float) -> None:
    log_without_secrets()
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    os.environ.setdefault("USER", "headway")  # kopf asks for the user's name, which the passwd file need not have.
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()
    else:
        await config.load_kube_config()

    configuration = client.Configuration.get_default_copy()
    # As kopf does. Looking for a proxy and a .netrc costs each request two trips to a thread.
    configuration.client_session_kwargs = {"trust_env": False}
    async with client.ApiClient(configuration) as connection:
        api, cache = Api(connection), Cache()
        sweeper = Sweeper(api, cache, watched_namespace, sweep_seconds)
        REGISTRY.register(Fleet(cache))
        async with health_server(http, sweeper.has_swept.is_set, sweeper.is_alive), asyncio.TaskGroup() as tasks:
            sweeping = tasks.create_task(sweeper.run())
            # Until then a run's pods would look missing, and the CRD, which kopf looks for only once, may be.
            await sweeper.has_swept.wait()
            key = await operator_key(api, watched_namespace or callers.operator)
            context = Context(api, cache, image, callers, key, asyncio.Semaphore(_TURNS))
            following = tasks.create_task(_follow_runs(context))
            await kopf.operator(
                registry=registry_for(cache),
                settings=watch_settings(),
                standalone=True,
                clusterwide=not watched_namespace,
                namespaces=[watched_namespace] if watched_namespace else [],
            )
            sweeping.cancel()
            following.cancel()


async def _follow_runs(context: Context) -> None:
    following: dict[tuple[str, str], asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            context.cache.new_run.clear()
            following = {key: task for key, task in following.items() if not task.done()}
            for key, family in context.cache.families.items():
                if family.run and key not in following:
                    following[key] = tasks.create_task(Reconciler(context, RunRef.of(family.run)).follow())
            await context.cache.new_run.wait()
