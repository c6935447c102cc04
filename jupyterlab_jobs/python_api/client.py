"""`Client`: submits jobs and finds them."""

from __future__ import annotations

import builtins
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.capture.draft import Draft
from jupyterlab_jobs.capture.work.build import capture_build
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job as Record
from jupyterlab_jobs.options.definitions import BUILD_OPTIONS, JOB_OPTIONS, Options
from jupyterlab_jobs.python_api.job import Job
from jupyterlab_jobs.python_api.keywords import (
    BuildOptions,
    JobOptions,
    Location,
    read_fields,
    read_options,
)
from jupyterlab_jobs.python_api.notices import Tell, warn
from jupyterlab_jobs.python_api.schedule import Schedule
from jupyterlab_jobs.python_api.work import Work, planned
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.download import roll_back_unfinished
from jupyterlab_jobs.service_client.progress import store_with_progress

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from jupyterlab_jobs.python_api.work import Capture


class Client:
    """Talks to the service that `jupyter jobs` uses, and starts it if it must.

    Notices are issued as `JobsWarning`, or handed to `on_notice`.
    """

    def __init__(self, *, on_notice: Tell | None = None) -> None:
        self._tell = on_notice or warn
        self._service = ServiceClient()

    def submit(self, work: Work, /, **options: Unpack[JobOptions]) -> Job:
        """Freeze the work and its files as they are in the current folder, and start a job."""
        return self._submit(self._draft(work, options))

    def preview(self, work: Work, /, **options: Unpack[JobOptions]) -> str:
        """What `submit` would send, and why. Nothing is stored or submitted."""
        return self._draft(work, options, dry_run=True).preview()

    def schedule(
        self, work: Work, /, cron: str | None = None, **options: Unpack[JobOptions]
    ) -> Schedule:
        """Run it at the times of `cron`. This replaces the folder's schedule of the same name."""
        fields = read_fields(options, JOB_OPTIONS) | {"cron": cron}
        with planned(work, fields, self._service) as (given, capture):
            if not given.cron:
                raise InputError("A schedule needs a cron expression, such as '0 3 * * *'.")
            draft = self._capture(given, capture)
        private = draft.environment.private
        return Schedule(self, self._service.schedule(draft.spec, private, given.cron, given.zone))

    def build(self, file: Location | None = None, /, **options: Unpack[BuildOptions]) -> Job:
        """Start a job that only prepares the software of a script, a notebook, `pip` or `image`."""
        path = None if file is None else Path(file)
        if path and not path.is_file():
            raise InputError(f"There is no file {path} to build for.")
        given = read_options(options, BUILD_OPTIONS)
        return self._submit(self._capture(given, partial(capture_build, path, given)))

    def get(self, job: str, /) -> Job:
        """By its id, the start of its id, or its name, which means the newest of that name."""
        return Job(self, self._service.get(job))

    def list(self, *, active: bool = False, limit: int | None = None) -> builtins.list[Job]:
        """Newest first. `active` leaves out those that have ended. A sweep has its `trials`."""
        return [
            Job(self, record)
            for record in self._service.jobs(active=active, limit=limit, trials=False)
        ]

    def schedules(self) -> builtins.list[Schedule]:
        return [Schedule(self, record) for record in self._service.schedules()]

    def _draft(self, work: Work, options: Mapping[str, Any], *, dry_run: bool = False) -> Draft:
        fields = read_fields(options, JOB_OPTIONS) | {"dry_run": dry_run}
        with planned(work, fields, self._service) as (given, capture):
            if given.cron and not dry_run:
                raise InputError("The job file has `cron`. Give it to Client.schedule.")
            return self._capture(given, capture)

    def _capture(self, options: Options, capture: Capture) -> Draft:
        roll_back_unfinished(self._service.home, self._tell)
        grant = self._service.grant(options.query)
        with store_with_progress(
            self._service.home.blobs, "Sending", quiet=options.quiet, dry=options.dry_run
        ) as store:
            draft = capture(grant, store)
        for notice in (*grant.notices, *draft.files.notices):
            self._tell(notice)
        return draft

    def _submit(self, draft: Draft, job_id: str | None = None) -> Job:
        record = self._service.submit(draft.spec, draft.environment.private, job_id)
        return self._announce(record, told=draft.grant.notices)

    def _announce(self, record: Record, told: Collection[str] = ()) -> Job:
        """The program may end at once, so the job is seen to its machine first."""
        for notice in (*record.notices, *self._service.see_off(record)):
            if notice not in told:
                self._tell(notice)
        return Job(self, record)
