"""A way to the API server that counts requests, and can go wrong on demand."""

import asyncio
import socket
import ssl
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web


class ApiProxy:
    def __init__(self, server, authority, token):
        self.requests = Counter()
        self.silent_watches = False
        self.overloaded = False
        self._server, self._token = server, token
        self._trust = ssl.create_default_context(cafile=authority)

    @property
    def writes(self):
        return sum(count for method, count in self.requests.items() if method != "GET")

    @contextmanager
    def serving(self):
        listener, loop, stop = socket.create_server(("127.0.0.1", 0)), asyncio.new_event_loop(), asyncio.Event()
        thread = threading.Thread(target=loop.run_until_complete, args=[self._serve(listener, stop)], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()

    async def _serve(self, listener, stop):
        connector = aiohttp.TCPConnector(ssl=self._trust, limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session:
            runner = web.ServerRunner(web.Server(self._forward, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            await web.SockSite(runner, listener).start()
            await stop.wait()
            await runner.cleanup()

    async def _forward(self, request):
        self.requests[request.method] += 1
        if self.overloaded:
            return web.json_response({"kind": "Status", "code": 429, "message": "too many requests"}, status=429)
        headers = {"Authorization": f"Bearer {self._token}"}
        headers["Content-Type"] = request.headers.get("Content-Type", "application/json")
        url, body = self._server + request.path_qs, await request.read()
        async with self._session.request(request.method, url, data=body, headers=headers) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    if not (self.silent_watches and "watch" in request.query):
                        await response.write(chunk)
            return response
