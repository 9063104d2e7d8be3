"""The operator's call to a run's controller or trainer."""

import logging

import grpc

from headway.runtime import rpc
from headway.wire.live_pb2 import Progress, Settings
from headway.wire.live_pb2_grpc import LiveStub
from headway_operator.names import GRPC_PORT

log = logging.getLogger(__name__)


async def sync(address: str, settings: Settings, access: rpc.Access) -> Progress | None:
    """None if the service does not answer, as while it loads."""
    host = f"[{address}]" if ":" in address else address
    try:
        async with rpc.channel(f"{host}:{GRPC_PORT}", access) as channel:
            progress: Progress = await LiveStub(channel).Sync(settings, timeout=5, metadata=access.metadata)
    except grpc.aio.AioRpcError as error:
        log.debug("no answer from %s: %s", address, error.code())
        return None
    return progress
