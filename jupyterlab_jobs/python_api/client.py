"""`Client`: submits jobs and finds them."""

from __future__ import annotations

import builtins
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from jupyterlab_jobs.capture.draft import Work
from jupyterlab_jobs.capture.work.build import BuildWork
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.options.definitions import BuildOptions, JobOptions, Options, PathArg
from jupyterlab_jobs.options.option import For
from jupyterlab_jobs.python_api.handles import ClientBase, Job, Schedule
from jupyterlab_jobs.python_api.work import WorkArg, make_work, option_fields
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.download import Notify

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client(ClientBase):
    """Submits and finds jobs, through the service that `jupyter jobs` uses.

    It starts the service if it must. Notices are issued as `JobsWarning`, or handed to `on_notice`.
    """

    def __init__(self, *, on_notice: Notify | None = None) -> None:
        self._service = ServiceClient()
        self._tell = on_notice or warn

    def submit(self, work: WorkArg, /, **options: Unpack[JobOptions]) -> Job:
        """Freeze the work and its files as they are in the current folder, and start a job."""
        return self._start(make_work(self._service, work, options))

    def preview(self, work: WorkArg, /, **options: Unpack[JobOptions]) -> str:
        """Return what `submit` would send, and why. Nothing is stored or submitted."""
        made = make_work(self._service, work, options, dry_run=True)
        return self._submitter.preview(self._submitter.capture(made))

    def schedule(
        self, work: WorkArg, /, cron: str | None = None, **options: Unpack[JobOptions]
    ) -> Schedule:
        """Run it at the times of `cron`. This replaces the folder's schedule of the same name."""
        made = make_work(self._service, work, options, cron=cron)
        if not (cron := made.options.cron):
            raise InputError("A schedule needs a cron expression, such as '0 3 * * *'.")
        return Schedule(
            self._service, self._submitter.schedule(self._submitter.capture(made), cron)
        )

    def build(self, file: PathArg | None = None, /, **options: Unpack[BuildOptions]) -> Job:
        """Start a job that only prepares the software of a script, a notebook, `pip` or `image`."""
        path = None if file is None else Path(file)
        if path and not path.is_file():
            raise InputError(f"There is no file {path} to build for.")
        return self._start(BuildWork(Options(**option_fields(options, For.BUILD)), path))

    def get(self, job: str, /) -> Job:
        """Find a job by its id, the start of its id, or its name, which means the newest."""
        return Job(self, self._service.get(job))

    def list(self, *, active: bool = False, limit: int | None = None) -> builtins.list[Job]:
        """List jobs, newest first, without a sweep's trials. `active` leaves out ended ones."""
        return [
            Job(self, record)
            for record in self._service.jobs(active=active, limit=limit, trials=False)
        ]

    def schedules(self) -> builtins.list[Schedule]:
        return [Schedule(self, record) for record in self._service.schedules()]

    def _start(self, work: Work) -> Job:
        record = self._submitter.submit(self._submitter.capture(work))
        self._submitter.wait_until_submitted(record)  # The program may end at once.
        return Job(self, record)


class JobsWarning(UserWarning):
    """A job will not do, or did not do, quite what was asked."""


def warn(notice: str) -> None:
    """Issue a `JobsWarning` that points at the first caller outside this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jupyterlab_jobs."):
        frame = frame.f_back
    # With no registry, a notice that holds for a second job is shown a second time.
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(notice, JobsWarning, frame.f_code.co_filename, frame.f_lineno, module)
