"""A job that is submitted again and again."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.model.spec import JobSpec, Private


@dataclass(frozen=True)
class ScheduleRequest:
    cron: str
    timezone: str
    spec: JobSpec
    private: Private = field(default_factory=Private)


@dataclass(frozen=True)
class Schedule:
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
    missed: int = 0  # while the service was away
    message: str | None = None  # why the last run that was due did not start
    next_runs: list[str] = field(default_factory=list)  # derived when it is served

    @property
    def update_notices(self) -> list[str]:
        """For the reply to a request that made it, or took the place of an earlier form."""
        if self.settled_until == self.created_at:
            return []
        return [f"This updates schedule {self.id}. With another --name it would get its own."]

    @property
    def label(self) -> str:
        return f"{self.id} ({self.name})"
