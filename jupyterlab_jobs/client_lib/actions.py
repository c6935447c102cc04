"""What can be done with a job, given its name. The replies are worded as ML Space's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jupyterlab_jobs.client_lib.regions import backend_of, traits_of
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job as Record
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.text.tables import local_time
from jupyterlab_jobs.python_api.client import Client
from jupyterlab_jobs.python_api.job import Job
from jupyterlab_jobs.python_api.notices import warn

PREFIX = "lm-mpi-job-"
# Only the words that ML Space's API gives too, since loops that wait for a job test for those.
_STATUSES = {
    "queued": "Pending",
    "starting": "Pending",
    "running": "Running",
    "stopping": "Terminating",
    "completed": "Completed",
    "failed": "Failed",
    "stopped": "Stopped",
}
_FOR_NO_ENGINE = (
    " To run without the image, map its name to `none` under `images:` in jupyter_jobs.yaml."
)


def job_status(job_name: str | None, region: str | None = None) -> str:
    """Such as `Job status=Running`. Once the job has ended, its files are brought back."""
    with found(job_name, region) as job:
        # One reading, so that an end is never reported before the files are here.
        _settle(job, record := job._last)
        return f"Job status={_status(record)}"


get_job_status = job_status


def logs(
    job_name: str | None, region: str | None = None, tail: int = 0, verbose: bool = False
) -> None:
    """Print the log and follow it to the job's end, or with `tail`, print its last lines."""
    with found(job_name, region) as job:
        if job._last.is_delayed:
            print(job._last.summary, file=sys.stderr)
        for text in (
            [job.logs(tail=tail, verbose=verbose)] if tail else job.stream_logs(verbose=verbose)
        ):
            print(text, end="", flush=True)
        _settle(job, job._fetch())


def kill(job_name: str | None, region: str | None = None) -> str:
    """Stop the job, and wait until it has. Its log and files are kept."""
    with found(job_name, region) as job:
        job.kill()
        _settle(job, job._fetch())
    return f'Job "{job_name}" deleted'


def jobs(region: str | None = None) -> None:
    """Print the jobs, newest first."""
    client = Client()
    backend = region and backend_of(client, region)
    for record in client._service.jobs():
        if not backend or record.backend == backend:
            name = record.name if record.name.startswith(PREFIX) else record.id
            print(f"{local_time(record.created_at)} : {name} : {_status(record)}")


@contextmanager
def found(job_name: str | None, region: str | None = None) -> Iterator[Job]:
    if not job_name:
        raise InputError("The job has not been submitted. Call submit() first.")
    if not isinstance(region, str | None):
        raise InputError(f"{region!r} is not a region. Give tail and verbose by name.")
    client = Client()
    job = client.get(job_name)
    is_there = region in (None, "", job.backend, (job.instance or "").partition("/")[0])
    if not (is_there or region in _aliases(client, job.backend)):
        warn(f"{job_name} is on {job.backend}, and not in the region {region}.")
    yield job


def _aliases(client: Client, backend: str) -> list[str]:
    traits = traits_of(client).get(backend)
    return traits.aliases if traits else []


def _status(record: Record) -> str:
    return "Stopped" if record.reason is Reason.TIMEOUT else _STATUSES[record.status.value]


def _settle(job: Job, record: Record) -> None:
    """Code for ML Space expects a job's files to be there, and has no way to ask why it failed."""
    if record.is_unreachable:
        warn(record.summary)
    if not record.status.ended or record.pulled:
        return
    job.download()
    if record.reason not in (None, Reason.KILLED):
        lacks_engine = record.reason is Reason.SETUP_FAILED and "apptainer, " in record.summary
        warn(record.summary + _FOR_NO_ENGINE * lacks_engine)
