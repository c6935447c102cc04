"""Owns the live jobs: hands them to their backends, kills them, and keeps their records true."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.backends import Backend, Observation
from jupyterlab_jobs.model.errors import InputError, JobsError, StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.service import attempts
from jupyterlab_jobs.service.backends import Backends
from jupyterlab_jobs.service.digests import Digests
from jupyterlab_jobs.service.history import history_of
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.sweeping import Sweeping
from jupyterlab_jobs.service.tunnels import Tunnels
from jupyterlab_jobs.service.updates import Updates
from jupyterlab_jobs.service.waiting import Hold, hold_for, successions
from jupyterlab_jobs.service.webhook import Webhook
from jupyterlab_jobs.storage.layout import Home

# Backends announce changes. This is only for what they cannot hear, and for trying again.
_RECHECK_SECONDS = 5

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, home: Home, records: JobRecords, updates: Updates) -> None:
        self._home = home
        self._records = records
        self._updates = updates
        self.backends = Backends(home, self)
        self.digests = Digests(home, updates)
        self.sweeping = Sweeping(home, records, self)
        self.tunnels = Tunnels(home, self.backends, self.current)
        self.webhook = Webhook(home, lambda: self.backends.settings.webhook)
        oldest_first = reversed(records.index.find(Filter(active=True)))
        self._live = {job.id: job for job in records.read_all(oldest_first)}
        self._launched: dict[str, Backend[Any]] = {}
        self._to_cancel = {
            job.id: records.is_forced(job.id)
            for job in self._live.values()
            if job.status is Status.STOPPING
        }
        self._seen: dict[str, Observation] = {}  # the last that was recorded
        self._bounced: set[str] = set()
        self._due_at = math.inf
        self._wake = asyncio.Event()

    @property
    def active_count(self) -> int:
        return len(self._live)

    def view(self, job: Job) -> Job:
        job = self._live.get(job.id, job) if job.is_damaged else job
        children = self._records.index.find(Filter(parent=job.id))[::-1]
        seen = self._seen.get(job.id) if job.status is Status.QUEUED else None
        position = seen.queue_position if seen else None
        return replace(self.digests.with_latest(job), queue_position=position, children=children)

    def current(self, job_id: str) -> Job | None:
        job = self._live.get(job_id) or self._records.read(job_id)
        return self.view(job) if job else None

    def live_jobs(self) -> list[Job]:
        return list(self._live.values())

    def awaited_ids(self) -> set[str]:
        """The jobs whose records say whether a waiting job may start."""
        named = {other for job in self._live.values() if not job.started_at for other in job.after}
        return {job.id for chain in successions(named, self.current) for job in chain}

    async def add(self, job: Job, spec: JobSpec, like: Job) -> None:
        """A job that runs where another does, and has its secrets."""
        remote = self.backends.of(like).settings if like.is_remote else None
        await self._records.create(job, spec, self._records.private(like.id), remote)
        self.make_live(job)

    def kill(self, job: Job, *, force: bool = False) -> Job:
        """Killing a job that has ended does nothing, since its end may race with the request."""
        if job.id not in self._live:
            return job
        self._to_cancel[job.id] = (
            force or self._to_cancel.get(job.id) or self._records.is_forced(job.id)
        )
        self._seen.pop(job.id, None)
        self._wake.set()
        with suppress(OSError):  # A job that has filled the disk must still be stopped.
            why = {} if job.is_unreachable else {"reason": None, "message": None}
            self._update(job.id, Status.STOPPING, **why)
            if force:
                self._records.mark_forced(job.id)
        return self._live[job.id]

    def live(self, job_id: str) -> Job | None:
        return self._live.get(job_id)

    async def abandon(self, job_id: str) -> None:
        """Forget a live job without stopping it."""
        if backend := self._launched.get(job_id):
            await backend.release(job_id)
        self._forget(job_id)

    def status_changed(self) -> None:
        self._wake.set()

    def output_grew(self, job_id: str) -> None:
        if job := self._live.get(job_id):
            self.digests.grew(job_id, job.trial.sweep if job.trial else None)

    async def run(self) -> None:
        for job in [job for job in self._live.values() if self._home.job(job.id).link.exists()]:
            with _sparing_the_others(job.id):
                await self.tunnels.open(job.id)
        while True:
            self._wake.clear()
            try:
                await self._reconcile()
            except Exception:
                log.exception("Could not bring the jobs up to date; trying again")
            with suppress(asyncio.TimeoutError):
                pause = min(_RECHECK_SECONDS, self._due_at - time.time())
                await asyncio.wait_for(self._wake.wait(), pause if self._live else None)

    async def _reconcile(self) -> None:
        self._due_at = math.inf
        for job_id in [job_id for job_id in self._live if job_id not in self._launched]:
            with _sparing_the_others(job_id):
                if job := self._live.get(job_id):
                    await (self._advance_sweep if job.trials else self._hand_over)(job)
        for job_id in self._to_cancel.keys() & self._launched.keys():
            with _sparing_the_others(job_id):
                force = self._to_cancel[job_id]
                await self._launched[job_id].cancel(job_id, force=force)
                if self._to_cancel[job_id] == force:
                    del self._to_cancel[job_id]
        for backend in self.backends.all_open():
            with _sparing_the_others(backend.settings.name):
                await self._follow(backend)

    def make_live(self, job: Job) -> None:
        self._live[job.id] = job
        self.sweeping.note(job)
        self._updates.publish("job", job.id)
        self._wake.set()

    async def _advance_sweep(self, sweep: Job) -> None:
        if sweep.id in self._to_cancel:
            self.sweeping.kill(sweep, force=self._to_cancel.pop(sweep.id))
        elif sweep.status is not Status.STOPPING:
            awaited = [chain[-1] for chain in successions(sweep.after, self.current)]
            hold = None if sweep.started_at else hold_for(sweep, awaited, time.time(), defers=False)
            if hold:
                self._keep_back(sweep, hold)
                return
            try:
                await self.sweeping.start_next(sweep)
            except (JobsError, OSError) as error:  # such as a full disk, which may pass
                message = f"Its next trial cannot be queued: {error}"
                self._keep_back(sweep, Hold(Reason.RESOURCES, message))
                return
        facts, outcome = self.sweeping.standing(self._live[sweep.id])
        if outcome:
            del facts["progress"]
            self._end(sweep.id, outcome, **facts)
        else:
            self._update(sweep.id, **facts)

    def _keep_back(self, job: Job, hold: Hold | Outcome) -> None:
        if isinstance(hold, Outcome):
            self._end(job.id, hold)
        else:
            self._due_at = min(self._due_at, hold.until)
            self._update(job.id, job.status, reason=hold.reason, message=hold.message)

    async def _follow(self, backend: Backend[Any]) -> None:
        for job_id, seen in (await backend.poll()).items():
            if seen is self._seen.get(job_id):
                continue
            with _sparing_the_others(job_id):
                self._record(job_id, seen)
                if seen.outcome:
                    await backend.release(job_id)

    def _earlier_runs(self, lineage: str, before: str) -> list[Job]:
        """They share a checkpoint folder, so only one runs at a time."""
        return [
            job for job in self._live.values() if job.lineage == lineage and job.created_at < before
        ]

    def _hold(self, job: Job, backend: Backend[Any]) -> Hold | Outcome | None:
        if job.parent and (earlier := self._earlier_runs(job.lineage, job.created_at)):
            if (parent := self._live.get(job.parent)) and parent.status is not Status.STOPPING:
                self.kill(parent)  # The last service died between storing the child and this.
            message = f"It waits for {earlier[-1].id}, an earlier run of the same job, to end."
            return Hold(Reason.PARENT, message)
        if self._home.job(job.id).launch.exists():
            return None
        defers = backend.defers and job.id not in self._bounced
        awaited = [chain[-1] for chain in successions(job.after, self.current)]
        if hold := hold_for(job, awaited, time.time(), defers=defers):
            return hold
        depends_on = [other.engine_id for other in awaited if not other.status.ended]
        self._update(job.id, job.status, depends_on=depends_on)
        return None

    async def _hand_over(self, job: Job) -> None:
        try:
            backend = self.backends.of(job)
            if not (hold := self._hold(job, backend)):
                if (job.parent or job.results) and not self._home.job(job.id).launch.exists():
                    await asyncio.to_thread(self._records.carry_over, job)
                await backend.launch(self._live[job.id])
                self._launched[job.id] = backend
            elif job.id in self._to_cancel:
                self._end(job.id, Outcome.killed())
            else:
                self._keep_back(job, hold)
        except (InputError, StorageError, FileNotFoundError) as error:
            self._end(job.id, Outcome.failed(Reason.SETUP_FAILED, str(error)))

    def _record(self, job_id: str, seen: Observation) -> None:
        job = self._live[job_id]
        facts: dict[str, Any] = {"engine_id": seen.engine_id} if seen.engine_id else {}
        facts |= {"url": seen.url} if seen.url else {}
        if got := seen.instance:
            facts |= {"instance": got.name, "resources": got.resources, "options": got.options}
            facts |= {"price_per_hour": got.price_per_hour}
        if started := seen.started:
            facts |= {"started_at": started.at, "node": started.node}
            facts |= {"gpu_ids": started.gpu_ids, "gpu_model": started.gpu_model}
            facts |= {"ends_at": started.ends_at, "address": started.address}
            facts |= {"attempts": started.attempts, "attempt": len(started.attempts) + 1}
        if seen.outcome:
            self._conclude(replace(job, **facts), seen.outcome, facts)
            return
        status = Status.STOPPING if job.status is Status.STOPPING else seen.status
        if seen.engine_id and not job.engine_id:
            self._wake.set()  # A job that comes after it may now go to the engine too.
        self._update(job_id, status, reason=seen.reason, message=seen.message, **facts)
        last, self._seen[job_id] = self._seen.get(job_id), seen
        if (last and last.queue_position) != seen.queue_position:
            self._updates.publish("job", job_id)

    def _conclude(self, job: Job, outcome: Outcome, facts: dict[str, Any]) -> None:
        folder = self._home.job(job.id)
        if attempts.is_retried(job, outcome):
            attempts.reopen(folder)
            self._queue_again(attempts.next_attempt(job, outcome, folder))
        elif outcome.reason is Reason.DEPENDENCY and job.status is not Status.STOPPING:
            # The engine gave up on the awaited job, but we may yet retry or restart that.
            attempts.reopen(folder)
            self._bounced.add(job.id)
            self._queue_again(job)
        else:
            self._end(job.id, outcome, **facts)

    def _queue_again(self, job: Job) -> None:
        fresh = dict.fromkeys(("engine_id", "started_at", "reason", "message"))
        self._update(job.id, **{**vars(job), **fresh, "status": Status.QUEUED})
        del self._launched[job.id]
        self._seen.pop(job.id, None)
        self._wake.set()

    def _end(self, job_id: str, outcome: Outcome, **facts: Any) -> None:
        job = self.digests.with_latest(self._live[job_id])
        if not outcome.metrics and outcome.progress is None:  # Its runner may not have lived.
            outcome = replace(outcome, metrics=job.metrics, progress=job.progress)
        totals = {"usage": job.usage.plus(outcome.usage), "results": outcome.results or job.results}
        with suppress(OSError):
            facts["events_size"] = self._home.job(job_id).events.stat().st_size
        self._update(job_id, **{**vars(outcome), **totals}, **facts)
        self._forget(job_id)

    def _forget(self, job_id: str) -> None:
        for table in (self._live, self._seen, self._to_cancel, self._launched):
            table.pop(job_id, None)
        self._bounced.discard(job_id)
        self.digests.forget(job_id)
        self.sweeping.forget(job_id)
        self.tunnels.close(job_id)
        self._wake.set()  # A child may have waited for this.

    def _update(self, job_id: str, status: Status, **changes: Any) -> Job:
        old = self._live[job_id]
        if status is old.status and all(getattr(old, key) == new for key, new in changes.items()):
            return old
        job = replace(old, status=status, **changes)
        job = replace(job, history=history_of(job))
        self._records.save(job)
        self._live[job_id] = job
        self._updates.publish("job", job_id)
        self.webhook.note(old, job)
        if job.trial:
            self.sweeping.note(job)
            self._wake.set()
        return job


@contextmanager
def _sparing_the_others(name: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("Could not bring %s up to date; trying again", name)
