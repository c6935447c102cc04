"""The folder on the far side: its jobs come and go, and it does not grow for ever."""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.backends.remote.wire import Order
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.shelf import remove_unused
from jupyterlab_jobs.model.errors import InputError, JobsError
from jupyterlab_jobs.model.job import Job, Outcome
from jupyterlab_jobs.model.layout import Home, JobFolder, Launch
from jupyterlab_jobs.model.records import find_record, write_folder
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import JobSpec

_SWEEP_SECONDS = 86400


def variables_in(folder: str) -> list[str]:
    return re.findall(r"\$\{?([A-Za-z_]\w*)", folder, re.ASCII)


def unset_variable(name: str) -> str:
    return f"Its `dir` names ${name}, which is not set there. Write the path out."


def open_home(folder: str) -> Home:
    """A relative folder is in the account's home."""
    for name in variables_in(folder):
        if not os.environ.get(name):
            raise InputError(unset_variable(name))
    home = Home((Path.home() / Path(os.path.expandvars(folder)).expanduser()).resolve())
    home.create()
    return home


def create_job(home: Home, order: Order, settings: BackendSettings | None = None) -> None:
    """Once for each time that the service queues the job."""
    folder = home.job(order.job.id)
    there = find_record(Job, folder.record) if folder.launch.exists() else None
    if not there or (there.attempt, there.depends_on) != (order.job.attempt, order.job.depends_on):
        shutil.rmtree(folder.root, ignore_errors=True)
        records = {folder.record: order.job, folder.spec: order.spec, folder.private: order.private}
        more = {folder.backend: settings, folder.launch: order.launch}
        write_folder(folder.root, {**records, **more}, home.drafts)


def discard_job(home: Home, job_id: str, lineage: str | None) -> None:
    shutil.rmtree(home.job(job_id).root, ignore_errors=True)
    if lineage:
        shutil.rmtree(home.checkpoints / lineage, ignore_errors=True)


def remove_job(home: Home, job_id: str, lineage: str) -> None:
    """All but files that the runner could not save: it removes `work` itself when it could."""
    folder = home.job(job_id)
    for path in folder.root.iterdir() if folder.root.exists() else ():
        if path == folder.workers and any(path.glob("*/work")):
            continue
        if path.is_dir() and path != folder.work:
            shutil.rmtree(path, ignore_errors=True)
        elif path != folder.work:
            with suppress(OSError):  # NFS keeps a file that is still open, under another name.
                path.unlink()
    for path in (folder.root, home.checkpoints / lineage):
        with suppress(OSError):
            path.rmdir()


def sweep(home: Home, keep: float) -> None:
    """Once a day, remove what no job holds and none has used for `keep` seconds."""
    stamp, now = home.service / "swept", time.time()
    if stamp.exists() and now - stamp.stat().st_mtime < _SWEEP_SECONDS:
        return
    stamp.touch()
    store = BlobStore(home.blobs)
    with suppress(JobsError, OSError):  # With any doubt about what is held, nothing goes.
        if not any(home.jobs.iterdir()):  # A job that is queued or running may need any of them.
            remove_unused(home.root, now - keep)
        roots = [ref for path in home.jobs.iterdir() for ref in _held_by(JobFolder(path))]
        held = store.names_needed_by(roots)
        for path in home.blobs.glob("*/*"):
            chunk = path.with_suffix("")  # A voucher goes with its chunk.
            used = (chunk if chunk.exists() else path).stat().st_mtime
            if chunk.name not in held and now - used > keep:
                path.unlink()


def _held_by(folder: JobFolder) -> list[str]:
    spec, launch = find_record(JobSpec, folder.spec), find_record(Launch, folder.launch)
    if not (spec and launch):
        with suppress(OSError):
            folder.root.rmdir()
        return []
    outcome = find_record(Outcome, folder.outcome)
    return [ref for ref in (*spec.refs, launch.site.uv, outcome and outcome.results) if ref]
