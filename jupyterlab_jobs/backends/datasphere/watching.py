"""Watches a job that has been started, by its status and by what its relay tells."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial

from jupyterlab_jobs.backends.datasphere.api import Api, RefusedError
from jupyterlab_jobs.backends.datasphere.describing import instances_of
from jupyterlab_jobs.backends.datasphere.following import LogReader
from jupyterlab_jobs.backends.datasphere.protos import jobs
from jupyterlab_jobs.backends.datasphere.settings import DataSphereSettings
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote.base import Charge, RemoteBackend
from jupyterlab_jobs.backends.remote.receiving import Receiver
from jupyterlab_jobs.model.job import Reason, Status

ENDED = (jobs.SUCCESS, jobs.ERROR, jobs.CANCELLED)
_FIRST_PAUSE = 0.05
_BEFORE_THE_RELAY = {
    jobs.CREATING: Observation(Status.QUEUED),
    jobs.PREPARING: Observation(
        Status.QUEUED, Reason.RESOURCES, "It waits for DataSphere to find and set up a machine."
    ),
}


class Watch:
    def __init__(
        self, backend: RemoteBackend[DataSphereSettings], api: Api, charge: Charge, job_id: str
    ) -> None:
        self.url: str | None = None
        self.receiver = Receiver(backend.store, self._on_told, partial(backend.mirror, charge))
        self.log = LogReader(api, job_id, self.receiver)
        self._show = partial(backend.show, charge)
        self._api = api
        self._charge = charge
        self._there = jobs.Job(id=job_id)
        self._told: Observation | None = None
        self._is_forced = False

    @property
    def has_started(self) -> bool:
        return bool(self._told or self._charge.job.started_at)

    async def until_ended(self) -> jobs.Job:
        """Only its status says that a job costs no more."""
        reading, pause = asyncio.create_task(self.log.follow()), _FIRST_PAUSE
        try:
            while await self._look() not in ENDED:
                if stop := self._charge.stop:
                    await self._cancel(force=stop.force)
                pause = min(pause * 1.5, self._api.settings.poll)
                if reading.done():
                    reading.result()
                    await asyncio.sleep(pause)
                elif (await asyncio.wait([reading], timeout=pause))[0]:
                    pause = _FIRST_PAUSE
        finally:
            reading.cancel()
            await asyncio.wait([reading])
        return self._there

    async def _look(self) -> jobs.JobStatus.ValueType:
        self._there = await self._api.job(self._there.id)
        self._announce()
        return self._there.status

    async def _cancel(self, *, force: bool) -> None:
        """At each look, until the status shows that DataSphere has heard."""
        status = self._there.status
        if status == jobs.CANCELLING and (self._is_forced or not force):
            return
        if status == jobs.UPLOADING_OUTPUT and not force:
            return  # The work is done, and a cancellation could cost its results.
        has_work = self.has_started or status not in _BEFORE_THE_RELAY
        try:
            await self._api.cancel(self._there.id, graceful=has_work and not force)
            self._is_forced = force
        except RefusedError:
            if await self._look() == status:
                raise

    def _on_told(self, seen: Observation) -> None:
        self._told = seen
        self._announce()

    def _announce(self) -> None:
        there = self._there
        usual = Observation(Status.RUNNING if self.has_started else Status.STARTING)
        seen = self._told or _BEFORE_THE_RELAY.get(there.status, usual)
        instance = instances_of(self._charge.job).get(there.actual_cloud_instance_type.name)
        self._show(replace(seen, engine_id=there.id, url=self.url, instance=instance))
