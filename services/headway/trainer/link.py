"""The trainer's calls to the controller."""

from collections.abc import Awaitable
from typing import Any, TypeVar

import grpc

from headway.errors import FaultError, RunFailedError
from headway.runtime import rpc
from headway.runtime.storage.history import SupersededError
from headway.wire import control_pb2 as wire
from headway.wire.control_pb2_grpc import ControllerStub
from headway.wire.weights_pb2 import WeightVersion

Reply = TypeVar("Reply")
_DEADLINE_SECONDS = 120


class ControllerAwayError(FaultError):
    """The call may or may not have arrived."""


class MustJoinError(Exception):
    """The controller does not know this incarnation, or no longer."""


class Link:
    def __init__(self, channel: grpc.aio.Channel, access: rpc.Access) -> None:
        self._stub = ControllerStub(channel)
        self._options: dict[str, Any] = {"timeout": _DEADLINE_SECONDS, "metadata": access.metadata}

    async def join(self, request: wire.JoinRequest) -> None:
        await _answer(self._stub.Join(request, **self._options))

    async def next_batch(self, weights: WeightVersion) -> wire.Batch | None:
        reply = await _answer(self._stub.NextBatch(wire.BatchRequest(weights=weights), **self._options))
        return reply.batch if reply.HasField("batch") else None

    async def report(self, report: wire.StepReport) -> None:
        await _answer(self._stub.ReportStep(report, **self._options))


async def _answer(call: Awaitable[Reply]) -> Reply:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
            raise MustJoinError(error.details()) from None
        if error.code() is grpc.StatusCode.ABORTED:
            raise SupersededError from None
        if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
            raise RunFailedError(error.details()) from None
        if not rpc.is_outage(error):
            raise
        raise ControllerAwayError(f"cannot reach the controller: {error.details()}") from None
