"""A sweep's trials: which are due, what each is given, and what they add up to.

A trial becomes a job only when there is room for it. What is due follows from the records alone.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status, StatusChange, new_id, now
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.sweep import (
    PARAMETERS_VARIABLE,
    TrialCounts,
    TrialInfo,
    format_parameters,
)

# Elsewhere all are handed over, since the laptop may then be closed.
_QUEUED_HERE = 2
_ON_THEIR_WAY = 4


@dataclass(frozen=True)
class Rerun:
    """These trials are due, unless they have a job that was made since then."""

    numbers: list[int]
    since: str
    request: str | None = None


class Trials:
    def __init__(self, spec: JobSpec, rerun: Rerun | None, jobs: Iterable[Job]) -> None:
        assert spec.sweep
        self.spec, self._sweep = spec, spec.sweep
        self.latest: dict[int, Job] = {}
        self._live: dict[str, Job] = {}
        self._due = dict.fromkeys(rerun.numbers if rerun else range(len(spec.sweep.points)))
        self._since = rerun.since if rerun else ""
        for job in jobs:
            self.note(job)

    @property
    def live(self) -> list[Job]:
        return list(self._live.values())

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def note(self, job: Job) -> None:
        assert job.trial
        number = job.trial.number
        if job.created_at >= self.latest.get(number, job).created_at:
            self.latest[number] = job
        if job.created_at >= self._since:
            self._due.pop(number, None)
        self._live[job.id] = job
        if job.status.ended:
            del self._live[job.id]

    def give_up(self) -> None:
        self._due.clear()

    def unfinished(self) -> list[int]:
        """Those that have not completed, and are not under way."""
        return [
            number
            for number in range(len(self._sweep.points))
            if number in self._due or self._status(number) in (Status.FAILED, Status.STOPPED)
        ]

    def next_job(self, sweep: Job) -> tuple[Job, JobSpec] | None:
        """Of the next trial, if one is due and there is room."""
        if (number := next(iter(self._due), None)) is None or not self._has_room(sweep):
            return None
        parameters, created = self._sweep.parameters(number), now()
        spec, earlier, job_id = self._spec_of(number), self.latest.get(number), new_id()
        placed = ("backend", "is_remote", "instance", "price_per_hour", "resources", "options")
        labels = ("kind", "folder", "folder_id", "notebook", "desc")
        shared = (*placed, *labels, "fallbacks", "team", "max_attempts")
        job = Job(
            **{name: getattr(sweep, name) for name in shared},
            id=job_id,
            name=spec.name,
            trial=TrialInfo(sweep.id, number, parameters),
            parent=earlier.id if earlier else None,
            lineage=earlier.lineage if earlier else job_id,
            created_at=created,
            history=[StatusChange(Status.QUEUED, created)],
        )
        return job, spec

    def tally(self) -> TrialCounts:
        total = len(self._sweep.points)
        counts = Counter(job.status for n, job in self.latest.items() if n not in self._due)
        never_run = total - len(self.latest.keys() | self._due.keys())
        return TrialCounts(
            total,
            sum(counts[each] for each in (Status.STARTING, Status.RUNNING, Status.STOPPING)),
            counts[Status.COMPLETED],
            counts[Status.FAILED],
            counts[Status.STOPPED] + never_run,
            len(self._due) + sum(job.is_in_transit for job in self._live.values()),
        )

    def outcome(self, *, is_killed: bool) -> Outcome:
        tally = self.tally()
        failed = next((job for job in self.latest.values() if job.status is Status.FAILED), None)
        if is_killed or not (tally.completed or failed):
            return Outcome(Status.STOPPED, now(), Reason.KILLED, f"{tally}.")
        if failed and not tally.completed:
            message = f"No trial completed. Job {failed.id}: {failed.message}"
            return Outcome.failed(failed.reason or Reason.ERROR, message, failed.exit_code)
        return Outcome(Status.COMPLETED, now(), exit_code=0)

    def rows(self, current: dict[str, Job]) -> list[dict[str, Any]]:
        """`current` holds the live jobs with their latest metrics."""
        facts = ("id", "reason", "message", "metrics", "progress", "duration")
        rows = []
        for number in range(len(self._sweep.points)):
            row = {"number": number, "parameters": self._sweep.parameters(number)}
            if number not in self._due and (job := self.latest.get(number)):
                job = current.get(job.id, job)
                row |= {name: getattr(job, name) for name in facts}
            rows.append({**row, "status": self._status(number)})
        return rows

    def _status(self, number: int) -> Status:
        if number in self._due:
            return Status.QUEUED
        return self.latest[number].status if number in self.latest else Status.STOPPED

    def _has_room(self, sweep: Job) -> bool:
        live = [
            job
            for job in self._live.values()
            if job.created_at >= self._since or not self._due_again(job)
        ]
        if len(live) >= (self._sweep.max_parallel or len(self._sweep.points)):
            return False
        if not sweep.is_remote:
            return sum(job.status is Status.QUEUED for job in live) < _QUEUED_HERE
        # The first goes alone, so that what all of them share is sent, and built, once.
        has_arrived = any(job.engine_id for job in self.latest.values())
        return sum(not job.engine_id for job in live) < (_ON_THEIR_WAY if has_arrived else 1)

    def _due_again(self, job: Job) -> bool:
        return bool(job.trial and job.trial.number in self._due)

    def _spec_of(self, number: int) -> JobSpec:
        sweep, spec = self._sweep, self.spec
        parameters, places = sweep.parameters(number), sweep.places(number)
        name = f"{spec.name} [{format_parameters(parameters)}]"
        spec = replace(spec, name=name, sweep=None, start_at=None, after=[])
        if spec.cell:
            return replace(spec, cell=replace(spec.cell, point=places))
        if sweep.literals:
            literals = {name: sweep.literals[name][at] for name, at in places.items()}
            return replace(spec, env={**spec.env, PARAMETERS_VARIABLE: json.dumps(literals)})
        names = re.compile(rf"(?<!\$)\{{({'|'.join(map(re.escape, parameters))})\}}")
        words = [names.sub(lambda at: parameters[at[1]], word) for word in spec.command or []]
        return replace(spec, command=words, env={**spec.env, **parameters})
