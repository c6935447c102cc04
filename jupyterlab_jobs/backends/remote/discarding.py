"""Remembers what deleted jobs left on a backend, until the backend has removed it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.backends.remote.wire import Remains
from jupyterlab_jobs.model.errors import JobsError, StorageError
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.storage.records import find_record, write_record

_BATCH = 200
_LONGEST_PAUSE = 900
_GIVEN_UP_SECONDS = 365 * 86400  # The backend is then taken to be gone for good.

log = logging.getLogger(__name__)

# Removes what it can, and returns the ids of the jobs that it is done with.
Erase = Callable[[list[Remains]], Awaitable[Collection[str]]]


class Notes:
    """A folder with a record for each deleted job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, remains: Remains) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(self._path(remains.job_id), remains, sync=True)

    def read(self) -> list[Remains]:
        found = []
        for path in self.folder.glob("*.remains"):
            with suppress(StorageError, FileNotFoundError):
                if time.time() - path.stat().st_mtime > _GIVEN_UP_SECONDS:
                    path.unlink()
                found.append(find_record(Remains, path))
        return list(filter(None, found))

    def remove(self, job_ids: Collection[str]) -> None:
        for job_id in job_ids:
            self._path(job_id).unlink(missing_ok=True)

    def _path(self, job_id: str) -> Path:
        return self.folder / f"{job_id}.remains"


class Discarder:
    """Works through one backend's notes, with longer and longer pauses while it cannot."""

    def __init__(self, folder: Path, erase: Erase) -> None:
        self._notes = Notes(folder)
        self._settings = JobFolder(folder).backend  # by which a later service finds the backend
        self._erase = erase
        self._task: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()
        self._tried = asyncio.Event()
        self._is_stuck = False

    async def add(self, remains: Remains, settings: BackendSettings, patience: float) -> None:
        """Waits for the first try, unless the last one has shown that it is of no use."""
        self._notes.add(remains)
        write_record(self._settings, settings, sync=True)
        self._tried.clear()
        self.resume()
        if patience and not self._is_stuck:
            self._is_stuck = not await _is_set_within(self._tried, patience)

    def resume(self) -> None:
        self._hurry.set()
        if (not self._task or self._task.done()) and self._settings.exists():
            self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        pause = 1
        while True:
            self._hurry.clear()
            is_done = await self._try()
            if self._hurry.is_set() and not self._is_stuck:  # There are new notes.
                continue
            self._hurry.clear()
            self._tried.set()
            if is_done:
                self._settings.unlink(missing_ok=True)
                return
            await _is_set_within(self._hurry, pause := min(pause * 2, _LONGEST_PAUSE))

    async def _try(self) -> bool:
        notes, done = await asyncio.to_thread(self._notes.read), list[str]()
        try:
            for at in range(0, len(notes), _BATCH):
                done += await self._erase(notes[at : at + _BATCH])
            self._is_stuck = False
        except Exception as error:
            self._is_stuck, is_a_bug = True, not isinstance(error, JobsError | OSError)
            log.warning("Deleted jobs' data is to be removed later: %s", error, exc_info=is_a_bug)
        self._notes.remove(done)
        return len(done) == len(notes)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
