"""Schedules, which submit a job at the times of a cron expression."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.model.spec import JobSpec, Private


@dataclass(frozen=True)
class ScheduleRequest:
    """A request to create a schedule, or to update an existing one."""

    cron: str
    timezone: str
    spec: JobSpec
    private: Private = field(default_factory=Private)


@dataclass(frozen=True)
class Schedule:
    """A schedule's record, as the service stores it and the API returns it."""

    id: str
    name: str
    kind: str
    folder: str
    notebook: str | None
    cron: str
    timezone: str
    created_at: str
    settled_until: str  # every run that was due by then has been started, skipped or missed
    paused: bool = False
    last_job: str | None = None
    skipped: int = 0  # because the last run was still live
    missed: int = 0  # while the service was not running
    message: str | None = None  # why the last run that was due did not start
    next_runs: list[str] = field(default_factory=list)  # computed for each reply

    @property
    def update_notices(self) -> list[str]:
        """A notice for the user if their request updated an existing schedule."""
        if self.settled_until == self.created_at:
            return []
        return [f"This updates schedule {self.id}. With another --name it would get its own."]

    @property
    def label(self) -> str:
        return f"{self.id} ({self.name})"
