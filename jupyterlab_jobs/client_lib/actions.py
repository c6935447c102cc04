"""ML Space's functions that act on a job by its name, with replies worded as there."""

from __future__ import annotations

import sys

from jupyterlab_jobs.client_lib.regions import backend_of, backend_traits
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job, Reason
from jupyterlab_jobs.model.text.tables import local_time
from jupyterlab_jobs.python_api.client import Client, warn
from jupyterlab_jobs.service_client import ServiceClient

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
_NO_ENGINE_HINT = (
    " To run without the image, map its name to `none` under `images:` in jupyter_jobs.yaml."
)


def job_status(job_name: str | None, region: str | None = None) -> str:
    """Return text such as `Job status=Running`. An ended job's files are brought back first."""
    job = find_job(job_name, region)
    _download_if_ended(job)
    return f"Job status={_status(job)}"


get_job_status = job_status


def logs(
    job_name: str | None, region: str | None = None, tail: int = 0, verbose: bool = False
) -> None:
    """Print the log and follow it to the job's end, or with `tail`, print its last lines."""
    job = find_job(job_name, region)
    if job.is_delayed:
        print(job.summary, file=sys.stderr)
    handle = Client().get(job.id)
    if tail:
        print(handle.logs(tail=tail, verbose=verbose), end="", flush=True)
    else:
        for text in handle.stream_logs(verbose=verbose):
            print(text, end="", flush=True)
    _download_if_ended(ServiceClient().get(job.id))


def kill(job_name: str | None, region: str | None = None) -> str:
    """Stop the job, and wait until it has. Its log and files are kept."""
    job = find_job(job_name, region)
    Client().get(job.id).kill()
    _download_if_ended(ServiceClient().get(job.id))
    return f'Job "{job_name}" deleted'


def jobs(region: str | None = None) -> None:
    """Print the jobs, newest first."""
    service = ServiceClient()
    backend = region and backend_of(service, region)
    for job in service.jobs():
        if not backend or job.backend == backend:
            name = job.name if job.name.startswith(PREFIX) else job.id
            print(f"{local_time(job.created_at)} : {name} : {_status(job)}")


def find_job(job_name: str | None, region: str | None = None) -> Job:
    """Return the job of that name, and warn if it is not in `region`."""
    if not job_name:
        raise InputError("The job has not been submitted. Call submit() first.")
    if not isinstance(region, str | None):
        raise InputError(f"{region!r} is not a region. Give tail and verbose by name.")
    service = ServiceClient()
    job = service.get(job_name)
    if region not in (None, "", job.backend, (job.instance or "").partition("/")[0]):
        traits = backend_traits(service).get(job.backend)
        if not (traits and region in traits.aliases):
            warn(f"{job_name} is on {job.backend}, and not in the region {region}.")
    return job


def _status(job: Job) -> str:
    return "Stopped" if job.reason is Reason.TIMEOUT else _STATUSES[job.status.value]


def _download_if_ended(job: Job) -> None:
    """Download an ended job's files, and warn of why it failed: ML Space code never asks."""
    if job.is_unreachable:
        warn(job.summary)
    if not job.status.ended or job.pulled:
        return
    Client().get(job.id).download()
    if job.reason not in (None, Reason.KILLED):
        lacks_engine = job.reason is Reason.SETUP_FAILED and "apptainer, " in job.summary
        warn(job.summary + _NO_ENGINE_HINT * lacks_engine)
