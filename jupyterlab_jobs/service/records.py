"""The job folders, which are the truth, and the index over them."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.returns import ReturnFolder
from jupyterlab_jobs.folders.checkpoints import (
    carry_over_results,
    spec_for_restart,
    without_secrets,
)
from jupyterlab_jobs.model.errors import InputError, NotFoundError, StorageError
from jupyterlab_jobs.model.job import ID_PATTERN, Job, timestamp
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import JobSpec, Kill, Private
from jupyterlab_jobs.service.damaged import MARK, stand_in
from jupyterlab_jobs.service.index import Filter, Index
from jupyterlab_jobs.service.usage import keep_in_ledger
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import read_record, write_folder, write_record
from jupyterlab_jobs.storage.reserve import with_reserve
from jupyterlab_jobs.util.disk import remove_tree


class JobRecords:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.index = Index(home.index)
        for leftover in home.drafts.iterdir():
            remove_tree(leftover)
        # A record is written before its row, so only live and unlisted jobs can be out of date.
        stored = set(os.listdir(home.jobs))  # noqa: PTH208 - there may be 100,000
        indexed = set(self.index.find(Filter()))
        self.index.remove(indexed - stored)
        doubtful = {*self.index.find(Filter(active=True)), *stored - indexed}
        doubtful.update(self.index.find(Filter(search=MARK)))  # It may have been mended.
        self.index.put(self.read_each(doubtful, damaged_too=True))

    async def create(
        self, job: Job, spec: JobSpec, private: Private, remote: BackendSettings | None
    ) -> None:
        folder = self._home.job(job.id)
        records = {folder.spec: spec, folder.private: private, folder.backend: remote}
        whole = {**records, folder.record: job}
        await asyncio.to_thread(write_folder, folder.root, whole, self._home.drafts)
        self.index.put([job])

    def replace_spec(self, job_id: str, spec: JobSpec, remote: BackendSettings | None) -> None:
        """Of a sweep, whose trials are to run elsewhere or otherwise."""
        folder = self._home.job(job_id)
        write_record(folder.spec, spec, sync=True)
        if remote:
            write_record(folder.backend, remote, sync=True)
        else:
            folder.backend.unlink(missing_ok=True)

    def carry_over(self, job: Job) -> None:
        """Give a restart, or an attempt that is queued again, the checkpoints of the last."""
        spec, store = self.spec(job.id), BlobStore(self._home.blobs)
        if job.results:
            new = carry_over_results(spec, store, job.results)
        elif job.parent and (parent := self.read(job.parent)):
            new = spec_for_restart(spec, parent, self.spec(parent.id), store)
            if job.is_remote and job.backend != parent.backend:
                new = without_secrets(new, store)
        else:
            return
        if new != spec:
            store.sync(filter(None, [new.carried]))
            write_record(self._home.job(job.id).spec, new, sync=True)

    def save(self, job: Job) -> None:
        if job.is_damaged:  # What is left of its record may still be mended.
            return

        def write() -> None:
            write_record(self._home.job(job.id).record, job, sync=True)
            self.index.put([job])

        with_reserve(self._home, write)

    def read(self, job_id: str) -> Job | None:
        """One damaged record must not harm the others, so something stands in for it."""
        if not ID_PATTERN.fullmatch(job_id):
            return None
        folder = self._home.job(job_id)
        try:
            job = read_record(Job, folder.record)
            for moment in filter(None, (job.created_at, job.started_at, job.finished_at)):
                timestamp(moment)
        except (StorageError, OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            with suppress(FileNotFoundError):
                return stand_in(folder, error)
            return None
        return job

    def read_all(self, ids: Iterable[str], *, damaged_too: bool = False) -> list[Job]:
        return list(self.read_each(ids, damaged_too=damaged_too))

    def read_each(self, ids: Iterable[str], *, damaged_too: bool = False) -> Iterator[Job]:
        jobs = map(self.read, ids)
        return (job for job in jobs if job and (damaged_too or not job.is_damaged))

    def spec(self, job_id: str) -> JobSpec:
        return read_record(JobSpec, self._home.job(job_id).spec)

    def private(self, job_id: str) -> Private:
        return read_record(Private, self._home.job(job_id).private)

    def mark_forced(self, job_id: str) -> None:
        write_record(self._home.job(job_id).stop, Kill(force=True), sync=True)

    def is_forced(self, job_id: str) -> bool:
        """Whether any kill so far was a forced one, which no later request may soften."""
        with suppress(StorageError, OSError):
            return read_record(Kill, self._home.job(job_id).stop).force
        return False

    def resolve(self, text: str) -> Job:
        """The job with this id, else the newest of this name, else the only id with this prefix."""
        if job := self.read(text):
            return job
        found = self.index.find(Filter(name=text), limit=1)
        if not found and text.isascii() and text.isalnum():
            found = self.index.starting_with(text, limit=5)
        if len(found) > 1:
            raise InputError(
                f"Several ids start with {text!r}: {', '.join(found)}. Type more of one."
            )
        if found and (job := self.read(found[0])):
            return job
        raise NotFoundError(f"No job has the id or name {text!r}. `jupyter jobs list` shows them.")

    def is_last_of_lineage(self, job: Job, backend: str | None = None) -> bool:
        return self.index.find(Filter(lineage=job.lineage, backend=backend), limit=2) == [job.id]

    async def delete(self, job: Job) -> None:
        is_counted = keep_in_ledger(self._home, job)
        doomed = [self._home.job(job.id).root.rename(self._draft())]
        if job.lineage and self.is_last_of_lineage(job):
            doomed.append(self._home.checkpoints / job.lineage)
        if not (returns := ReturnFolder(self._home, job.id)).is_unfinished:
            doomed.append(returns.root)
        self.index.remove([job.id])
        for folder in doomed:
            await asyncio.to_thread(remove_tree, folder)
        if not is_counted:  # A full disk has room now.
            keep_in_ledger(self._home, job)

    def _draft(self) -> Path:
        return self._home.drafts / os.urandom(8).hex()
