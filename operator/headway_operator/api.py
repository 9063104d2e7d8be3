"""The API server, in plain JSON."""

import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiClient

from headway_operator.names import KINDS, Json

_MANAGER = "headway-operator"
_TIMEOUT = aiohttp.ClientTimeout(total=30)
PAGE = 100


class RefusedError(Exception):
    """The API server will not do that. The message is its own, and is for the user."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class ApiAwayError(Exception):
    """The API server is out of reach or overloaded, which says nothing about the request."""


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return await self._call("GET", _path(kind, namespace, name))
        except RefusedError as error:
            if error.code != 404:
                raise
            return None

    async def listing(self, kind: str, namespace: str | None, **query: Any) -> AsyncIterator[tuple[list[Json], int]]:
        """Pages, each with the resource version that the whole list was taken at."""
        while True:
            page = await self._call("GET", _path(kind, namespace), limit=PAGE, **query)
            yield page["items"] or [], int(page["metadata"]["resourceVersion"])
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def apply(self, body: Json, subresource: str | None = None) -> Json:
        path = _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"], subresource)
        return await self._call(
            "PATCH", path, body, "application/apply-patch+yaml", fieldManager=_MANAGER, force="true"
        )

    async def create(self, body: Json) -> Json:
        return await self._call("POST", _path(body["kind"], body["metadata"]["namespace"]), body)

    async def create_if_absent(self, body: Json) -> None:
        try:
            await self.create(body)
        except RefusedError as error:
            if error.code != 409:
                raise

    async def delete(self, kind: str, namespace: str, name: str, **preconditions: str) -> None:
        """An object that is gone, or no longer meets the preconditions, is left at that."""
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        try:
            await self._call("DELETE", _path(kind, namespace, name), options)
        except RefusedError as error:
            if error.code not in (404, 409):
                raise

    async def _call(
        self, method: str, path: str, body: Json | None = None, content_type: str = "application/json", **query: Any
    ) -> Json:
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type, "Accept": "application/json"},
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._client.call_api(method, url, headers, body, _request_timeout=_TIMEOUT)
            content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiAwayError(f"{method} {path}: {error!r}") from None
        if response.status in (401, 429, 502, 503, 504):
            raise ApiAwayError(f"{method} {path}: {response.status}")
        if response.status >= 400:  # Even 500 can be a refusal: that is the answer to an unknown field in an apply.
            is_json = "json" in response.headers.get("Content-Type", "")
            message = json.loads(content).get("message", "") if is_json else content.decode(errors="replace")
            raise RefusedError(response.status, message)
        return dict(json.loads(content))


def _path(kind: str, namespace: str | None, *rest: str | None) -> str:
    version, plural = KINDS[kind]
    scope = ["namespaces", namespace] if namespace else []
    return "/".join(["/api" if version == "v1" else "/apis", version, *scope, plural, *filter(None, rest)])
