"""Sees sweeps through: makes their trials' jobs, kills them together, and runs them again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

from jupyterlab_jobs.model.errors import ConflictError
from jupyterlab_jobs.model.job import Job, Outcome, Status, now
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.sweeps import Rerun, Trials
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import find_record, write_record


class Jobs(Protocol):
    """What sweeps ask of the supervisor."""

    async def add(self, job: Job, spec: JobSpec, like: Job) -> None: ...

    def kill(self, job: Job, *, force: bool = False) -> Job: ...

    def view(self, job: Job) -> Job: ...


class Sweeping:
    def __init__(self, home: Home, records: JobRecords, jobs: Jobs) -> None:
        self._home = home
        self._records = records
        self._jobs = jobs
        self._live: dict[str, Trials] = {}

    def trials(self, sweep: Job) -> Trials:
        if not (trials := self._live.get(sweep.id)):
            jobs = self._records.read_all(self.ids_of(sweep))
            rerun = find_record(Rerun, self._home.job(sweep.id).rerun)
            trials = Trials(self._records.spec(sweep.id), rerun, jobs)
        if sweep.status.ended or sweep.status is Status.STOPPING:
            trials.give_up()
        if not sweep.status.ended:
            self._live[sweep.id] = trials
        return trials

    def ids_of(self, sweep: Job) -> list[str]:
        return self._records.index.find(Filter(sweep=sweep.id))

    def rows(self, sweep: Job) -> list[dict[str, Any]]:
        trials = self.trials(sweep)
        return trials.rows({job.id: self._jobs.view(job) for job in trials.live if job.started_at})

    def note(self, job: Job) -> None:
        if job.trial and (trials := self._live.get(job.trial.sweep)):
            trials.note(job)

    def forget(self, job_id: str) -> None:
        self._live.pop(job_id, None)

    def kill(self, sweep: Job, *, force: bool) -> None:
        for job in self.trials(sweep).live:
            self._jobs.kill(job, force=force)

    async def start_next(self, sweep: Job) -> None:
        if made := self.trials(sweep).next_job(sweep):
            await self._jobs.add(*made, like=sweep)

    def standing(self, sweep: Job) -> tuple[dict[str, Any], Outcome | None]:
        """The fields of its record, and its outcome if it has ended."""
        trials = self.trials(sweep)
        tally, is_killed = trials.tally(), sweep.status is Status.STOPPING
        starts = [job.started_at for job in trials.live if job.started_at]
        started_at = sweep.started_at or min(starts, default=now() if tally.ended else None)
        facts = {"trials": tally, "started_at": started_at, "progress": tally.ended / tally.total}
        if not (trials.has_due or trials.live):
            return facts, replace(trials.outcome(is_killed=is_killed), progress=1.0)
        # With none at work, it waits for whatever its first trial waits for.
        held = None if tally.running else next(iter(trials.live), None)
        status = Status.STOPPING if is_killed else Status.RUNNING if started_at else Status.QUEUED
        why = {"reason": held and held.reason, "message": held and held.message}
        return {**facts, **why, "status": status}, None

    def plan_rerun(self, sweep: Job, request: str | None, *, failed_only: bool) -> Rerun | None:
        """None for a request that has been met before."""
        last = find_record(Rerun, self._home.job(sweep.id).rerun)
        if request and last and last.request == request:
            return last if sweep.status.ended and (sweep.finished_at or "") < last.since else None
        if sweep.status is Status.STOPPING:
            raise ConflictError(f"Sweep {sweep.id} is stopping. Restart it when it has ended.")
        trials = self.trials(sweep)
        numbers = trials.unfinished() if failed_only else list(range(trials.tally().total))
        if not numbers:
            raise ConflictError(f"No trial of {sweep.id} has failed. Without --failed, all run.")
        return Rerun(numbers, now(), request)

    def begin_rerun(self, sweep: Job, rerun: Rerun) -> None:
        live, again = self.trials(sweep).live, set(rerun.numbers)
        write_record(self._home.job(sweep.id).rerun, rerun, sync=True)
        self.forget(sweep.id)
        for job in live:
            if job.trial and job.trial.number in again:
                self._jobs.kill(job)
