"""Sees a job through on Yandex DataSphere."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from jupyterlab_jobs.backends.datasphere import verdicts
from jupyterlab_jobs.backends.datasphere.api import Api, RefusedError
from jupyterlab_jobs.backends.datasphere.collecting import Collector
from jupyterlab_jobs.backends.datasphere.describing import shipment
from jupyterlab_jobs.backends.datasphere.machines import TYPES, machine_for
from jupyterlab_jobs.backends.datasphere.options import ATTACHED, TYPE, Attached
from jupyterlab_jobs.backends.datasphere.protos import Operation, jobs
from jupyterlab_jobs.backends.datasphere.settings import DataSphereSettings
from jupyterlab_jobs.backends.datasphere.storage import Storage
from jupyterlab_jobs.backends.datasphere.submitting import Submission, Ticket
from jupyterlab_jobs.backends.datasphere.watching import ENDED, Watch
from jupyterlab_jobs.backends.protocol import Listener, Request
from jupyterlab_jobs.backends.remote.base import Charge, RemoteBackend
from jupyterlab_jobs.backends.remote.wire import Remains
from jupyterlab_jobs.model.backends import Check, Node, SignIn
from jupyterlab_jobs.model.errors import InputError, SignInError, UnreachableError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Resources
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import find_record
from jupyterlab_jobs.util.disk import atomic_write

_PAGE = "https://datasphere.yandex.cloud/communities/{}/projects/{}/job/{}"
_DRAIN_SECONDS = 10


class DataSphereBackend(RemoteBackend[DataSphereSettings]):
    settings_class = DataSphereSettings
    runs_teams = True  # on one machine
    falls_back = True
    attaches = ATTACHED

    def __init__(self, settings: DataSphereSettings, home: Home, listener: Listener) -> None:
        super().__init__(settings, home, listener)
        self._api = Api(settings, lambda: self.environment)
        self._storage = Storage(settings)
        self._community: str | None = None
        self._watches: dict[str, Watch] = {}

    def reconfigure(self, settings: DataSphereSettings) -> None:
        self.settings = settings
        self._api.configure(settings)

    async def offer(self, request: Request, private: Private) -> Resources:
        name, options = self.settings.name, self.settings.options | request.options
        if request.workers > 1:
            raise InputError(
                f"{name} gives a job one machine, so --workers cannot be more than 1. "
                "Choose an instance with more GPUs, such as g1.2."
            )
        Attached.read(options, name)
        _, given = machine_for(request.instance, request.resources, options.get(TYPE))
        await super().offer(request, private)
        return given

    async def vet(self, request: Request) -> None:
        try:
            await self._greet()
        except SignInError as error:
            if self._reached.exists():
                raise
            raise InputError(str(error)) from None

    async def nodes(self) -> list[Node]:
        await self._api.project()
        return [Node(name, size, Resources(), "on demand") for name, size in TYPES.items()]

    async def check(self, private: Private) -> AsyncIterator[Check]:
        self.use_environment_of(private)
        project = await self._greet()
        yield Check("Connection", passed=True, detail=f"with {self._api.credentials.source}")
        yield Check("Project", passed=True, detail=f"{project} ({self.settings.project})")
        try:
            Attached.read(self.settings.options, self.settings.name)
            await anext(self._api.all_jobs(), None)
            yield Check("Jobs", passed=True, detail="the account may list them")
        except InputError as error:
            yield Check("Jobs", passed=False, detail=str(error))

    def sign_in(self) -> SignIn:
        credentials = self._api.credentials
        raise InputError(
            f"{self.settings.name} signs in with {credentials.source}. {credentials.remedy}"
        )

    async def release(self, job_id: str) -> None:
        self._watches.pop(job_id, None)
        await super().release(job_id)

    async def close(self) -> None:
        await super().close()
        await self._storage.close()
        await self._api.close()

    async def see_through(self, charge: Charge) -> Outcome:
        submission = Submission(self._api, self._storage, charge.job, charge.folder)
        if not charge.folder.accepted.exists():
            if charge.stop:
                return Outcome.killed()
            await self._stage(charge, submission)
        job_id = submission.ticket.job_id
        assert job_id
        try:
            if not submission.ticket.execution and (end := await self._start(charge, submission)):
                return end
            watch = await self._watch(charge, job_id)
            there = await watch.until_ended()
        except RefusedError as error:
            if not error.is_missing:
                raise
            if charge.stop and not submission.ticket.execution:  # We have withdrawn it.
                return Outcome.killed()
            raise UnreachableError(
                f"{self.settings.name} no longer shows job {job_id}. If it was deleted there, "
                f"forget it with: jupyter jobs delete --force {charge.job.id}"
            ) from None
        return await self._conclude(charge, watch, there, submission.ticket)

    async def tidy(self, charge: Charge) -> None:
        submission = Submission(self._api, self._storage, charge.job, charge.folder)
        if not charge.folder.accepted.exists():
            await submission.withdraw()
        elif charge.spec.secrets and (job_id := submission.ticket.job_id):
            await self._api.delete_data(job_id)  # They are in its brief.

    def traces(self, folder: JobFolder) -> dict[str, list[str]]:
        ticket, earlier = find_record(Ticket, folder.launch), super().traces(folder).get("jobs", [])
        latest = [ticket.job_id] if ticket and ticket.job_id else []
        return {"jobs": sorted({*earlier, *latest})}

    async def erase(self, deleted: list[Remains]) -> list[str]:
        return [
            remains.job_id
            for remains in deleted
            if all([await self._delete(job_id) for job_id in remains.traces.get("jobs", ())])
        ]

    async def _delete(self, job_id: str) -> bool:
        """DataSphere's own job and its data. False while it runs."""
        try:
            if (await self._api.job(job_id)).status not in (*ENDED, jobs.CREATING):
                return False
            with suppress(RefusedError):  # They may have expired, or gone for a secret's sake.
                await self._api.delete_data(job_id)
            await self._api.delete(job_id)
        except RefusedError as error:
            return error.is_missing
        return True

    async def _greet(self) -> str:
        """At a user's request. Returns the project's name."""
        self._api.credentials.start_over()
        name, self._community = await self._api.project()
        self.answered()
        return name

    def _checkpoints(self, job: Job) -> Path:
        """DataSphere has no disk that a job may write and the next may read, so they travel."""
        return self.home.checkpoints / job.lineage / f".{self.settings.type}-{self.key}.tar"

    async def _stage(self, charge: Charge, submission: Submission) -> None:
        job, cargo = charge.job, await self.pack(charge, "", "linux-x86_64")
        checkpoints = self._checkpoints(job)
        packed = await asyncio.to_thread(
            shipment, job, charge.spec, cargo, self.settings, self.store, checkpoints
        )
        await submission.stage(packed, partial(self.progress, charge, "Sending"))
        self.note_traces(charge.folder)  # A retry replaces the ticket.
        # From here on it may be running, so it is never made again and never given up.
        with atomic_write(charge.folder.accepted, sync=True):
            pass

    async def _start(self, charge: Charge, submission: Submission) -> Outcome | None:
        """An outcome if it will never run. An earlier try may have started it."""
        job_id = submission.ticket.job_id
        assert job_id
        if (await self._api.job(job_id)).status != jobs.CREATING:
            return None
        if charge.stop:
            await submission.withdraw()
            is_unstarted = (await self._api.job(job_id)).status == jobs.CREATING
            return Outcome.killed() if is_unstarted else None
        try:
            await self.hand_over(charge, submission.execute())
        except RefusedError as error:
            if (await self._api.job(job_id)).status == jobs.CREATING:
                await submission.withdraw()
                return Outcome.failed(Reason.SETUP_FAILED, str(error))
        return None

    async def _watch(self, charge: Charge, job_id: str) -> Watch:
        watch = self._watches.setdefault(charge.job.id, Watch(self, self._api, charge, job_id))
        with suppress(RefusedError):  # The link is a nicety.
            self._community = self._community or (await self._api.project())[1]
            watch.url = _PAGE.format(self._community, self.settings.project, job_id)
        return watch

    async def _conclude(
        self, charge: Charge, watch: Watch, there: jobs.Job, ticket: Ticket
    ) -> Outcome:
        collector = Collector(self._api, self._storage, there, watch.receiver, charge.folder.root)
        count = self.progress(charge, "Fetching", collector.size)
        end = await collector.results(count)
        if not (end and collector.has_journal):
            await watch.log.drain(_DRAIN_SECONDS)
            end = end or watch.log.end or await collector.stored_logs()
        await collector.checkpoints(self._checkpoints(charge.job), count)
        stderr_tail = end.last_words if end else watch.log.stderr_tail
        charge.folder.runner_log.write_text(stderr_tail, errors="replace")
        if end:
            outcome = verdicts.as_told(there, end.outcome, was_asked_to_stop=bool(charge.stop))
            return await asyncio.to_thread(verdicts.with_what_returned, there, outcome, self.store)
        if charge.stop:
            return verdicts.cut_off(Outcome.killed(), has_started=watch.has_started)
        operation = await self._execution(ticket)
        return verdicts.without_end(there, operation, stderr_tail, has_started=watch.has_started)

    async def _execution(self, ticket: Ticket) -> Operation | None:
        with suppress(RefusedError):
            return await self._api.operation(ticket.execution) if ticket.execution else None
        return None
