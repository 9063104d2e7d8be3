"""Calling a run's servers as a stranger might."""

import grpc

from headway.wire import control_pb2, live_pb2, weights_pb2

METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (control_pb2, live_pb2, weights_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


def answers_to_every_call(address, secret, authority=None):
    """The status codes. With the certificate of an `authority`, the calls go over TLS."""
    metadata, codes = [] if secret is None else [("authorization", f"Bearer {secret}")], set()
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "headway")]
    with (
        grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), options)
        if authority
        else grpc.insecure_channel(address, options[:1])
    ) as channel:
        for method in METHODS:
            try:
                list(channel.stream_stream(method)(iter([b""]), timeout=30, metadata=metadata))
                codes.add(grpc.StatusCode.OK)
            except grpc.RpcError as error:
                codes.add(error.code())
    return codes
