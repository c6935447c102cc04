"""Uploads and downloads by signed URLs. No message shows one, since it is a credential."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import IO

import httpx

from jupyterlab_jobs.backends.datasphere.protos import jobs
from jupyterlab_jobs.backends.datasphere.settings import DataSphereSettings
from jupyterlab_jobs.model.errors import InputError, UnreachableError

Count = Callable[[int], None]


class ExpiredError(UnreachableError):
    """The URL is no longer honoured."""


class Storage:
    def __init__(self, settings: DataSphereSettings) -> None:
        self._name = settings.name
        self._http = httpx.AsyncClient(timeout=120, trust_env=not settings.is_on_loopback)

    async def close(self) -> None:
        await self._http.aclose()

    async def upload(self, url: str, size: int, pieces: Iterator[bytes], count: Count) -> None:
        async def body() -> AsyncIterator[bytes]:
            while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
                yield piece
                count(len(piece))

        async with self._request("PUT", url, body(), {"Content-Length": str(size)}):
            pass

    async def download(self, url: str, file: jobs.File, target: IO[bytes], count: Count) -> None:
        digest = hashlib.sha256()
        async with self._request("GET", url) as response:
            async for piece in response.aiter_bytes(1 << 20):
                digest.update(piece)
                target.write(piece)
                count(len(piece))
        if file.sha256 and file.sha256.lower() != digest.hexdigest():
            raise UnreachableError(f"A file from {self._name} was damaged on its way.")
        target.seek(0)

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        url: str,
        body: AsyncIterator[bytes] | None = None,
        headers: dict[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        what = f"The storage of {self._name}"
        try:
            async with self._http.stream(method, url, content=body, headers=headers) as response:
                code = response.status_code
                answer = f"{what} answers {code} {response.reason_phrase}."
                if code == httpx.codes.FORBIDDEN:
                    raise ExpiredError(answer)
                if code in (408, 429) or response.is_server_error:
                    raise UnreachableError(answer)
                if not response.is_success:
                    raise InputError(f"{answer} Check the project's limits in DataSphere.")
                yield response
        except httpx.HTTPError as error:
            raise UnreachableError(f"{what} does not answer ({type(error).__name__}).") from None
