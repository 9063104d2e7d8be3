"""gRPC channels and servers. Every call needs the run's secret."""

import hmac
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

MOST_MESSAGE_BYTES = 256 << 20
TLS_NAME = "headway"
"""Each run has an authority of its own, so a certificate need not tell one pod from another."""
AUTHORITY, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"

_MESSAGE_LIMIT = ("grpc.max_receive_message_length", MOST_MESSAGE_BYTES)
# A lost node closes no connection.
_KEEPALIVE = [("grpc.keepalive_time_ms", 20_000), ("grpc.http2.max_pings_without_data", 0)]
_OUTAGES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNAUTHENTICATED,  # A pod's address may have gone to another run's.
)


@dataclass(frozen=True)
class Access:
    secret: str = field(repr=False)
    tls: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Empty for no TLS. A client needs only the authority's certificate."""

    @classmethod
    def of(cls, secret: str, tls_folder: Path | None) -> Self:
        paths = [tls_folder / name for name in (AUTHORITY, CERTIFICATE, KEY)] if tls_folder else []
        return cls(secret, {path.name: path.read_bytes() for path in paths if path.name == AUTHORITY or path.exists()})

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        """For each call."""
        return (("authorization", f"Bearer {self.secret}"),)


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        ((self._header, self._expected),) = access.metadata

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(self._header, "")
        if hmac.compare_digest(given.encode(errors="replace"), self._expected.encode()):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # This kind of handler reads no request first.


async def _refuse(requests: Any, context: Any) -> Any:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the call lacks this run's secret")


def channel(address: str, access: Access) -> grpc.aio.Channel:
    options: list[tuple[str, Any]] = [
        _MESSAGE_LIMIT,
        ("grpc.enable_http_proxy", 0),
        # Or a new channel may be given the connection of an old one, to a peer that hangs.
        ("grpc.use_local_subchannel_pool", 1),
        # A restarted peer is back within seconds; gRPC's own back-off grows to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # In a cluster it is back under another address, and nothing at the old one says no.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.min_reconnect_backoff_ms", 5000),
        *_KEEPALIVE,
    ]
    if not access.tls:
        return grpc.aio.insecure_channel(address, options)
    options.append(("grpc.ssl_target_name_override", TLS_NAME))
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(access.tls[AUTHORITY]), options)


@asynccontextmanager
async def serving(
    address: str, access: Access, *add_services: Callable[[grpc.aio.Server], None]
) -> AsyncIterator[None]:
    options = [_MESSAGE_LIMIT, *_KEEPALIVE, ("grpc.http2.max_ping_strikes", 0)]
    server = grpc.aio.server(options=options, interceptors=[_Guard(access)])
    for add_service in add_services:
        add_service(server)
    if access.tls:
        server.add_secure_port(address, grpc.ssl_server_credentials([(access.tls[KEY], access.tls[CERTIFICATE])]))
    else:
        server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=None)


def is_outage(error: grpc.aio.AioRpcError) -> bool:
    """Whether the peer was away, as opposed to refusing the call."""
    return error.code() in _OUTAGES
