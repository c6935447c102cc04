"""The Jupyter server's requests to the service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

import httpx

from jupyterlab_jobs.model.errors import ServiceError
from jupyterlab_jobs.service_client.discovery import ensure_service, running_service
from jupyterlab_jobs.storage.layout import Home

API_PATH = "jupyterlab-jobs/api/v1/"
RESOURCE = "jupyterlab-jobs"  # as Jupyter's authorizer knows us


class Upstream:
    @cached_property
    def _http(self) -> httpx.AsyncClient:
        # Each open panel holds a stream, and a restart takes as long as its job does to stop.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncClient(
            trust_env=False, limits=limits, timeout=httpx.Timeout(None, connect=10)
        )

    async def is_running(self) -> bool:
        return await asyncio.to_thread(running_service, Home.default()) is not None

    @asynccontextmanager
    async def open(
        self, method: str, route: str, body: bytes = b""
    ) -> AsyncIterator[httpx.Response]:
        """Only our token is sent. Jupyter's token and cookies stay with Jupyter."""
        endpoint = await asyncio.to_thread(ensure_service, Home.default())
        url = f"{endpoint.url}/api/v1/{route}"
        try:
            async with self._http.stream(
                method, url, content=body, headers=endpoint.headers
            ) as response:
                yield response
        except httpx.TransportError as error:
            raise ServiceError(f"Cannot reach the job service at {endpoint.url}: {error}") from None
