"""What the rest of a job's folder says, where its record cannot be read."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace

from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status, iso_time
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.storage.layout import STALE_SECONDS, JobFolder
from jupyterlab_jobs.storage.records import read_record

MARK = "(damaged)"


def stand_in(folder: JobFolder, error: Exception) -> Job:
    """By which the job is listed, fetched and deleted. It is never saved."""
    job_id, created = folder.root.name, iso_time(folder.root.stat().st_mtime)
    job = Job(job_id, "", "command", "local", "/", created, is_damaged=True)
    job = replace(job, status=Status.FAILED, reason=Reason.LOST, lineage=job_id)
    with suppress(StorageError, OSError):
        spec = read_record(JobSpec, folder.spec)
        created, kind = iso_time(folder.spec.stat().st_mtime), "cell" if spec.cell else "command"
        job = replace(job, name=spec.name, kind=kind, folder=spec.folder, notebook=spec.notebook)
    with suppress(StorageError, OSError):
        job = replace(
            job, backend=read_record(BackendSettings, folder.backend).name, is_remote=True
        )
    with suppress(StorageError, OSError):
        job = replace(job, **vars(read_record(Outcome, folder.outcome)))
    message = f"{error}. `jupyter jobs delete {job_id}` deletes the job."
    return replace(job, name=f"{MARK} {job.name}".strip(), created_at=created, message=message)


def may_be_running(folder: JobFolder) -> bool:
    """Of a job that no backend follows, since its record is damaged."""
    if folder.outcome.exists():
        return False
    with suppress(FileNotFoundError):
        if time.time() - folder.started.stat().st_mtime < STALE_SECONDS:
            return True
    return folder.accepted.exists()
