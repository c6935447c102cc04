"""Frees the disk of old jobs, and of the data and environments that no job needs."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import ConflictError, StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Status, timestamp
from jupyterlab_jobs.model.layout import Home, JobFolder
from jupyterlab_jobs.model.records import find_record, from_json, read_record
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.upkeep import Cleaned, Cleaning
from jupyterlab_jobs.service.desk import Desk
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.schedules import Stored
from jupyterlab_jobs.service.supervisor import Supervisor

_DAY = 86400
_RECENT_SECONDS = 3600  # A client stores a job's data before it submits the job.
_ENVIRONMENT_SECONDS = 30 * _DAY

log = logging.getLogger(__name__)


class Cleaner:
    def __init__(
        self,
        home: Home,
        records: JobRecords,
        supervisor: Supervisor,
        desk: Desk,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._home = home
        self._records = records
        self._supervisor = supervisor
        self._desk = desk
        self._clock = clock
        self._store = BlobStore(home.blobs)
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        """Once a day, however often the service starts. A new home's first is after a day."""
        stamp = self._home.service / "cleaned"
        while True:
            try:
                is_due = stamp.exists() and self._clock() - stamp.stat().st_mtime > _DAY
                if is_due or not stamp.exists():
                    stamp.touch()
                if is_due:
                    await self.clean(Cleaning())
            except Exception:
                log.exception("Could not clean up")
            await asyncio.sleep(_RECENT_SECONDS)

    async def clean(self, request: Cleaning) -> Cleaned:
        async with self._turn:
            retention = self._supervisor.backends.reload().retention
            age = retention if request.older_than is None else request.older_than
            ids = (
                self._records.index.find(Filter(active=False, sweep="")) if age is not None else []
            )
            doomed, spared = await asyncio.to_thread(self._choose, ids, age or 0, request)
            awaited = self._supervisor.awaited_ids()
            sweeps = (job for job in doomed if job.trials and not request.unpulled)
            spared += (unsaved := [job.id for job in sweeps if self._has_unsaved_trial(job)])
            doomed = [job for job in doomed if job.id not in awaited and job.id not in unsaved]
            occupied = await asyncio.to_thread(self._occupied)
            trials = (self._supervisor.sweeping.ids_of(job) for job in doomed if job.trials)
            all_ids = {job.id for job in doomed}.union(*trials)
            freed = await asyncio.to_thread(_size, *(self._home.job(each).root for each in all_ids))
            for job in [] if request.dry_run else doomed:
                with suppress(ConflictError, FileNotFoundError):  # It is awaited or gone by now.
                    await self._desk.delete(job)
            gone = all_ids if request.dry_run else set()
            since = self._recent_since()
            unneeded, recent = await asyncio.to_thread(self._sweep, gone, since, request.dry_run)
            if not (request.dry_run or self._supervisor.active_count):
                freed += await asyncio.to_thread(self._remove_environments)
            return Cleaned([job.id for job in doomed], spared, freed + unneeded, recent, occupied)

    def _choose(self, ids: list[str], age: float, request: Cleaning) -> tuple[list[Job], list[str]]:
        old = [
            job
            for job in self._records.read_each(ids)
            if self._clock() - timestamp(job.finished_at or job.created_at) >= age
            and (not request.statuses or job.status in request.statuses)
        ]
        spared = {job.id for job in old if not request.unpulled and self._is_unpulled(job)}
        return [job for job in old if job.id not in spared], sorted(spared)

    def _has_unsaved_trial(self, sweep: Job) -> bool:
        return any(self._home.job(i).work.exists() for i in self._supervisor.sweeping.ids_of(sweep))

    def _is_unpulled(self, job: Job) -> bool:
        if job.status is not Status.COMPLETED and self._home.job(job.id).work.exists():
            return True  # Its runner could not store these files, so they are the only copy.
        if job.trials:
            return bool(job.trials.completed) and not job.pulled
        if job.pulled or not job.results:
            return False
        try:
            return job.results_held or bool(
                from_json(Results, self._store.read_document(job.results)).refs
            )
        except StorageError:
            return True

    def _recent_since(self) -> float:
        """A runner here may store its results for hours before its exit record names them."""
        here = (job for job in self._supervisor.live_jobs() if not job.is_remote)
        starts = [timestamp(job.started_at) for job in here if job.started_at]
        return min([self._clock() - _RECENT_SECONDS, *starts])

    def _sweep(self, gone: set[str], since: float, dry_run: bool) -> tuple[int, int]:
        """The bytes that were freed, and those that were kept only for being recent."""
        freed = recent = 0
        try:
            held = self._store.names_needed_by(self._roots(gone))
        except StorageError as error:  # With any doubt about what is in use, nothing goes.
            log.warning("Stored data is not cleaned up: %s", error)
            return 0, 0
        for path in self._home.blobs.glob("*/*"):
            with suppress(FileNotFoundError):
                if path.name in held:
                    continue
                status = path.stat()
                if status.st_mtime >= since:
                    recent += status.st_size
                elif dry_run or _remove_unless_touched(path, status):
                    freed += status.st_size
        return freed, recent

    def _roots(self, gone: set[str]) -> Iterator[str]:
        for path in self._home.schedules.glob("*.json"):
            with suppress(FileNotFoundError):
                yield from read_record(Stored, path).spec.refs
        for folder in (JobFolder(p) for p in self._home.jobs.iterdir() if p.name not in gone):
            with suppress(FileNotFoundError):
                yield from read_record(JobSpec, folder.spec).refs
                for record in (
                    read_record(Job, folder.record),
                    find_record(Outcome, folder.outcome),
                ):
                    yield from filter(None, [record and record.results])

    def _remove_environments(self) -> int:
        from jupyterlab_jobs.environments.shelf import remove_unused

        before = _size(self._home.root / "environments")
        remove_unused(self._home.root, self._clock() - _ENVIRONMENT_SECONDS)
        return before - _size(self._home.root / "environments")

    def _occupied(self) -> dict[str, int]:
        kinds = ("jobs", "blobs", "checkpoints", "environments")
        return {kind: _size(self._home.root / kind) for kind in kinds}


def _remove_unless_touched(path: Path, seen: os.stat_result) -> bool:
    """Whoever reuses a chunk touches it. Once it is aside, they write it anew instead."""
    aside = path.rename(path.with_name(f".{path.name}.gone"))
    if aside.stat().st_mtime != seen.st_mtime:
        aside.rename(path)
        return False
    aside.unlink()
    return True


def _size(*folders: Path) -> int:
    total = 0
    for folder, _, names in (step for top in folders for step in os.walk(top)):
        for name in names:
            with suppress(OSError):
                total += os.lstat(f"{folder}/{name}").st_size
    return total
