"""Owns the live jobs: accepts, kills and restarts them, and keeps their records true."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.backends import Backend, Observation
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import ConflictError, InputError, JobsError, StorageError
from jupyterlab_jobs.model.job import (
    ID_PATTERN,
    Change,
    Grant,
    Job,
    Outcome,
    Reason,
    Status,
    new_id,
    now,
)
from jupyterlab_jobs.model.layout import Home
from jupyterlab_jobs.model.spec import JobSpec, PlacementQuery, Private, Restart, Submission
from jupyterlab_jobs.service.backends import Backends
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.placement import changed_placement, place
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.updates import Subscription, Updates

# Backends announce changes. This is only for what they cannot hear, and for trying again.
_RECHECK_SECONDS = 5

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, home: Home, records: JobRecords, updates: Updates) -> None:
        self._home = home
        self._records = records
        self._updates = updates
        self.backends = Backends(home, self)
        oldest_first = reversed(records.index.find(Filter(active=True)))
        self._live = {job.id: job for job in records.read_all(oldest_first)}
        self._launched: dict[str, Backend[Any]] = {}
        self._to_cancel = {
            job.id: False for job in self._live.values() if job.status is Status.STOPPING
        }
        self._positions: dict[str, int | None] = {}
        self._wake = asyncio.Event()
        self._creating = asyncio.Lock()

    @property
    def active_count(self) -> int:
        return len(self._live)

    def view(self, job: Job) -> Job:
        children = self._records.index.find(Filter(parent=job.id))[::-1]
        position = self._positions.get(job.id) if job.status is Status.QUEUED else None
        return replace(job, queue_position=position, children=children)

    def current(self, job_id: str) -> Job | None:
        job = self._live.get(job_id) or self._records.read(job_id)
        return self.view(job) if job else None

    async def submit(self, submission: Submission, parent: Job | None = None) -> Job:
        """Repeating an id returns the job that has it, so a client may always try again."""
        if not ID_PATTERN.fullmatch(submission.id):
            raise InputError("A job's id is 10 lower-case letters and digits.")
        if existing := self._records.read(submission.id):
            return existing
        spec, private = submission.spec, submission.private
        grant = await place(PlacementQuery(spec.placement, private, spec.timeout), self.backends)
        remote = self.backends.settings.backend(grant.backend) if grant.is_remote else None
        if remote and parent:
            from jupyterlab_jobs.environments import pinned_for_elsewhere

            spec = await asyncio.to_thread(pinned_for_elsewhere, spec, BlobStore(self._home.blobs))
        async with self._creating:
            if existing := self._records.read(submission.id):
                return existing
            job = _new_job(submission.id, spec, grant, parent)
            await self._records.create(job, spec, private, remote)
        self._live[job.id] = job
        self._updates.publish("job", job.id)
        self._wake.set()
        return job

    def kill(self, job: Job, *, force: bool = False) -> Job:
        """Killing a job that has ended does nothing, since its end may race with the request."""
        if job.id not in self._live:
            return job
        self._to_cancel[job.id] = force or self._to_cancel.get(job.id, False)
        self._wake.set()
        with suppress(OSError):  # A job that has filled the disk must still be stopped.
            why = {} if job.is_out_of_sight else {"reason": None, "message": None}
            self._update(job.id, Status.STOPPING, **why)
        return self._live[job.id]

    async def restart(self, parent: Job, changes: Restart) -> Job:
        """The child is stored first, so a bad request or a crash never costs the running job."""
        spec = self._records.spec(parent.id)
        spec = replace(
            spec,
            placement=changed_placement(spec.placement, changes.placement),
            timeout=spec.timeout if changes.timeout is None else changes.timeout,
        )
        submission = Submission(changes.id or new_id(), spec, self._records.private(parent.id))
        child = await self.submit(submission, parent)
        self._updates.publish("job", parent.id)
        self.kill(parent)
        changed = Subscription()
        with self._updates.subscribe(changed, parent.id):
            while parent.id in self._live and not self._live[parent.id].is_out_of_sight:
                await changed.next(_RECHECK_SECONDS)
        return self._live.get(child.id) or self._records.read(child.id) or child

    async def fetch_held(self, job: Job, private: Private) -> Job:
        """Bring home results that the far side could not return when the job ended."""
        if not job.results_held:
            return job
        self.backends.reload()
        await self.backends.of(job).fetch_held(job, private)
        self._records.save(
            job := replace(
                job,
                results_held=False,
                message=None if job.status is Status.COMPLETED else job.message,
            )
        )
        self._updates.publish("job", job.id)
        return job

    async def delete(self, job: Job, *, force: bool = False) -> None:
        if job.id in self._live and not job.is_out_of_sight:
            raise ConflictError(f"Job {job.id} is {job.status.value}. Kill it before deleting it.")
        if job.id in self._live and not force:
            raise ConflictError(
                f"Job {job.id} may still be running on {job.backend}, which does not answer. "
                "To forget it without stopping it, add --force."
            )
        if job.id in self._live:
            await self._launched[job.id].release(job.id)
            self._forget(job.id)
        else:
            with suppress(JobsError):  # A cluster that is gone must not keep its jobs listed.
                last = self._records.is_last_of_lineage(job)
                await self.backends.of(job).discard(job, checkpoints=last)
        await self._records.delete(job)
        self._updates.publish("deleted", job.id)
        if job.parent:
            self._updates.publish("job", job.parent)

    def status_changed(self) -> None:
        self._wake.set()

    def output_grew(self, job_id: str) -> None:
        self._updates.publish("output", job_id)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            try:
                await self._reconcile()
            except Exception:
                log.exception("Could not bring the jobs up to date; trying again")
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _RECHECK_SECONDS if self._live else None)

    async def _reconcile(self) -> None:
        for job_id in [job_id for job_id in self._live if job_id not in self._launched]:
            with _sparing_the_others(job_id):
                await self._hand_over(self._live[job_id])
        for job_id in self._to_cancel.keys() & self._launched.keys():
            with _sparing_the_others(job_id):
                force = self._to_cancel[job_id]
                await self._launched[job_id].cancel(job_id, force=force)
                if self._to_cancel[job_id] == force:
                    del self._to_cancel[job_id]
        for backend in self.backends.all_open():
            for job_id, seen in (await backend.poll()).items():
                with _sparing_the_others(job_id):
                    self._record(job_id, seen)
                    if seen.outcome:
                        await backend.release(job_id)

    def _earlier_runs(self, lineage: str, before: str) -> list[Job]:
        """They share a checkpoint folder, so only one runs at a time."""
        return [
            job for job in self._live.values() if job.lineage == lineage and job.created_at < before
        ]

    async def _hand_over(self, job: Job) -> None:
        if job.parent and (earlier := self._earlier_runs(job.lineage, job.created_at)):
            if (parent := self._live.get(job.parent)) and parent.status is not Status.STOPPING:
                self.kill(parent)  # The last service died between storing the child and this.
            if job.id in self._to_cancel:
                self._end(job.id, Outcome.killed())
            else:
                message = f"It waits for {earlier[-1].id}, an earlier run of the same job, to end."
                self._update(job.id, job.status, reason=Reason.PARENT, message=message)
            return
        try:
            backend = self.backends.of(job)
            await backend.launch(job)
        except (InputError, StorageError, FileNotFoundError) as error:
            self._end(job.id, Outcome.failed(Reason.SETUP_FAILED, str(error)))
        else:
            self._launched[job.id] = backend

    def _record(self, job_id: str, seen: Observation) -> None:
        facts: dict[str, Any] = {"engine_id": seen.engine_id} if seen.engine_id else {}
        if started := seen.started:
            facts |= {"started_at": started.at, "node": started.node}
            facts |= {"gpu_ids": started.gpu_ids, "gpu_model": started.gpu_model}
        if seen.outcome:
            self._end(job_id, seen.outcome, **facts)
            return
        if self._positions.get(job_id) != seen.queue_position:
            self._positions[job_id] = seen.queue_position
            self._updates.publish("job", job_id)
        status = Status.STOPPING if self._live[job_id].status is Status.STOPPING else seen.status
        self._update(job_id, status, reason=seen.reason, message=seen.message, **facts)

    def _end(self, job_id: str, outcome: Outcome, **facts: Any) -> None:
        self._update(job_id, **vars(outcome), **facts)
        self._forget(job_id)

    def _forget(self, job_id: str) -> None:
        for table in (self._live, self._positions, self._to_cancel, self._launched):
            table.pop(job_id, None)
        self._wake.set()  # A child may have waited for this.

    def _update(self, job_id: str, status: Status, **changes: Any) -> Job:
        old = self._live[job_id]
        if status is old.status and all(getattr(old, key) == new for key, new in changes.items()):
            return old
        job = replace(old, status=status, **changes)
        job = replace(job, history=_history(job))
        self._records.save(job)
        self._live[job_id] = job
        self._updates.publish("job", job_id)
        return job


@contextmanager
def _sparing_the_others(job_id: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("Could not bring job %s up to date; trying again", job_id)


def _new_job(job_id: str, spec: JobSpec, grant: Grant, parent: Job | None) -> Job:
    created, notices = now(), list(grant.notices)
    if parent and parent.started_at and parent.backend != grant.backend:
        notices.append(f"Any checkpoints stay on {parent.backend}, so it starts without them.")
    return Job(
        id=job_id,
        name=spec.name,
        desc=spec.desc,
        kind="cell" if spec.cell else "command",
        folder=spec.folder,
        notebook=spec.notebook,
        backend=grant.backend,
        instance=grant.instance,
        resources=grant.resources,
        options=grant.options,
        notices=notices,
        parent=parent.id if parent else None,
        lineage=parent.lineage if parent else job_id,
        created_at=created,
        history=[Change(Status.QUEUED, created)],
    )


def _history(job: Job) -> list[Change]:
    """With the runner's own times, which hold even if the service was away when they passed."""
    history = list(job.history)
    if job.started_at and all(change.status is not Status.RUNNING for change in history):
        history.append(Change(Status.RUNNING, job.started_at))
    if all(change.status is not job.status for change in history):
        history.append(Change(job.status, job.finished_at or now()))
    return sorted(history, key=lambda change: change.at)
