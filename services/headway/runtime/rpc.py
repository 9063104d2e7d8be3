"""gRPC channels and servers, with the options that every service uses."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc

_MESSAGE_LIMIT = ("grpc.max_receive_message_length", 1 << 30)
# A lost node closes no connection.
_KEEPALIVE = [("grpc.keepalive_time_ms", 20_000), ("grpc.http2.max_pings_without_data", 0)]


def channel(address: str) -> grpc.aio.Channel:
    options = [
        _MESSAGE_LIMIT,
        ("grpc.enable_http_proxy", 0),
        # A restarted peer is back within seconds; gRPC's own back-off grows to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # In a cluster it is back under another address, and nothing at the old one says no.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.min_reconnect_backoff_ms", 5000),
        *_KEEPALIVE,
    ]
    return grpc.aio.insecure_channel(address, options)


@asynccontextmanager
async def serving(address: str, *add_services: Callable[[grpc.aio.Server], None]) -> AsyncIterator[None]:
    server = grpc.aio.server(options=[_MESSAGE_LIMIT, *_KEEPALIVE, ("grpc.http2.max_ping_strikes", 0)])
    for add_service in add_services:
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
