"""The trainer's process: resume, train, save, and leave the model and the result."""

import asyncio
from functools import partial

from grpc.aio import AioRpcError
from redis import RedisError

from headway.errors import RunFailedError
from headway.policy.transfer import WeightServer
from headway.runtime import rpc
from headway.runtime.service import Service
from headway.runtime.storage import SupersededError
from headway.tasks.model_files import fetch_model
from headway.trainer.link import Link
from headway.trainer.loop import TrainingLoop
from headway.trainer.state import SaveFailedError, TrainerState
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server


async def serve(service: Service) -> None:
    base_model = service.model_folder or await asyncio.to_thread(fetch_model, service.spec.model)
    state = await asyncio.to_thread(TrainerState, service.spec, service.output, base_model)
    weights = WeightServer()
    async with (
        rpc.serving(service.trainer_address, partial(add_WeightsServicer_to_server, weights)),
        rpc.channel(service.controller_address) as channel,
    ):
        try:
            await TrainingLoop(service, state, Link(channel), weights).run()
        except (RunFailedError, RedisError, AioRpcError) as error:
            # None of these can leave an update half made, so the steps before it are worth keeping.
            if not isinstance(error, SupersededError | SaveFailedError):
                await asyncio.to_thread(state.save)
            raise
    await asyncio.to_thread(state.save)
    if state.position.step >= service.spec.steps:
        await asyncio.to_thread(state.storage.publish_model)
        state.storage.write_result("succeeded")
