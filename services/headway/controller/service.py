"""The controller's process: read the data, take calls, collect scored refs, and watch the clock."""

import asyncio
from functools import partial

from headway.controller.servicer import Controller
from headway.runtime import rpc
from headway.runtime.exchange import Exchange
from headway.runtime.live import Live
from headway.runtime.service import Service
from headway.tasks.data import Dataset
from headway.wire.control_pb2_grpc import add_ControllerServicer_to_server


async def serve(service: Service) -> None:
    data = await asyncio.to_thread(Dataset, service.spec.data.train)
    exchange = Exchange(service.redis_url, service.run_id)
    controller = Controller(service.spec, service.run_id, data, exchange)
    async with rpc.serving(
        service.listen_address or service.controller_address,
        service.access,
        partial(add_ControllerServicer_to_server, controller),
        Live(service, controller.sync).add_to,
    ):
        service.ready = True
        await service.until_stopped(controller.collect(), controller.watch(service.watchdog))
