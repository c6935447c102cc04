"""Brings an ended job's files home, and says what became of them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from jupyterlab_jobs.client.progress import store_with_progress
from jupyterlab_jobs.client.returning import return_files
from jupyterlab_jobs.client.service_client import ServiceClient
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job


def bring_files(
    service: ServiceClient,
    job: Job,
    tell: Callable[[str], None],
    *,
    into: Path | None,
    quiet: bool,
    only: str | None = None,
) -> list[Path]:
    """`only` names one file, from the job's folder."""
    if job.trials:
        return _of_trials(service, job, tell, into or sweep_folder(job))
    results = service.results(job)
    with store_with_progress(service.home.blobs, "Receiving", quiet=quiet) as store:
        returned = return_files(store, job, service.spec(job.id), results, into=into, only=only)
    for notice in returned.notices:
        tell(notice)
    if returned.errors:
        elsewhere = f"`jupyter jobs download-files {job.id} --output-dir DIR`"
        raise StorageError(
            "\n".join((*returned.errors, f"They are still stored: try {elsewhere}."))
        )
    # A cell's variables are still to be pulled.
    if only is None and not (results.cell and results.cell.state):
        service.mark_pulled(job)
    return returned.written


def sweep_folder(sweep: Job) -> Path:
    return Path(sweep.folder, f"sweep-{sweep.id}")


def _of_trials(
    service: ServiceClient, sweep: Job, tell: Callable[[str], None], folder: Path
) -> list[Path]:
    """Each has a folder of its own, since all write the same names."""
    written = []
    for row in service.trials(sweep.id)[1]:
        if "id" in row:
            into = folder / str(row["number"])
            written += bring_files(service, service.get(row["id"]), tell, into=into, quiet=True)
    return written
