"""Answers, through the agent, a running job's requests for files that were not sent with it."""

from __future__ import annotations

import asyncio
import logging

from jupyterlab_jobs.backends.remote.base import Charge
from jupyterlab_jobs.backends.shell.link import Link
from jupyterlab_jobs.backends.shell.uploading import upload
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.folders import file_requests
from jupyterlab_jobs.model.errors import JobsError

_RENEW_SECONDS = 2
_READERS = 3  # The service's other work shares the threads that read files.

log = logging.getLogger(__name__)


class RequestRelay:
    """Lasts as long as its link. The next one finds the unanswered requests in the job's folder."""

    def __init__(self, link: Link, store: BlobStore, charge: Charge) -> None:
        self._link = link
        self._store = store
        self._job_id, self._spec = charge.job.id, charge.spec
        self._reading = asyncio.Semaphore(_READERS)
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def taken(self) -> list[str]:
        return list(self._tasks)

    def update(self, unanswered: list[str]) -> None:
        """Start on new requests, and drop those that the job no longer waits for."""
        for name in self._tasks.keys() - unanswered:
            self._tasks.pop(name).cancel()
        for name in set(unanswered) - self._tasks.keys():
            self._tasks[name] = asyncio.create_task(self._serve(name))

    def close(self) -> None:
        self.update([])

    async def _serve(self, name: str) -> None:
        """After an error the request is no longer renewed, so the runner gives it up."""
        try:
            await self._answer(name)
        except (JobsError, OSError) as error:
            log.warning("Could not send a file to job %s: %s", self._job_id, error)
        except Exception:
            log.exception("Could not send a file to job %s", self._job_id)

    async def _answer(self, name: str) -> None:
        is_waiting, request = await self._link.call("take", job_id=self._job_id, name=name)
        if not is_waiting:
            return
        sending = asyncio.create_task(self._send_reply(request))
        try:
            while not (await asyncio.wait([sending], timeout=_RENEW_SECONDS))[0]:
                await self._link.ask("take", job_id=self._job_id, name=name)
        finally:
            sending.cancel()
        await self._link.ask("answer", job_id=self._job_id, name=name, ref=sending.result())

    async def _send_reply(self, request: bytes) -> str:
        async with self._reading:
            ref = await asyncio.to_thread(file_requests.answer, self._store, self._spec, request)
        sizes = await asyncio.to_thread(self._store.sizes, self._store.closure([ref]))
        await upload(self._link, self._store, self._job_id, sizes)
        return ref
