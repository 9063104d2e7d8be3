"""A service's side of the operator's call: new settings in, progress out."""

from collections.abc import Callable
from typing import Any

import grpc

from headway.runtime.service import Service
from headway.spec.models import AdaptiveAsync, Spec
from headway.wire.live_pb2 import Progress, Settings
from headway.wire.live_pb2_grpc import LiveServicer, add_LiveServicer_to_server


class Live(LiveServicer):
    def __init__(self, service: Service, on_sync: Callable[[Spec, bool], None] = lambda *_: None) -> None:
        """`on_sync` gets the spec, and whether the run is waiting for pods."""
        self.failure = ""
        self._service = service
        self._on_sync = on_sync

    def add_to(self, server: grpc.aio.Server) -> None:
        add_LiveServicer_to_server(self, server)

    async def Sync(self, request: Settings, context: grpc.aio.ServicerContext[Any, Any]) -> Progress:
        service = self._service
        if request.run != service.run_id:  # A pod's address may have been another run's a moment ago.
            await context.abort(grpc.StatusCode.NOT_FOUND, "this is another run")
        self.failure = request.failure
        adaptive_async = AdaptiveAsync.model_validate_json(request.adaptive_async_json)
        service.spec = service.spec.model_copy(update={"steps": request.steps, "adaptive_async": adaptive_async})
        self._on_sync(service.spec, request.waiting_for_pods)
        return service.progress
