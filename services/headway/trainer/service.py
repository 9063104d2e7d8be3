"""The trainer's process: resume, train, save, and leave the model and the result."""

import asyncio
from functools import partial

from grpc.aio import AioRpcError
from redis import RedisError

from headway.errors import RunFailedError
from headway.policy.cores import compute
from headway.policy.memory import Tenants
from headway.policy.transfer import WeightServer
from headway.runtime import rpc
from headway.runtime.live import Live
from headway.runtime.service import Service
from headway.runtime.storage import SupersededError
from headway.tasks.model_files import fetch_model
from headway.trainer.link import Link
from headway.trainer.loop import TrainingLoop
from headway.trainer.reporting import report_checkpoint
from headway.trainer.state import SaveFailedError, TrainerState
from headway.trainer.succession import has_work_left, take_turn
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server


async def serve(service: Service) -> None:
    model = service.spec.model
    base_model = service.model_folder or await service.unless_stopped(asyncio.to_thread(fetch_model, model))
    async with take_turn(service):
        if await asyncio.to_thread(has_work_left, service):
            state = await compute(TrainerState, service.spec, service.output, base_model, Tenants.beside(service))
            await _train(service, state)


async def _train(service: Service, state: TrainerState) -> None:
    policy = state.learner.policy
    weights, live = WeightServer(policy.named_weights(), policy.hardware.precision), Live(service)
    address = service.listen_address or service.trainer_address
    async with (
        rpc.serving(address, partial(add_WeightsServicer_to_server, weights), live.add_to),
        rpc.channel(service.controller_address) as channel,
    ):
        loop = TrainingLoop(service, state, Link(channel), weights)
        try:
            await loop.run()
        except (SupersededError, SaveFailedError):
            raise
        except RunFailedError as error:  # Neither this nor the next can leave an update half made.
            await compute(_conclude, service, state, "failed", str(error))
            raise
        except (RedisError, AioRpcError):
            await compute(state.save)
            raise
    outcome = "succeeded" if loop.finished else "failed" if live.failure else "stopped"
    await compute(_conclude, service, state, outcome, live.failure if outcome == "failed" else None)


def _conclude(service: Service, state: TrainerState, outcome: str, cause: str | None) -> None:
    storage = state.storage
    state.save()
    storage.check_owner()
    report_checkpoint(service.progress, storage)
    if not service.ready and storage.read_json("result.json"):
        return  # It never joined, so it has changed nothing, and may not even be the same run.
    storage.rebuild_logs()
    if outcome == "succeeded":
        storage.publish_model()
    storage.write_result(outcome, cause, service.run_id)
    service.progress.succeeded = outcome == "succeeded"
