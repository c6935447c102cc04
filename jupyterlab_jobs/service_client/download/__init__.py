"""Brings back the files that a job wrote, in one operation that can be cut short and undone.

`requests` says what is wanted here, `planning` compares that with what is here and makes steps,
`applying` makes them, and `operation` keeps their record. An undo and a roll-back are requests too.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.returns import ReturnFolder, locks_folder
from jupyterlab_jobs.folders.moved import find_folder
from jupyterlab_jobs.model.errors import (
    ConflictError,
    JobFailedError,
    JobsError,
    StorageError,
    explained,
)
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.text.units import format_list
from jupyterlab_jobs.service_client.client import ServiceClient
from jupyterlab_jobs.service_client.progress import store_with_progress
from jupyterlab_jobs.service_client.unsent import missed_files
from jupyterlab_jobs.storage.layout import Home

if TYPE_CHECKING:
    from jupyterlab_jobs.service_client.download.changes import Request

_MOST_NAMED = 12

Tell = Callable[[str], None]


@dataclass(frozen=True)
class Delivery:
    """How a job's files are to come back."""

    into: Path | None = None  # in place of the job's folder
    only: str | None = None  # one file, from the job's folder
    force: bool = False
    again: bool = False  # Files that came back before do so again if they are missing.
    in_notebook: bool = False  # Notices then name magics, and not commands.


@dataclass(frozen=True)
class Returned:
    written: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)  # errors too: it went on without these files


def return_files(
    home: Home,
    store: BlobStore,
    job: Job,
    spec: JobSpec,
    results: Results,
    tell: Tell,
    how: Delivery,
) -> Returned:
    """Raises only for a wrong request. What could not be written is among the errors."""
    returned = Returned()
    if results.files or how.only is not None:
        roll_back_unfinished(home, tell)
        try:
            request = _request(store, job, spec, results, how)
            returned = _bring(home, store, tell, job, request, how)
        except (OSError, StorageError, ConflictError) as error:
            returned = Returned(errors=[explained(error)])
    for notice in results.notices:
        tell(notice)
    return replace(returned, missed=missed_files(job, results))


def _request(store: BlobStore, job: Job, spec: JobSpec, results: Results, how: Delivery) -> Request:
    from jupyterlab_jobs.service_client.download.changes import of_job

    folder = how.into or folder_of(job)
    request = of_job(store, job, spec, results, folder, is_confined=bool(how.into), only=how.only)
    return replace(request, force=how.force)


def _bring(
    home: Home, store: BlobStore, tell: Tell, job: Job, request: Request, how: Delivery
) -> Returned:
    from jupyterlab_jobs.service_client.download.transaction import Operation, new_batch

    folder = request.folder
    if job.parent:  # Such as an earlier run of a trial, in the same folder of the sweep.
        with suppress(StorageError):
            batches = ReturnFolder(home, job.parent).read().in_effect
            request.also_seen.append({s.path: s.after for b in batches for s in b.steps})
    folder.mkdir(parents=True, exist_ok=True)
    is_copy = folder != find_folder(Path(job.folder), job.folder_id)
    batch = replace(new_batch(folder), is_copy=is_copy, is_whole=how.only is None)
    operation = Operation(home, store, job.id, tell)
    with operation.locked():
        operation.roll_back()
        plan = operation.bring(request, batch, _commands(job, how), again=how.again)
    if plan.steps and not how.into and str(folder) != job.folder:
        tell(f"{job.folder} is now {folder}, so the job's files are there.")
    return Returned(plan.written, plan.errors)


def _commands(job: Job, how: Delivery) -> dict[str, str]:
    program, verb = ("%job", "pull") if how.in_notebook else ("jupyter jobs", "download-files")
    return {"undo": f"`{program} undo {job.id}`", "again": f"`{program} {verb} {job.id}`"}


def bring_files(
    service: ServiceClient, job: Job, tell: Tell, how: Delivery, *, quiet: bool
) -> list[Path]:
    """A sweep's trials each have a folder of their own, since all write the same names."""
    if job.trials:
        folder, written, errors = how.into or sweep_folder(job), [], []
        for number, trial in _trials_of(service, job):
            into = folder / str(number)
            try:
                written += bring_files(service, trial, tell, replace(how, into=into), quiet=True)
            except (StorageError, JobFailedError) as error:  # The others still come back.
                errors.append(error)
        if errors:
            raise type(errors[0])("\n".join(dict.fromkeys(map(str, errors))))
        if job.kind != "cell" and how.only is None:
            service.mark_pulled(job)
        return written
    results, spec = service.results(job), service.spec(job.id)
    with store_with_progress(service.home.blobs, "Receiving", quiet=quiet) as store:
        returned = return_files(service.home, store, job, spec, results, tell, how)
    if returned.errors:
        elsewhere = f"`jupyter jobs download-files {job.id} --output-dir DIR`"
        raise StorageError(
            "\n".join((*returned.errors, f"They are still stored: try {elsewhere}."))
        )
    # A cell's variables are still to be pulled.
    if how.only is None and not (results.cell and results.cell.state):
        service.mark_pulled(job)
    if returned.missed:
        raise JobFailedError("\n".join(returned.missed))
    return returned.written


def undo_files(service: ServiceClient, job: Job, tell: Tell) -> list[Path]:
    """Returns the files that it restored or removed."""
    from jupyterlab_jobs.service_client.download.transaction import Operation

    if job.trials:
        return [p for _, each in _trials_of(service, job) for p in undo_files(service, each, tell)]
    roll_back_unfinished(service.home, tell)
    operation = Operation(service.home, service.blobs, job.id, tell)
    with operation.locked():
        operation.roll_back()
        return operation.undo().changed


def undo_summary(job: Job, changed: list[Path]) -> str:
    if not changed:
        return f"There is nothing to undo for job {job.id}."
    names = format_list(list(map(os.path.relpath, changed)), _MOST_NAMED)
    return f"Put back as before job {job.id}: {names}."


def roll_back_unfinished(home: Home, tell: Tell) -> None:
    """Takes back every return whose process died, so that no job starts from half of one."""
    try:
        job_ids = os.listdir(locks_folder(home))  # noqa: PTH208
    except FileNotFoundError:
        return
    for job_id in job_ids:
        from jupyterlab_jobs.service_client.download.transaction import Operation

        operation = Operation(home, BlobStore(home.blobs), job_id, tell)
        cut_short = f"A change to the files of job {job_id} was cut short"
        try:
            with operation.locked(wait=False) as is_abandoned:
                if is_abandoned and operation.roll_back():
                    again = f"`jupyter jobs download-files {job_id}` brings back its files"
                    tell(f"{cut_short}, and is now rolled back. {again}.")
        except (OSError, JobsError) as error:
            tell(f"{cut_short}, and cannot be rolled back yet. {explained(error)}")


def folder_of(job: Job) -> Path:
    """The folder that it was submitted from, under the name that this has now."""

    if folder := find_folder(Path(job.folder), job.folder_id):
        return folder
    raise ConflictError(
        f"{job.folder} is gone. If it has moved, run this from inside it. Or make it again."
    )


def sweep_folder(sweep: Job) -> Path:
    return folder_of(sweep) / f"sweep-{sweep.id}"


def _trials_of(service: ServiceClient, sweep: Job) -> list[tuple[int, Job]]:
    rows = service.trials(sweep.id)[1]
    return [(row["number"], service.get(row["id"])) for row in rows if "id" in row]
