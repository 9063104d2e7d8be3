"""The rollout process: start an engine, and stay attached to the controller."""

import asyncio
import gc
import sys

from headway.policy.cores import compute
from headway.rollout.engines import ENGINES
from headway.rollout.replica import Replica
from headway.runtime import rpc
from headway.runtime.exchange import Exchange
from headway.runtime.service import Service
from headway.tasks.chat import Chat
from headway.tasks.model_files import fetch_model


async def serve(service: Service) -> None:
    spec = service.spec
    folder = service.model_folder or await asyncio.to_thread(fetch_model, spec.model)
    chat = await asyncio.to_thread(Chat, folder)
    engine = await compute(ENGINES[spec.rollout.engine], service, folder)
    # The engine's thread must not stand still for long: neither for this one, nor for a search through torch's objects.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    exchange = Exchange(service.redis_url, service.run_id)

    async def stay_attached() -> None:
        async with rpc.channel(service.controller_address) as channel:
            while True:
                await Replica(engine, chat, exchange).attach(channel)
                await asyncio.sleep(0.1)

    service.ready = True
    await service.until_stopped(engine.run(), stay_attached())
