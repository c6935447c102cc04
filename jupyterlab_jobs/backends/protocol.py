"""What the service asks of an engine. Records, lineage and policy stay outside it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from jupyterlab_jobs.model.job import Job, Outcome, Reason, Resources, Status
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import Private


@dataclass(frozen=True)
class Observation:
    """A job as its engine sees it now."""

    status: Status
    reason: Reason | None = None
    message: str | None = None
    queue_position: int | None = None
    started_at: str | None = None
    gpu_ids: list[str] = field(default_factory=list)
    outcome: Outcome | None = None


class Listener(Protocol):
    """How a backend that hears of changes spares the service from polling for them."""

    def status_changed(self) -> None: ...

    def output_grew(self, job_id: str) -> None: ...


class Backend(Protocol):
    settings: BackendSettings

    async def offer(self, wanted: Resources, private: Private) -> Resources:
        """What a job that wants this would get. Raises `InputError` if it could never run."""

    async def launch(self, job: Job) -> None:
        """Take charge of a job. Called again after a restart, and must not run the job twice."""

    async def poll(self) -> dict[str, Observation]:
        """Every job in its charge, by id. One with an outcome has its output and results home."""

    async def cancel(self, job_id: str, *, force: bool) -> None:
        """Start to stop a job. `poll` says when it has ended."""

    async def release(self, job_id: str) -> None:
        """Forget a job whose outcome is recorded."""
