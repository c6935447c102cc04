"""Gets a job to DataSphere, and starts it once, whatever is lost on the way.

Create has no key by which to repeat it, but a job costs nothing until Execute. So a job whose
creation is in doubt is never executed: it is withdrawn, and another is made.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jupyterlab_jobs.backends.datasphere.api import Api, RefusedError
from jupyterlab_jobs.backends.datasphere.describing import Shipment
from jupyterlab_jobs.backends.datasphere.protos import calls, jobs
from jupyterlab_jobs.backends.datasphere.storage import Count, ExpiredError, Storage
from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.model.errors import UnreachableError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.storage.records import find_record, read_record, write_record


@dataclass(frozen=True)
class Ticket:
    """On disk before the step that it speaks of could have any effect."""

    name: str
    creation: str | None = None  # the operation, which has the addresses to upload to
    job_id: str | None = None
    execution: str | None = None  # the operation, which alone has the exit code


class Submission:
    def __init__(self, api: Api, storage: Storage, job: Job, folder: JobFolder) -> None:
        self._api = api
        self._storage = storage
        self._job = job
        self._folder = folder

    async def stage(self, shipment: Shipment, progress: Callable[[int], Count]) -> None:
        """Afterwards there is a job with all its inputs, and no other will be made."""
        created = await self._resumed(shipment) or await self._created(shipment)
        parcels = {parcel.sha256: parcel for parcel in shipment.parcels}
        wanted = [each for each in created.upload_files if each.url]
        count = progress(sum(each.file.size_bytes for each in wanted))

        async def upload(target: jobs.StorageFile) -> None:
            parcel = parcels[target.file.sha256]
            await self._storage.upload(target.url, parcel.size, parcel.pieces(), count)

        try:
            await each_at_once(upload, wanted)
        except ExpiredError:
            self._note(creation=None)
            raise

    async def execute(self) -> None:
        job_id = self.ticket.job_id
        assert job_id
        self._note(execution=(await self._api.execute(job_id)).id)

    async def withdraw(self) -> None:
        """Remove the job, which was never executed. One that stays costs nothing."""
        if not (ticket := find_record(Ticket, self._folder.launch)):
            return
        found = [ticket.job_id] if ticket.job_id else []
        with suppress(RefusedError):
            found = found or [j.id async for j in self._api.all_jobs() if j.name == ticket.name]
        for job_id in found:
            with suppress(RefusedError):
                await self._api.cancel(job_id, graceful=False)
            with suppress(RefusedError):
                await self._api.delete(job_id)

    @property
    def ticket(self) -> Ticket:
        return read_record(Ticket, self._folder.launch)

    async def _resumed(self, shipment: Shipment) -> calls.CreateProjectJobResponse | None:
        ticket = find_record(Ticket, self._folder.launch)
        if not (ticket and ticket.creation and ticket.job_id):
            return None
        with suppress(RefusedError):
            there = await self._api.job(ticket.job_id)
            # An upgrade or an edit of the configuration may have changed what we would send.
            inputs = [each.sha256 for each in there.job_parameters.input_files]
            if there.status == jobs.CREATING and inputs == [p.sha256 for p in shipment.parcels]:
                return await self._api.created(await self._api.operation(ticket.creation))
        return None

    async def _created(self, shipment: Shipment) -> calls.CreateProjectJobResponse:
        await self.withdraw()
        words = re.findall(r"[a-z0-9]+", self._job.name.lower())
        # DataSphere wants a name that no other job of the project has.
        name = f"{'-'.join(words)[:40]}-{self._job.id}-{os.urandom(2).hex()}".lstrip("-")
        write_record(self._folder.launch, Ticket(name), sync=True)
        shipment.request.name = name
        operation = await self._api.create(shipment.request)
        created = await self._api.created(operation)
        if not created.job_id:
            raise UnreachableError(f"{self._api.settings.name} did not say which job it made.")
        self._note(creation=operation.id, job_id=created.job_id)
        return created

    def _note(self, **facts: Any) -> None:
        write_record(self._folder.launch, replace(self.ticket, **facts), sync=True)
