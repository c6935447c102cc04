"""What one kernel knows of its jobs."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.capture.work.cell import notebook_path
from jupyterlab_jobs.magics.unpulled import Unpulled
from jupyterlab_jobs.model.errors import NotFoundError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.service_client import ServiceClient

if TYPE_CHECKING:
    from collections.abc import Callable

    from IPython.core.interactiveshell import InteractiveShell

    from jupyterlab_jobs.state import Sent


class Session:
    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.client = ServiceClient()
        # By lineage, since a restart has the same inputs. It ties results to the live objects.
        self.sent: dict[str, Sent] = {}
        self.unpulled = Unpulled(shell, self.client)
        self._specs: dict[str, JobSpec] = {}
        self.named_as_left_behind: set[str] = set()
        self._run: object = None
        self._met: set[str] = set()
        self.close_table: Callable[[], None] = lambda: None

    @property
    def has_rich_front_end(self) -> bool:
        return hasattr(getattr(self.shell, "kernel", None), "iopub_socket")

    @property
    def met_in_this_run(self) -> set[str]:
        """The jobs that the cell now running has submitted or attached to."""
        run = self.request.get("header", {}).get("msg_id") or self.shell.execution_count
        if run != self._run:
            self._run, self._met = run, set()
        return self._met

    @property
    def request(self) -> dict[str, Any]:
        """The front end's message that the kernel is answering, if there is one."""
        return (self.shell.get_parent() if hasattr(self.shell, "get_parent") else None) or {}

    def own_jobs(self, *, limit: int | None = None, active: bool = False) -> list[Job]:
        """This notebook's, or with no notebook, this folder's."""
        notebook = notebook_path(self.shell)
        folder = None if notebook else str(Path.cwd())
        return self.client.jobs(
            limit=limit, active=active, notebook=notebook, folder=folder, trials=False
        )

    def spec_of(self, job: Job, submitted: JobSpec | None = None) -> JobSpec:
        """Remembered while the job is live. Only a sweep's can change."""
        spec = self._specs.pop(job.id, submitted) or self.client.spec(job.id)
        if not (job.status.ended or job.trials):
            self._specs[job.id] = spec
        return spec

    def find(self, name: str | None) -> Job:
        if name is not None:
            return self.client.get(name)
        if latest := self.own_jobs(limit=1):
            return latest[0]
        place = notebook_path(self.shell) or Path.cwd()
        raise NotFoundError(f"No job was submitted from {place}. Name one; `%jobs` lists them all.")

    def close(self) -> None:
        self.unpulled.close()
        self.close_table()


def warn(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)
