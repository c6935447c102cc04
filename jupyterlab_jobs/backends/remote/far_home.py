"""The folder on the far side: its jobs come and go, and it does not grow for ever."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.backends.remote import holds
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.environments.cache import remove_unused
from jupyterlab_jobs.model.errors import InputError, JobsError, StorageError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import find_record, write_folder
from jupyterlab_jobs.util.disk import remove_tree

_SWEEP_SECONDS = 86400
_LONGEST_QUEUE_SECONDS = 7 * 86400  # after which a job that has not started is taken for dead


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
        remove_tree(folder.root)
        records = {folder.record: order.job, folder.spec: order.spec, folder.private: order.private}
        more = {folder.backend: settings, folder.launch: order.launch}
        write_folder(folder.root, {**records, **more}, home.drafts)


def discard_jobs(home: Home, deleted: list[Remains]) -> list[str]:
    """Remove all of these jobs that no other needs. Returns those of which nothing is left."""
    due = [r for r in deleted if not (r.may_be_live and _is_live(home.job(r.job_id)))]
    job_ids = [remains.job_id for remains in due]
    chunks = holds.held_by(home, job_ids).union(*(remains.chunks for remains in due))
    for remains in due:
        remove_tree(home.job(remains.job_id).root)
        if remains.lineage:
            remove_tree(home.checkpoints / remains.lineage)
    return job_ids if due and holds.release(home, job_ids, chunks) else []


def remove_job(home: Home, job_id: str, lineage: str) -> None:
    """All but files that the runner could not save: it removes `work` itself when it could."""
    folder = home.job(job_id)
    with suppress(OSError, StorageError):  # On a full disk, the folder must go all the more.
        holds.outlast_folder(home, job_id)
    for path in folder.root.iterdir() if folder.root.exists() else ():
        if path == folder.workers and any(path.glob("*/work")):
            continue
        if path.is_dir() and path != folder.work:
            remove_tree(path)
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
    with suppress(JobsError, OSError):  # With any doubt about what is held, nothing goes.
        for path in home.jobs.iterdir():
            with suppress(OSError):
                path.rmdir()
        if not any(home.jobs.iterdir()):  # A job that is queued or running may need any of them.
            remove_unused(home.root, now - keep)
        held = holds.held_by(home, (path.name for path in home.jobs.iterdir()))
        for path in home.blobs.glob("*/*"):
            chunk = path.with_suffix("")  # A voucher goes with its chunk.
            used = (chunk if chunk.exists() else path).stat().st_mtime
            if chunk.name not in held and now - used > keep:
                path.unlink()
        holds.expire(home, now - keep)


def _is_live(folder: JobFolder) -> bool:
    if folder.started.exists() or folder.outcome.exists() or not folder.launch.exists():
        return holds.is_beating(folder)
    return time.time() - folder.launch.stat().st_mtime < _LONGEST_QUEUE_SECONDS
