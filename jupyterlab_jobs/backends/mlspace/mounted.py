"""The passage of a notebook that has the region's NFS: the job's folder is simply there."""

from __future__ import annotations

import asyncio
import io
import os
import shutil
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends.checks import folder_check
from jupyterlab_jobs.backends.mlspace import seats
from jupyterlab_jobs.backends.mlspace.brief import BRIEF, FAR_HOME, START
from jupyterlab_jobs.backends.mlspace.passage import Passage, Sight
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import far_home, holds, journal
from jupyterlab_jobs.backends.remote.base import Charge, each_at_once
from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.backends.remote.endings import stderr_tail
from jupyterlab_jobs.backends.remote.renaming import add_name
from jupyterlab_jobs.backends.remote.unflushed import FlushedReader
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of
from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.errors import InputError, StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Reason
from jupyterlab_jobs.model.spec import Kill
from jupyterlab_jobs.storage.layout import Home, JobFolder, Started
from jupyterlab_jobs.storage.records import find_record, write_record
from jupyterlab_jobs.util.disk import atomic_write, exists_now

# Not in `dir`: ML Space may or may not give a command to a shell, so its path must need no quotes.
_STARTS = f"{FAR_HOME}/.jupyterlab-jobs-starts"


class Mounted(Passage):
    longest_pause = 0.5
    hint = (
        f"If it lacks {START}, this machine's {FAR_HOME} is not that of the backend's `region`. "
        "Correct that, or set a `store`."
    )

    def check(self) -> Check:
        try:
            self.open()
        except InputError as error:
            return Check("Folder", passed=False, detail=str(error))
        return folder_check(self._home.root)

    async def send(
        self, charge: Charge, tag: str, order: Order, sizes: dict[str, int]
    ) -> dict[str, Any]:
        await asyncio.to_thread(self.open)
        ours, theirs = self._backend.store, BlobStore(self._home.blobs)

        def copy(ref: str) -> None:
            portable = digest_of(data := ours.read_chunk(ref), like=PORTABLE)
            if not add_name(theirs, ref, portable):
                theirs.receive(ref, data, portable)

        async def send(ref: str) -> None:
            await asyncio.to_thread(copy, ref)
            count(sizes[ref])

        try:
            missing = await asyncio.to_thread(holds.missing_for, self._home, order.job.id, sizes)
            count = self._backend.progress(charge, "Sending", sum(map(sizes.__getitem__, missing)))
            await each_at_once(send, missing)
            await asyncio.to_thread(self._lay_out, order, tag)
        except OSError as error:
            raise StorageError(f"It could not be put on the NFS: {error}.") from None
        return {"script": f"sh {_STARTS}/{tag}/{START}"}

    async def look(self, charge: Charge, tag: str, *, is_last: bool) -> Sight:
        folder, at = self._home.job(charge.job.id), journal.sizes(charge.folder)
        sight, piece = await asyncio.to_thread(self._glance, folder, at, charge.stop, is_last)
        self._backend.mirror(charge, at, piece)
        if piece.size:
            return Sight(sight.seen, has_news=True)
        if sight.outcome or is_last:
            said = await asyncio.to_thread(stderr_tail, folder)
            charge.folder.runner_log.write_text(said, errors="replace")
        try:
            if sight.outcome and sight.outcome.results:
                await self._fetch(charge, sight.outcome.results)
        except StorageError as error:
            message = f"It ended, but its results are lost. {error}"
            return replace(sight, outcome=Outcome.failed(Reason.LOST, message))
        return sight

    def tidy(self, job: Job, tag: str) -> None:
        self._readers.pop(job.id, None)
        self._remove_start(tag)
        far_home.remove_job(self._home, job.id, job.lineage)
        far_home.sweep(self._home, self._backend.settings.keep)

    def erase(self, deleted: list[Remains]) -> list[str]:
        self._check_mount()
        done = far_home.discard_jobs(self._home, deleted)
        for remains in (each for each in deleted if each.job_id in done):
            for tag in remains.traces.get("tags", ()):
                self._remove_start(tag)
        return done

    def _remove_start(self, tag: str) -> None:
        for folder in (self._here(_STARTS) / tag, seats.folder_of(self._home, tag)):
            shutil.rmtree(folder, ignore_errors=True)

    def _check_mount(self) -> None:
        if not exists_now(self._here(_STARTS)):
            raise StorageError(f"{self._here(FAR_HOME)} seems not to be mounted.")

    @cached_property
    def _readers(self) -> dict[str, FlushedReader]:
        return {}

    @property
    def _home(self) -> Home:
        return Home(self._here(self._backend.settings.far_dir))

    def _here(self, far: str) -> Path:
        """Other volumes are taken to be at the same path on both sides."""
        mount, path = self._backend.settings.nfs or FAR_HOME, Path(far)
        return mount / path.relative_to(FAR_HOME) if path.is_relative_to(FAR_HOME) else path

    def open(self) -> None:
        if not (mount := self._here(FAR_HOME)).is_dir():
            raise InputError(
                f"There is no {mount} on this machine. Outside ML Space, set the backend's `store` "
                "to an s3:// URL, or `nfs` to where the region's NFS is mounted."
            )
        try:
            self._home.create()
        except OSError as error:
            raise InputError(f"The backend's `dir` cannot be used: {error}.") from None

    def _lay_out(self, order: Order, tag: str) -> None:
        code = f"{self._backend.settings.far_dir}/code/{bundle().name}"
        if not (target := self._here(code)).exists():
            draft = self._home.drafts / os.urandom(8).hex()
            zipfile.ZipFile(io.BytesIO(bundle().data)).extractall(draft)
            target.parent.mkdir(exist_ok=True)
            with suppress(OSError):  # Another job was first.
                draft.rename(target)
            shutil.rmtree(draft, ignore_errors=True)
        far_home.create_job(self._home, order)
        (start := self._here(_STARTS) / tag).mkdir(parents=True, exist_ok=True)
        write_record(start / BRIEF, self._brief(order.job, tag), sync=True)
        with atomic_write(start / START, sync=True) as file:
            file.write(self._start_script(code))

    def _glance(
        self, folder: JobFolder, at: journal.Sizes, stop: Kill | None, is_last: bool
    ) -> tuple[Sight, journal.Piece]:
        """The outcome comes first, so that an ended job's output is whole."""
        if not exists_now(folder.launch):
            self._check_mount()
            lost = Outcome.failed(Reason.LOST, f"Its folder, {folder.root}, is gone.")
            return Sight(outcome=lost), journal.Piece()
        if stop and find_record(Kill, folder.stop) != stop:
            write_record(folder.stop, stop, sync=True)
        outcome = find_record(Outcome, folder.outcome)
        started = find_record(Started, folder.started)
        seen = Observation.under_way(folder, started) if started else None
        reader = self._readers.setdefault(folder.root.name, FlushedReader(folder))
        return Sight(seen, outcome), reader.read(at, has_ended=is_last or bool(outcome))

    async def _fetch(self, charge: Charge, results: str) -> None:
        theirs = BlobStore(self._home.blobs)
        sizes = await asyncio.to_thread(theirs.sizes, theirs.closure([results]))
        await self._backend.receive(
            charge, sizes, lambda ref: asyncio.to_thread(theirs.path(ref).read_bytes)
        )
