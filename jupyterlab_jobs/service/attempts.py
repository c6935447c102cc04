"""Queues a job again when its runner did not live to: it was preempted or lost."""

from __future__ import annotations

from dataclasses import replace

from jupyterlab_jobs.model.job import Attempt, Job, Outcome, Reason, Status
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.util.disk import remove_tree


def is_retried(job: Job, outcome: Outcome) -> bool:
    by_circumstance = outcome.reason in (Reason.PREEMPTED, Reason.LOST) and not outcome.results_held
    return by_circumstance and job.attempt < job.max_attempts and job.status is not Status.STOPPING


def next_attempt(job: Job, outcome: Outcome, folder: JobFolder) -> Job:
    """It keeps this attempt's results, in case the next leaves none."""
    log_end = folder.output.stat().st_size if folder.output.exists() else 0
    return replace(
        job,
        attempt=job.attempt + 1,
        attempts=[*job.attempts, Attempt.of(job.attempt, outcome, log_end)],
        results=outcome.results or job.results,
        usage=job.usage.plus(outcome.usage),
    )


def reopen(folder: JobFolder) -> None:
    """In an order in which a crash leaves a job that is lost once more, or queued and clean."""
    for path in (folder.work, folder.scratch):
        remove_tree(path)
    for path in (folder.outcome, folder.started, folder.claim, folder.accepted, folder.launch):
        path.unlink(missing_ok=True)
    folder.recovering.unlink(missing_ok=True)
    for path in (folder.events, folder.output):
        if path.exists() and path.stat().st_size:
            with path.open("r+b") as file:
                file.seek(-1, 2)
                if file.read(1) != b"\n":  # The next attempt begins on a line of its own.
                    file.write(b"\n")
