"""A port on this machine's loopback for each JupyterLab job, which leads to its node."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from jupyterlab_jobs.model.envvars import LAB_TOKEN
from jupyterlab_jobs.model.errors import InputError, JobsError, SignInError, StorageError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.service.backends import Backends
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import find_record, read_record, write_record

_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class _Link:
    port: int


class Tunnels:
    """A job keeps its port if it can, so that an open page works again after an outage."""

    def __init__(self, home: Home, backends: Backends, find: Callable[[str], Job | None]) -> None:
        self._home = home
        self._backends = backends
        self._find = find
        self._servers: dict[str, asyncio.Server] = {}
        self._opening = asyncio.Lock()

    async def url(self, job: Job) -> str | None:
        """None until its JupyterLab answers, and once it has ended."""
        if job.kind != "lab":
            raise InputError(f"Job {job.label} is no JupyterLab. `jupyter jobs lab` starts one.")
        if job.status.ended or not (job.address and await self._answers(job)):
            return None
        if not (now := self._find(job.id)) or now.status.ended:  # Nothing would close its port.
            return None
        token = read_record(Private, self._home.job(job.id).private).secrets[LAB_TOKEN]
        return f"http://127.0.0.1:{await self.open(job.id)}/lab?token={token}"

    async def open(self, job_id: str) -> int:
        async with self._opening:
            if job_id not in self._servers:
                path, last = self._home.job(job_id).link, None
                with suppress(StorageError):
                    last = find_record(_Link, path)
                listen = partial(asyncio.start_server, partial(self._carry, job_id), "127.0.0.1")
                try:
                    self._servers[job_id] = await listen(last.port if last else 0)
                except OSError:
                    self._servers[job_id] = await listen(0)
                write_record(path, _Link(self._port(job_id)))
            return self._port(job_id)

    def close(self, job_id: str) -> None:
        if server := self._servers.pop(job_id, None):
            server.close()

    def _port(self, job_id: str) -> int:
        return int(self._servers[job_id].sockets[0].getsockname()[1])

    async def _answers(self, job: Job) -> bool:
        try:
            async with self._backends.of(job).connect(job) as (reader, writer):
                writer.write(b"GET /api HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
                line = await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS)
                return line.startswith(b"HTTP/")
        except (SignInError, InputError):
            raise
        except (JobsError, OSError, asyncio.TimeoutError):
            return False

    async def _carry(
        self, job_id: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            with suppress(JobsError, OSError, asyncio.CancelledError):
                if (job := self._find(job_id)) and job.address:
                    async with self._backends.of(job).connect(job) as (far_reader, far_writer):
                        sending = asyncio.create_task(_pump(reader, far_writer))
                        await _pump(far_reader, writer)
                        sending.cancel()
        finally:
            writer.close()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
