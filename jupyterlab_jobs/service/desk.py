"""What users ask for: to submit, restart, fetch and delete. The supervisor does the rest."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import ConflictError, InputError, JobsError
from jupyterlab_jobs.model.job import ID_PATTERN, Job, ResolvedPlacement, Status, new_id, now
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import JobSpec, PlacementQuery, Private, Restart, Submission
from jupyterlab_jobs.service.admission import first_record, placed
from jupyterlab_jobs.service.damaged import may_be_running
from jupyterlab_jobs.service.placement import place
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.supervisor import Supervisor
from jupyterlab_jobs.service.sweeps import Rerun
from jupyterlab_jobs.service.updates import Subscription, Updates
from jupyterlab_jobs.storage.layout import Home

_PATIENCE_SECONDS = 5


class Desk:
    def __init__(
        self, home: Home, records: JobRecords, supervisor: Supervisor, updates: Updates
    ) -> None:
        self._home = home
        self._records = records
        self._supervisor = supervisor
        self._backends, self._sweeping = supervisor.backends, supervisor.sweeping
        self._updates = updates
        self._creating = asyncio.Lock()

    async def submit(
        self, submission: Submission, parent: Job | None = None, *, schedule: str | None = None
    ) -> Job:
        """Repeating an id returns the job that has it, so a client may always try again."""
        if not ID_PATTERN.fullmatch(submission.id):
            raise InputError("A job's id is 10 lower-case letters and digits.")
        if existing := self._records.read(submission.id):
            return existing
        private = submission.private
        spec, grant, remote = await self._place(submission.spec, private, is_rerun=bool(parent))
        async with self._creating:
            if existing := self._records.read(submission.id):
                return existing
            after = list(map(self._records.resolve, spec.after))
            backend = self._backends.named(grant.backend)
            job = first_record(submission.id, spec, grant, backend, parent=parent, after=after)
            job = replace(job, schedule=schedule, detached=job.detached or bool(schedule))
            await self._records.create(job, spec, private, remote)
        self._supervisor.make_live(job)
        return job

    async def restart(self, parent: Job, changes: Restart) -> Job:
        """The child is stored first, so a bad request or a crash never costs the running job."""
        spec = changes.spec or self._records.spec(parent.id)
        spec = replace(
            spec,
            start_at=None,
            after=[],
            placement=spec.placement.changed(changes.placement),
            timeout=spec.timeout if changes.timeout is None else changes.timeout,
        )
        if parent.trials and changes.secrets:
            raise InputError("A sweep keeps its secrets. To run it with others, use `fork`.")
        if parent.trials:
            return await self._rerun(parent, spec, changes)
        if changes.failed:
            raise InputError(f"--failed is for a sweep, and job {parent.label} is none.")
        submission = Submission(changes.id or new_id(), spec, self.private_after(parent, changes))
        child = await self.submit(submission, parent)
        if child.trial and (sweep := self._records.read(child.trial.sweep)) and sweep.status.ended:
            self._sweeping.begin_rerun(sweep, Rerun([], now()))
            self._reopen(sweep)
        self._updates.publish("job", parent.id)
        self._supervisor.kill(parent)
        changed = Subscription()
        with self._updates.subscribe(changed, parent.id):
            while (live := self._supervisor.live(parent.id)) and not live.is_unreachable:
                await changed.next(_PATIENCE_SECONDS)
        return self._supervisor.live(child.id) or self._records.read(child.id) or child

    def private_after(self, job: Job, changes: Restart) -> Private:
        private = self._records.private(job.id)
        return replace(private, secrets=private.secrets | changes.secrets)

    async def fetch_held(self, job: Job, private: Private) -> Job:
        """Bring home results that the far side could not return when the job ended."""
        if not job.results_held:
            return job
        self._backends.reload()
        await self._backends.of(job).fetch_held(job, private)
        message = None if job.status is Status.COMPLETED else job.message
        self._records.save(job := replace(job, results_held=False, message=message))
        self._updates.publish("job", job.id)
        return job

    def mark_pulled(self, job: Job) -> Job:
        if job.status.ended and not job.pulled:
            self._records.save(job := replace(job, pulled=True))
            self._updates.publish("job", job.id)
        return job

    def with_trials(self, job: Job) -> list[Job]:
        ids = self._sweeping.ids_of(job) if job.trials or job.is_damaged else ()
        return [job, *self._records.read_all(ids, damaged_too=True)]

    async def delete(self, job: Job, *, force: bool = False) -> None:
        if job.trial and self._records.read(job.trial.sweep) and not force:
            raise ConflictError(f"Job {job.id} is a trial. Delete its sweep, {job.trial.sweep}.")
        if job.id in self._supervisor.awaited_ids():
            raise ConflictError(f"Another job is to run after {job.id}. Kill that one first.")
        if self._supervisor.live(job.id) and not job.is_unreachable:
            raise ConflictError(f"Job {job.id} is {job.status.value}. Kill it before deleting it.")
        if self._supervisor.live(job.id) and not force:
            raise ConflictError(
                f"Job {job.id} may still be running on {job.backend}, which does not answer. "
                "To forget it without stopping it, add --force."
            )
        if job.is_damaged and not force and may_be_running(self._home.job(job.id)):
            raise ConflictError(
                f"Job {job.id} may still be running, and with its record damaged it cannot be "
                "stopped from here. To forget it all the same, add --force."
            )
        for trial in self.with_trials(job)[1:]:
            await self.delete(trial, force=True)
        if self._supervisor.live(job.id):
            await self._supervisor.abandon(job.id)
        if not job.trials:
            with suppress(JobsError):  # A cluster that is gone must not keep its jobs listed.
                last = self._records.is_last_of_lineage(job, job.backend)
                await self._backends.of(job).discard(job, checkpoints=last)
        await self._records.delete(job)
        self._updates.publish("deleted", job.id)
        if job.parent:
            self._updates.publish("job", job.parent)

    async def _place(
        self, spec: JobSpec, private: Private, *, is_rerun: bool
    ) -> tuple[JobSpec, ResolvedPlacement, BackendSettings | None]:
        grant = await place(PlacementQuery.of(spec, private), self._backends)
        remote = self._backends.settings.backend(grant.backend) if grant.is_remote else None
        if remote and is_rerun:
            from jupyterlab_jobs.environments.pinning import pin_for_remote

            spec = await asyncio.to_thread(pin_for_remote, spec, BlobStore(self._home.blobs))
        return spec, grant, remote

    async def _rerun(self, sweep: Job, spec: JobSpec, changes: Restart) -> Job:
        """A sweep stays the same job. Each trial that runs again is a restart of its last."""
        private = self._records.private(sweep.id)
        spec, grant, remote = await self._place(spec, private, is_rerun=True)
        sweep = self._records.read(sweep.id) or sweep
        if rerun := self._sweeping.plan_rerun(sweep, changes.id, failed_only=changes.failed):
            # In this order, no crash lets a trial run with less than was asked for.
            self._records.replace_spec(sweep.id, spec, remote)
            self._records.save(
                sweep := replace(sweep, **placed(spec, grant), notices=grant.notices)
            )
            self._sweeping.begin_rerun(sweep, rerun)
            self._reopen(sweep)
        return self._supervisor.live(sweep.id) or sweep

    def _reopen(self, sweep: Job) -> None:
        ending = ("reason", "message", "exit_code", "finished_at", "start_at")
        fresh: dict[str, Any] = dict.fromkeys(ending)
        sweep = replace(sweep, **fresh, status=Status.RUNNING, after=[], pulled=False)
        self._records.save(sweep)
        self._supervisor.make_live(sweep)
