"""Asks the scheduler about jobs, and corrects its answers by what their folders show."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jupyterlab_jobs.backends.allocation import EngineStatus, Phase
from jupyterlab_jobs.backends.node.agent.submit import refusal_reason
from jupyterlab_jobs.backends.node.holds import has_heartbeat
from jupyterlab_jobs.backends.node.home import stderr_tail
from jupyterlab_jobs.backends.node.schedulers.base import Scheduler
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Job, Reason
from jupyterlab_jobs.storage.layout import JobFolder, Started
from jupyterlab_jobs.storage.records import find_record


class StatusReader:
    """Reads the statuses of all jobs in one call of the scheduler."""

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self.latest: dict[str, EngineStatus] = {}
        self._scheduler = scheduler
        self._unlisted: set[str] = set()  # in the last answer
        self._records: dict[str, Job | None] = {}

    def read(self, folders: dict[str, JobFolder]) -> dict[str, EngineStatus]:
        """Both dicts are keyed by the scheduler's ids."""
        records = self._records = {
            key: self._records.get(key) or find_record(Job, folder.record)
            for key, folder in folders.items()
        }
        # Looked at first, since an answer from before a job's start would make it look requeued.
        started = {key for key, folder in folders.items() if folder.started.exists()}
        awaited = {key for job in records.values() if job for key in job.depends_on}
        try:
            listed = self._scheduler.statuses(awaited.union(folders))
        except (JobsError, OSError) as error:  # A job that has started needs no scheduler.
            failure = EngineStatus(Phase.WAITING, str(error), Reason.UNREACHABLE)
            return {k: EngineStatus(Phase.RUNNING) if k in started else failure for k in folders}
        # A job is given up for being unlisted, so one empty answer is not enough.
        unlisted = awaited.union(folders) - listed.keys()
        doubtful, self._unlisted = unlisted - self._unlisted, unlisted
        statuses = {}
        for key, folder in folders.items():
            if key in doubtful:
                status = EngineStatus(Phase.RUNNING if key in started else Phase.WAITING)
            else:
                status = listed.get(key) or self._status_of_forgotten(folder)
            if (job := records[key]) and key in started:
                status = _with_requeue(status, job, folder)
            elif job and not folder.claim.exists():
                status = _with_dependencies(status, job, listed, doubtful)
            statuses[key] = status
        self.latest = statuses
        return statuses

    def _status_of_forgotten(self, folder: JobFolder) -> EngineStatus:
        if has_heartbeat(folder):
            return EngineStatus(Phase.RUNNING)
        return self._scheduler.status_from_stderr(stderr_tail(folder)) or EngineStatus(Phase.ENDED)


def _with_requeue(status: EngineStatus, job: Job, folder: JobFolder) -> EngineStatus:
    """Recognise a job that had started, and that the scheduler has queued again."""
    if status.phase is not Phase.WAITING or not (started := find_record(Started, folder.started)):
        return status
    if len(started.attempts) + 1 >= job.max_attempts:
        message = "It lost its node, with no attempt left."
        return EngineStatus(Phase.NEVER, message, Reason.PREEMPTED)
    return EngineStatus(Phase.WAITING, "It lost its node, and waits again.", Reason.PREEMPTED)


def _with_dependencies(
    status: EngineStatus, job: Job, listed: dict[str, EngineStatus], doubtful: set[str]
) -> EngineStatus:
    """Recognise a job that never ran because the one before it failed."""
    if status.phase is Phase.NEVER:
        return replace(status, reason=refusal_reason(job))
    if status.phase is not Phase.ENDED:
        return status
    # PBS deletes a job whose dependency has failed, just as a user would.
    if not doubtful.isdisjoint(job.depends_on):
        return EngineStatus(Phase.WAITING)
    if any(key not in listed or listed[key].phase is Phase.ENDED for key in job.depends_on):
        return EngineStatus(Phase.ENDED, "", Reason.DEPENDENCY)
    return status
