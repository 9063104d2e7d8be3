"""/metrics, /healthz and /readyz."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Signals are the service's to handle: the trainer saves before it exits."""
        return nullcontext()


@asynccontextmanager
async def health_server(
    address: str, is_ready: Callable[[], bool], is_alive: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """The address is HOST:PORT, or :PORT for every interface."""
    app = FastAPI(openapi_url=None)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    async def healthz() -> Response:
        text, status = ("ok\n", 200) if is_alive() else ("stuck\n", 503)
        return Response(text, status, media_type="text/plain")

    @app.get("/readyz")
    async def readyz() -> Response:
        text, status = ("ready\n", 200) if is_ready() else ("not ready\n", 503)
        return Response(text, status, media_type="text/plain")

    host, _, port = address.rpartition(":")
    both = not host and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (host, int(port)), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
    )
    server = _Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=1))
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
