"""The handle of a schedule."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

from jupyterlab_jobs.model.errors import NotFoundError
from jupyterlab_jobs.model.schedule import Schedule as Record
from jupyterlab_jobs.python_api.job import moment

if TYPE_CHECKING:
    from jupyterlab_jobs.python_api.client import Client


class Schedule:
    """Work that the service submits again and again. `Client` makes these."""

    def __init__(self, client: Client, record: Record) -> None:
        self._client = client
        self._first = record

    def __repr__(self) -> str:
        return f"<Schedule {self._first.label}>"

    @property
    def id(self) -> str:
        return self._first.id

    @property
    def name(self) -> str:
        return self._first.name

    @property
    def cron(self) -> str:
        return self._record.cron

    @property
    def timezone(self) -> str:
        return self._record.timezone

    @property
    def paused(self) -> bool:
        return self._record.paused

    @property
    def next_runs(self) -> list[datetime]:
        return list(map(moment, self._record.next_runs))

    @property
    def last_job(self) -> str | None:
        """The id of its latest run."""
        return self._record.last_job

    def pause(self) -> None:
        self._client._service.pause_schedule(self.id, paused=True)

    def resume(self) -> None:
        self._client._service.pause_schedule(self.id, paused=False)

    def delete(self) -> None:
        """Jobs that it has started go on."""
        self._client._service.delete_schedule(self.id)

    @property
    def _record(self) -> Record:
        for record in self._client._service.schedules():
            if record.id == self.id:
                return record
        raise NotFoundError(f"Schedule {self._first.label} has been deleted.")
