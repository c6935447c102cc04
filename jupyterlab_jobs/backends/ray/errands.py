"""Small jobs on the node of another, and the removal of ended jobs from Ray's records."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from jupyterlab_jobs.backends.ray.api import Api
from jupyterlab_jobs.backends.ray.demands import resource_keys
from jupyterlab_jobs.backends.ray.following import Follower
from jupyterlab_jobs.backends.ray.frames import Brief
from jupyterlab_jobs.backends.ray.sending import Sender, new_submission_id
from jupyterlab_jobs.backends.remote.frames import End
from jupyterlab_jobs.backends.remote.receiving import Receiver
from jupyterlab_jobs.backends.remote.wire import Remains
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Job


class Errands:
    """An errand to a node that is gone does nothing."""

    def __init__(self, api: Api, follower: Follower, sender: Callable[[], Sender]) -> None:
        self._api = api
        self._follower = follower
        self._sender = sender
        self._deleting: set[asyncio.Task[None]] = set()

    async def force(self, job: Job, node_ip: str | None) -> None:
        if errand := await self._send("force", self._sender().brief(job.id, job.lineage), node_ip):
            self.delete_when_ended(errand)

    async def discard(self, deleted: list[Remains], node_ip: str) -> bool:
        """Whether nothing of them is left on that node."""
        brief = replace(self._sender().brief("deleted", None), deleted=deleted)
        if not (errand := await self._send("discard", brief, node_ip)):
            return True
        status = await self._follower.when_ended(errand)
        await self._api.delete(errand)
        return status.status == "SUCCEEDED"

    async def fetch(self, job: Job, node_ip: str | None, receiver: Receiver) -> End | None:
        if not (
            errand := await self._send("fetch", self._sender().brief(job.id, job.lineage), node_ip)
        ):
            return None
        end = await receiver.take(self._follower.frames(errand, lambda _: None, is_new=True))
        self.delete_when_ended(errand)
        return end

    def delete_when_ended(self, submission_id: str) -> None:
        async def delete() -> None:
            with suppress(JobsError):
                await self._follower.when_ended(submission_id)
                await self._api.delete(submission_id)

        self._deleting.add(task := asyncio.create_task(delete()))
        task.add_done_callback(self._deleting.discard)

    async def close(self) -> None:
        if self._deleting:
            await asyncio.wait(self._deleting, timeout=2)

    async def _send(self, verb: str, brief: Brief, node_ip: str | None) -> str | None:
        if not await self._api.is_alive(node_ip):
            return None
        sender = self._sender()
        if verb == "fetch":
            brief = replace(brief, targets=await sender.targets(brief.job_id))
        errand = new_submission_id(brief.job_id, verb)
        keys = resource_keys({f"node:{node_ip}": 0.001})
        await self._api.submit(errand, await sender.submission(verb, brief, []) | keys)
        return errand
