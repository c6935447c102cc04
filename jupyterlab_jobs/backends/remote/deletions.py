"""Remembers what deleted jobs left on a backend, until the backend has removed it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.backends.node.config import DeletedJob
from jupyterlab_jobs.model.errors import JobsError, StorageError
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.storage.records import find_record, write_record
from jupyterlab_jobs.util.retry import Backoff, wait_for_event

_BATCH = 200
_LONGEST_PAUSE = 900
_GIVE_UP_SECONDS = 365 * 86400  # The backend is then taken to be gone for good.

log = logging.getLogger(__name__)

# Removes what it can, and returns the ids of the jobs that it is done with.
Delete = Callable[[list[DeletedJob]], Awaitable[Collection[str]]]


class DeletedJobs:
    """A folder with a record for each deleted job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, job: DeletedJob) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(self._path(job.job_id), job, sync=True)

    def read(self) -> list[DeletedJob]:
        found = []
        for path in self.folder.glob("*.json"):
            with suppress(StorageError, FileNotFoundError):
                if time.time() - path.stat().st_mtime > _GIVE_UP_SECONDS:
                    path.unlink()
                found.append(find_record(DeletedJob, path))
        return list(filter(None, found))

    def remove(self, job_ids: Collection[str]) -> None:
        for job_id in job_ids:
            self._path(job_id).unlink(missing_ok=True)

    def _path(self, job_id: str) -> Path:
        return self.folder / f"{job_id}.json"


class DeletionQueue:
    """Works through one backend's deleted jobs, with longer and longer pauses while it cannot."""

    def __init__(self, folder: Path, delete: Delete) -> None:
        self._pending = DeletedJobs(folder / "jobs")
        self._settings = JobFolder(folder).backend  # by which a later service finds the backend
        self._delete = delete
        self._task: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()
        self._tried = asyncio.Event()
        self._is_stuck = False

    async def add(self, job: DeletedJob, settings: BackendSettings, seconds: float) -> None:
        """Queue a job, and wait up to `seconds` for the first try, unless the last one failed."""
        self._pending.add(job)
        write_record(self._settings, settings, sync=True)
        self._tried.clear()
        self.resume()
        if seconds and not self._is_stuck:
            self._is_stuck = not await wait_for_event(self._tried, seconds)

    def resume(self) -> None:
        self._hurry.set()
        if (not self._task or self._task.done()) and self._settings.exists():
            self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        backoff = Backoff(2, _LONGEST_PAUSE)
        while True:
            self._hurry.clear()
            is_done = await self._try()
            if self._hurry.is_set() and not self._is_stuck:  # More jobs were added.
                continue
            self._hurry.clear()
            self._tried.set()
            if is_done:
                self._settings.unlink(missing_ok=True)
                return
            await wait_for_event(self._hurry, next(backoff))

    async def _try(self) -> bool:
        pending, done = await asyncio.to_thread(self._pending.read), list[str]()
        try:
            for at in range(0, len(pending), _BATCH):
                done += await self._delete(pending[at : at + _BATCH])
            self._is_stuck = False
        except Exception as error:
            self._is_stuck, is_bug = True, not isinstance(error, JobsError | OSError)
            log.warning("Deleted jobs' data is to be removed later: %s", error, exc_info=is_bug)
        self._pending.remove(done)
        return len(done) == len(pending)
