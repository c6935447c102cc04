"""Frees the disk of old jobs, and of the data and environments that no job needs."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.returns import ReturnFolder, returned_ids
from jupyterlab_jobs.model.errors import ConflictError, StorageError
from jupyterlab_jobs.model.job import Job, Reason, Status, timestamp
from jupyterlab_jobs.model.maintenance import GcRequest, GcResult
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.service.desk import Desk
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.supervisor import Supervisor
from jupyterlab_jobs.service.unused_data import LastUses, Swept, UnusedData
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json
from jupyterlab_jobs.util.disk import remove_tree

_DAY = 86400
_RECENT_SECONDS = 3600  # A client stores a job's data before it submits the job.
_ENVIRONMENT_SECONDS = _STRAY_SECONDS = 30 * _DAY
_PATIENCE_SECONDS = 2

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
        self._unused = UnusedData(home)
        self._turn = asyncio.Lock()
        self._last_uses: LastUses = {}  # Another job may still need these, and be deleted next.
        self._is_sweep_due = False
        self._sweeper: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Once a day, however often the service starts. A new home's first is after a day."""
        stamp = self._home.service / "cleaned"
        self._supervisor.backends.resume_discarding()
        while True:
            try:
                is_due = stamp.exists() and self._clock() - stamp.stat().st_mtime > _DAY
                if is_due or not stamp.exists():
                    stamp.touch()
                if is_due:
                    for doubt in (await self.clean(GcRequest())).doubts:
                        log.warning("Stored data is not cleaned up: %s", doubt)
                self._is_sweep_due = bool(self._last_uses)  # Some may have had to wait.
                await self._sweep_while_due()
            except Exception:
                log.exception("Could not clean up")
            await asyncio.sleep(_RECENT_SECONDS)

    async def delete(self, job: Job, *, force: bool) -> None:
        """With its data, which may hold secrets. In a large home that goes on after the reply."""
        uses = await asyncio.to_thread(self._unused.last_uses, self._desk.with_trials(job))
        await self._desk.delete(job, force=force)
        self._last_uses = _latest(self._last_uses, uses)
        self._is_sweep_due = self._is_sweep_due or bool(uses)
        if not self._sweeper or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep_while_due())
            await asyncio.wait([self._sweeper], timeout=_PATIENCE_SECONDS)

    async def clean(self, request: GcRequest) -> GcResult:
        async with self._turn:
            retention = self._supervisor.backends.reload().retention
            age = retention if request.older_than is None else request.older_than
            doomed, spared = ({}, []) if age is None else await self._choose(age, request)
            occupied = await asyncio.to_thread(self._occupied)
            jobs = [job for family in doomed.values() for job in family]
            freed = await asyncio.to_thread(_size, *(self._home.job(job.id).root for job in jobs))
            uses = _latest(self._last_uses, await asyncio.to_thread(self._unused.last_uses, jobs))
            if not request.dry_run:
                self._supervisor.backends.resume_discarding()
                await asyncio.to_thread(self._remove_stray_returns)
                for job, *_ in doomed.values():
                    with suppress(ConflictError, FileNotFoundError):  # It is awaited or gone now.
                        await self._desk.delete(job)
            gone = {job.id for job in jobs if request.dry_run}
            swept = await self._sweep(uses, gone, dry_run=request.dry_run)
            if not (request.dry_run or self._supervisor.active_count):
                freed += await asyncio.to_thread(self._remove_environments)
            freed += swept.freed
            return GcResult(list(doomed), spared, freed, swept.recent, occupied, swept.doubts)

    async def _choose(
        self, age: float, wanted: GcRequest
    ) -> tuple[dict[str, list[Job]], list[str]]:
        """The jobs that are to go, each with its trials, and those spared for their results."""
        ids = self._records.index.find(Filter(active=False, sweep=""))
        ended = await asyncio.to_thread(self._records.read_all, ids, damaged_too=True)
        awaited = self._supervisor.awaited_ids()
        families = [
            self._desk.with_trials(job)
            for job in ended
            if self._clock() - timestamp(job.finished_at or job.created_at) >= age
            and (not wanted.statuses or job.status in wanted.statuses)
            and job.id not in awaited
        ]

        def sort_out() -> tuple[dict[str, list[Job]], list[str]]:
            doomed, spared = {}, []
            for family in families:
                if not wanted.unpulled and any(self._is_needed(job, age) for job in family):
                    spared.append(family[0].id)
                else:
                    doomed[family[0].id] = family
            return doomed, sorted(spared)

        return await asyncio.to_thread(sort_out)

    def _is_needed(self, job: Job, age: float) -> bool:
        """It has the only copy of its results, or of files that it replaced here not long ago."""
        if job.status is not Status.COMPLETED and self._home.job(job.id).work.exists():
            return True  # Its runner could not store these files.
        try:
            returns = (folder := ReturnFolder(self._home, job.id)).read()
            if job.is_damaged or folder.is_unfinished or self._clock() - returns.last_kept_at < age:
                return True
            is_undone = returns.batches and not returns.in_effect
            if (job.pulled and not is_undone) or not job.results:
                return False
            return job.results_held or bool(
                from_json(Results, self._store.read_document(job.results)).refs
            )
        except StorageError:
            return True

    async def _sweep_while_due(self) -> None:
        while self._is_sweep_due:
            async with self._turn:
                self._is_sweep_due = False
                try:
                    await self._sweep(dict(self._last_uses))
                except Exception:
                    log.exception("Could not remove the data of deleted jobs")

    async def _sweep(
        self, uses: LastUses, gone: Collection[str] = (), *, dry_run: bool = False
    ) -> Swept:
        """A runner here may store its results for hours before its exit record names them."""
        live, recent = self._supervisor.live_jobs(), self._clock() - _RECENT_SECONDS
        starts = [timestamp(j.started_at) for j in live if j.started_at and not j.is_remote]
        starts += [recent for job in live if job.reason is Reason.TRANSFER]
        latest = min(starts, default=math.inf)

        def last_use(name: str) -> float:
            return min(latest, max(recent, uses.get(name, 0)))

        swept = await asyncio.to_thread(self._unused.sweep, last_use, gone, dry_run=dry_run)
        if not dry_run:
            remembered = _latest(self._last_uses, uses)
            self._last_uses = {name: at for name, at in remembered.items() if at > recent}
        return swept

    def _remove_stray_returns(self) -> None:
        """Those of jobs that another machine's service keeps, or that were deleted meanwhile."""
        for job_id in returned_ids(self._home):
            folder = ReturnFolder(self._home, job_id)
            is_stray = not self._home.job(job_id).root.exists()
            if is_stray and self._clock() - folder.root.stat().st_mtime > _STRAY_SECONDS:
                remove_tree(folder.root)

    def _remove_environments(self) -> int:
        from jupyterlab_jobs.environments.cache import remove_unused

        before = _size(self._home.root / "environments")
        remove_unused(self._home.root, self._clock() - _ENVIRONMENT_SECONDS)
        return before - _size(self._home.root / "environments")

    def _occupied(self) -> dict[str, int]:
        kinds = ("jobs", "blobs", "checkpoints", "environments")
        return {kind: _size(self._home.root / kind) for kind in kinds}


def _latest(ours: LastUses, theirs: LastUses) -> LastUses:
    return ours | {name: max(at, ours.get(name, 0)) for name, at in theirs.items()}


def _size(*folders: Path) -> int:
    total = 0
    for folder, _, names in (step for top in folders for step in os.walk(top)):
        for name in names:
            with suppress(OSError):
                total += os.lstat(f"{folder}/{name}").st_size
    return total
