"""Whether a job may go to its backend yet. What the engine can wait for is left to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status, timestamp
from jupyterlab_jobs.model.text.tables import local_time

# The runner of the attempt before may still be clearing its folder.
_BETWEEN_ATTEMPTS = 2


@dataclass(frozen=True)
class Hold:
    reason: Reason
    message: str
    until: float = math.inf


def successions(ids: Iterable[str], find: Callable[[str], Job | None]) -> Iterator[list[Job]]:
    """Each job that still exists, followed by the restarts that took its place."""
    for job in filter(None, map(find, ids)):
        chain = [job]
        while (child := chain[-1].restarted_as) and (restart := find(child)):
            chain.append(restart)
        yield chain


def hold_for(job: Job, awaited: list[Job], now: float, *, defers: bool) -> Hold | Outcome | None:
    """`awaited` are the jobs of --after as they are now. An outcome ends the job unstarted."""
    if job.attempts and now < (until := timestamp(job.attempts[-1].ended_at) + _BETWEEN_ATTEMPTS):
        return Hold(Reason.RESOURCES, f"Attempt {job.attempt} is about to be queued.", until)
    if len(awaited) < len(job.after) and not job.attempts:
        return Outcome.failed(Reason.DEPENDENCY, "It was to run after a job that is deleted.")
    for other in awaited:
        if other.status.ended and other.status is not Status.COMPLETED:
            message = f"It was to run after {other.label}, which did not complete."
            return Outcome.failed(Reason.DEPENDENCY, message)
    for other in awaited:
        is_engines = defers and other.backend == job.backend and other.engine_id
        if not (other.status.ended or is_engines):
            return Hold(Reason.DEPENDENCY, f"It waits for {other.label} to complete.")
    if job.start_at and not defers and now < timestamp(job.start_at):
        message = f"It starts at {local_time(job.start_at)}."
        return Hold(Reason.SCHEDULED, message, timestamp(job.start_at))
    return None
