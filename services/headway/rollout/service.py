"""The rollout process: start an engine, and stay attached to the controller."""

import asyncio
import gc
import sys

from headway.policy.cores import compute
from headway.rollout.engines import ENGINES
from headway.rollout.replica import Replica, pass_trial
from headway.runtime import rpc
from headway.runtime.exchange import Exchange
from headway.runtime.service import Service
from headway.tasks.chat import Chat
from headway.tasks.model_files import fetch_model


async def serve(service: Service) -> None:
    spec = service.spec
    folder = service.model_folder or await asyncio.to_thread(fetch_model, spec.model)
    chat = await asyncio.to_thread(Chat, folder, spec.model.trust_remote_code)
    engine = await compute(ENGINES[spec.rollout.engine], service, folder)
    # The engine's thread must not stand still for long: neither for this one, nor for a search through torch's objects.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    exchange = Exchange(service.redis_url, service.run_id)

    async def stay_attached() -> None:
        # A replica that dies of any work must not take leases each time that it is started.
        await pass_trial(engine, service.watchdog)
        service.ready = True
        # The channel backs off by itself. The wait has no end here, because the trainer's and the controller's have.
        while True:
            async with rpc.channel(service.controller_address, service.access) as channel:
                await Replica(engine, chat, exchange, service.access, service.watchdog).attach(channel)
            await asyncio.sleep(0.2)

    await service.until_stopped(engine.run(), stay_attached())
