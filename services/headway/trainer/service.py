"""The trainer's process: resume, train, save, and leave the model and the result."""

import asyncio
from functools import partial

from grpc.aio import AioRpcError
from redis import RedisError

from headway.errors import FaultError, RunFailedError
from headway.policy.cores import compute
from headway.policy.memory import Tenants
from headway.policy.transfer import WeightServer
from headway.runtime import rpc
from headway.runtime.live import Live
from headway.runtime.redaction import redact
from headway.runtime.service import Service
from headway.runtime.storage.history import SupersededError
from headway.runtime.storage.presence import present
from headway.runtime.storage.run import RunStorage
from headway.tasks.model_files import fetch_model
from headway.trainer.link import Link
from headway.trainer.loop import TrainingLoop
from headway.trainer.reporting import report_checkpoint, report_figures
from headway.trainer.saver import SaveFailedError, Saver
from headway.trainer.state import TrainerState
from headway.trainer.succession import has_work_left, wait_for_turn
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server


async def serve(service: Service) -> None:
    model = service.spec.model
    base_model = service.model_folder or await service.unless_stopped(asyncio.to_thread(fetch_model, model))
    storage = await service.unless_stopped(asyncio.to_thread(wait_for_turn, service))
    if not await asyncio.to_thread(has_work_left, service, storage) or service.stopping.is_set():
        return
    await asyncio.to_thread(storage.claim, service.run_id)
    with present(service.output, storage.history, service.run_id, service.stopping.is_set):
        state = await compute(TrainerState, service.spec, storage, base_model, Tenants.beside(service))
        # It may have gone back from a damaged checkpoint.
        report_figures(service.progress, await asyncio.to_thread(storage.last_metrics))
        report_checkpoint(service.progress, storage)
        await _train(service, state)


async def _train(service: Service, state: TrainerState) -> None:
    policy, saver = state.learner.policy, Saver(service, state)
    weights, live = WeightServer(policy.named_weights(), policy.hardware.precision), Live(service)
    address = service.listen_address or service.trainer_address

    async def conclude(outcome: str, cause: str | None) -> None:
        await saver.save()
        with saver.watched("writing the result"):
            await asyncio.to_thread(_leave_result, service, state.storage, outcome, cause)

    async with (
        rpc.serving(address, service.access, partial(add_WeightsServicer_to_server, weights), live.add_to),
        rpc.channel(service.controller_address, service.access) as channel,
    ):
        loop = TrainingLoop(service, state, saver, Link(channel, service.access), weights)
        try:
            await loop.run()
        except (SupersededError, SaveFailedError):
            raise
        except RunFailedError as error:  # Neither this nor the next can leave an update half made.
            await conclude("failed", redact(str(error)))
            raise
        except (FaultError, RedisError, AioRpcError):
            await saver.save()
            raise
    outcome = "succeeded" if loop.finished else "failed" if live.failure else "stopped"
    await conclude(outcome, live.failure if outcome == "failed" else None)


def _leave_result(service: Service, storage: RunStorage, outcome: str, cause: str | None) -> None:
    if not service.ready and storage.result():
        return  # It never joined, so it has changed nothing, and may not even be the same run.
    storage.rebuild_logs()
    if outcome == "succeeded":
        storage.publish_model()
    storage.write_result(outcome, cause, service.run_id)
    service.progress.succeeded = outcome == "succeeded"
