"""The handle of a job."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jupyterlab_jobs.model.errors import ConflictError, InputError, JobFailedError
from jupyterlab_jobs.model.job import Job as Record
from jupyterlab_jobs.model.job import Status, timestamp
from jupyterlab_jobs.options.definitions import RESTART_OPTIONS
from jupyterlab_jobs.python_api.keywords import Duration, Location, RestartOptions, read_options
from jupyterlab_jobs.python_api.output import text_of
from jupyterlab_jobs.service_client.download import Delivery, bring_files, undo_files
from jupyterlab_jobs.service_client.unsent import failure_hints
from jupyterlab_jobs.storage.records import to_json

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from jupyterlab_jobs.python_api.client import Client

StatusName = Literal["queued", "starting", "running", "stopping", "completed", "failed", "stopped"]
Attempt = int | Literal["last", "all"]

_LONGEST_PAUSE = 0.5
_LINES_IN_AN_ERROR = 20


class Job:
    """A job that was submitted. `Client` makes these.

    Its fields are always current: until the job has ended, reading one asks the service.
    """

    def __init__(self, client: Client, record: Record) -> None:
        self._client = client
        self._last = record

    def __repr__(self) -> str:
        return f"<Job {self._last.label} on {self.backend}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def id(self) -> str:
        return self._last.id

    @property
    def name(self) -> str:
        return self._last.name

    @property
    def desc(self) -> str:
        return self._last.desc

    @property
    def backend(self) -> str:
        return self._last.backend

    @property
    def instance(self) -> str | None:
        return self._last.instance

    @property
    def parent(self) -> str | None:
        """The id of the job of which this is a restart."""
        return self._last.parent

    @property
    def children(self) -> list[str]:
        """The ids of its restarts, oldest first."""
        return self._fetch().children

    @property
    def trials(self) -> list[Job]:
        """Of a sweep: the latest job of each trial that has one, in the order of the grid."""
        rows = self._client._service.trials(self.id)[1] if self._last.trials else []
        return [self._client.get(row["id"]) for row in rows if "id" in row]

    @property
    def parameters(self) -> dict[str, str]:
        """Of a trial, as text."""
        return dict(self._last.trial.parameters) if self._last.trial else {}

    @property
    def status(self) -> StatusName:
        return self._record.status.value

    @property
    def ended(self) -> bool:
        return self._record.status.ended

    @property
    def reason(self) -> str | None:
        """One word for why it waits or ended, such as `timeout`."""
        return reason.value if (reason := self._record.reason) else None

    @property
    def message(self) -> str | None:
        return self._record.message

    @property
    def exit_code(self) -> int | None:
        return self._record.exit_code

    @property
    def attempt(self) -> int:
        return self._record.attempt

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each that it has reported. One that was not finite is NaN."""
        return {k: math.nan if v is None else v for k, v in self._record.metrics.items()}

    @property
    def progress(self) -> float | None:
        """From 0 to 1, if it has reported any."""
        return self._record.progress

    @property
    def created_at(self) -> datetime:
        return moment(self._last.created_at)

    @property
    def started_at(self) -> datetime | None:
        return moment(text) if (text := self._record.started_at) else None

    @property
    def finished_at(self) -> datetime | None:
        return moment(text) if (text := self._record.finished_at) else None

    def to_dict(self) -> dict[str, Any]:
        """Every field at one moment, as `jupyter jobs get --json` has them."""
        return dict(to_json(self._fetch()))

    def wait(self, timeout: Duration | None = None, *, check: bool = True) -> Job:
        """Wait for the end, and return this handle.

        Raises `JobFailedError` unless the job completed or `check` is false, and `TimeoutError`
        if `timeout` passes first. Neither that nor an interrupt stops the job.
        """
        if timeout is None:
            self._see(self._client._service.wait(self.id, self._see))
        else:
            self._wait_for(read_options({"timeout": timeout}, RESTART_OPTIONS).timeout or 0)
        if check and self._last.status is not Status.COMPLETED:
            raise JobFailedError(self._what_went_wrong())
        return self

    def logs(
        self,
        *,
        tail: int | None = None,
        attempt: Attempt = "last",
        verbose: bool = False,
        rank: int | None = None,
    ) -> str:
        """Its stdout and stderr so far. `tail` counts lines, and `verbose` adds the runner's."""
        return "".join(self._output(tail, attempt, verbose, rank, follow=False))

    def stream_logs(
        self,
        *,
        tail: int | None = None,
        attempt: Attempt = "last",
        verbose: bool = False,
        rank: int | None = None,
    ) -> Iterator[str]:
        """The same text, in pieces as it is written, until the job ends."""
        return self._output(tail, attempt, verbose, rank, follow=True)

    def kill(self, *, force: bool = False, wait: bool = True) -> None:
        """Stop it, and wait until its processes are gone. `force` skips the grace period."""
        self._see(self._client._service.kill(self.id, force=force))
        if wait:
            self.wait(check=False)

    def restart(self, *, failed: bool = False, **options: Unpack[RestartOptions]) -> Job:
        """Stop it if it is live, and return a new job with the same inputs and checkpoints.

        A sweep stays the same job. With `failed`, only trials that did not complete run again.
        """
        changes = replace(read_options(options, RESTART_OPTIONS).restart, failed=failed)
        return self._client._announce(self._client._service.restart(self.id, changes))

    def download(self, output_dir: Location | None = None, *, force: bool = False) -> list[Path]:
        """Bring back the files that it wrote, and return those that are new or changed here.

        They go to the folder that it was submitted from, or to `output_dir`. With `force` they
        also replace files that you have changed since.
        """
        if not (record := self._fetch()).status.ended:
            raise ConflictError(f"{record.summary} Call wait() before download().")
        into = None if output_dir is None else Path(output_dir).expanduser().resolve()
        how = Delivery(into, force=force, again=True)
        return bring_files(self._client._service, record, self._client._tell, how, quiet=True)

    def undo(self) -> list[Path]:
        """Put back the files that it replaced or deleted here, and remove those that it added.

        Returns those that changed. One that you have changed since is left as it is.
        """
        return undo_files(self._client._service, self._fetch(), self._client._tell)

    def delete(self, *, force: bool = False) -> None:
        """Delete it, with its log and results, once it has ended."""
        self._client._service.delete(self.id, force=force)

    @property
    def _record(self) -> Record:
        return self._last if self._last.status.ended else self._fetch()

    def _fetch(self) -> Record:
        self._see(record := self._client._service.get(self.id))
        return record

    def _see(self, record: Record) -> None:
        before, self._last = self._last, record
        if record.is_unreachable and record.reason is not before.reason:
            self._client._tell(record.summary)

    def _wait_for(self, seconds: float) -> None:
        # By asking, since a read from the stream of changes cannot be cut short.
        deadline, pause = time.monotonic() + seconds, 0.01
        while not self.ended:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"{self._last.summary} The wait is over, and the job goes on.")
            time.sleep(min(left, pause := min(pause * 1.5, _LONGEST_PAUSE)))

    def _output(
        self, tail: int | None, attempt: Attempt, verbose: bool, rank: int | None, *, follow: bool
    ) -> Iterator[str]:
        if tail is not None and tail < 0:
            raise InputError(f"tail is a number of lines, so it cannot be {tail}.")
        items = self._client._service.output(
            self.id,
            follow=follow,
            tail_lines=tail,
            attempt=attempt,
            system=verbose,
            rich=False,
            rank=rank,
        )
        return text_of(items, self._see)

    def _what_went_wrong(self) -> str:
        service, record = self._client._service, self._fetch()
        if record.restarted_as:
            return f"Job {self.id} was stopped, and restarted as {record.restarted_as}."
        if record.status is not Status.FAILED:
            return record.summary
        end = self.logs(tail=_LINES_IN_AN_ERROR).rstrip()
        hints = failure_hints(service.spec(self.id), end)
        return "\n".join((record.summary, *([f"Its output ends:\n{end}"] if end else []), *hints))


def moment(text: str) -> datetime:
    return datetime.fromtimestamp(timestamp(text), timezone.utc)
