"""When a job entered each status."""

from __future__ import annotations

from jupyterlab_jobs.model.job import Job, Status, StatusChange, now


def history_of(job: Job) -> list[StatusChange]:
    """With the runner's own times, which hold even if the service was away when they passed."""
    history = list(job.history)
    if job.started_at and (began := StatusChange(Status.RUNNING, job.started_at)) not in history:
        history.append(began)
    if job.status not in (Status.RUNNING, history[-1].status):
        history.append(StatusChange(job.status, job.finished_at or now()))
    return sorted(history, key=lambda change: change.at)
