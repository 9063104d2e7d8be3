"""gRPC channels and servers, with the options that every service uses."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc

_MESSAGE_LIMIT = ("grpc.max_receive_message_length", 1 << 30)


def channel(address: str) -> grpc.aio.Channel:
    options = [
        _MESSAGE_LIMIT,
        ("grpc.enable_http_proxy", 0),
        # A restarted peer is back within seconds; gRPC's own back-off grows to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    return grpc.aio.insecure_channel(address, options)


@asynccontextmanager
async def serving(address: str, add_service: Callable[[grpc.aio.Server], None]) -> AsyncIterator[None]:
    server = grpc.aio.server(options=[_MESSAGE_LIMIT])
    add_service(server)
    server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=None)


def is_outage(error: grpc.aio.AioRpcError) -> bool:
    """Whether the peer was away, as opposed to refusing the call."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
