"""A backend that sees each job through in a task of its own, and outlasts a dropped link."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import logging
import os
import shutil
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from jupyterlab_jobs.backends.protocol import Backend, Listener, Observation, Request
from jupyterlab_jobs.backends.remote import journal
from jupyterlab_jobs.backends.remote.discarding import Discarder
from jupyterlab_jobs.backends.remote.settings import RemoteSettings
from jupyterlab_jobs.backends.remote.wire import Remains
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.choice import needs_uv
from jupyterlab_jobs.environments.install.uv_binary import uv_blob
from jupyterlab_jobs.folders.listing import put_listing
from jupyterlab_jobs.model.errors import (
    InputError,
    JobsError,
    SignInError,
    StorageError,
    UnreachableError,
    explained,
    is_disk_full,
)
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Resources, Status
from jupyterlab_jobs.model.spec import JobSpec, Kill, Private
from jupyterlab_jobs.model.text.units import format_size
from jupyterlab_jobs.storage.layout import Home, JobFolder, Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record

S = TypeVar("S", bound=RemoteSettings)
T = TypeVar("T")

_LONGEST_PAUSE = 30
_PROGRESS_FROM = 8 << 20
_TRACES = "traces.json"

log = logging.getLogger(__name__)


@dataclass
class Charge:
    job: Job
    folder: JobFolder
    spec: JobSpec
    seen: Observation
    stop: Kill | None = None
    task: asyncio.Task[None] = field(init=False)
    handing_over: asyncio.Future[None] | None = None

    @property
    def may_be_there(self) -> bool:
        return self.folder.launch.exists()


@dataclass(frozen=True)
class Cargo:
    """All that the far side gets of a job."""

    launch: Launch
    private: Private
    sizes: dict[str, int]  # of every chunk that it needs


@dataclass(frozen=True)
class _Traces:
    names: dict[str, list[str]]


class RemoteBackend(Backend[S]):
    discard_seconds: ClassVar[float] = 15  # for which a deletion waits for its data to go

    def __init__(self, settings: S, home: Home, listener: Listener) -> None:
        super().__init__(settings, home, listener)
        self.store = BlobStore(home.blobs)
        # The latest user's, since the service's own may name an agent or a ticket that is gone.
        self.environment: Mapping[str, str] = os.environ
        self._charges: dict[str, Charge] = {}
        self._try_again = asyncio.Event()
        self.key = hashlib.sha256(ascii(settings.place).encode()).hexdigest()[:12]
        self._reached = home.service / f"reached-{self.key}"
        name = hashlib.sha256(ascii((settings.name, settings.place)).encode()).hexdigest()[:12]
        self._discarder = Discarder(home.service / "discards" / name, self.erase)

    @abstractmethod
    async def vet(self, request: Request) -> None:
        """Raises `InputError` if the request could never run."""

    @abstractmethod
    async def see_through(self, charge: Charge) -> Outcome:
        """From wherever the job has got to, until its output and results are home.

        It is begun anew after any error and on a kill, so each of its steps must bear repeating.
        """

    @abstractmethod
    async def tidy(self, charge: Charge) -> None:
        """Remove what was staged for a job whose outcome is safe here."""

    async def erase(self, deleted: list[Remains]) -> Collection[str]:
        """Remove what deleted jobs left there, and return the ids of those that are done.

        For the others, and after an error, it is called again later.
        """
        return [remains.job_id for remains in deleted]

    def traces(self, folder: JobFolder) -> dict[str, list[str]]:
        """What `note_traces` was given for a job, over all its attempts."""
        return (find_record(_Traces, folder.root / _TRACES) or _Traces({})).names

    def note_traces(self, folder: JobFolder, **more: list[str]) -> None:
        """Remember the engine's names for what a job leaves there, which `erase` will need."""
        names = self.traces(folder)
        names |= {kind: sorted({*names.get(kind, ()), *more[kind]}) for kind in more}
        write_record(folder.root / _TRACES, _Traces(names))

    async def offer(self, request: Request, private: Private) -> Resources:
        self.use_environment_of(private)
        try:
            await self.vet(request)
        except UnreachableError as error:
            if isinstance(error, SignInError) or self._reached.exists():
                raise
            # More likely a slip in the configuration than an outage, so nothing waits for it.
            raise InputError(f"{error} See `jupyter jobs doctor {self.settings.name}`.") from None
        return request.resources

    async def launch(self, job: Job) -> None:
        folder = self.home.job(job.id)
        self.use_environment_of(read_record(Private, folder.private))
        charge = Charge(job, folder, read_record(JobSpec, folder.spec), Observation(job.status))
        charge.task = asyncio.create_task(self._carry(charge))
        self._charges[job.id] = charge

    async def poll(self) -> dict[str, Observation]:
        return {job_id: charge.seen for job_id, charge in self._charges.items()}

    async def cancel(self, job_id: str, *, force: bool) -> None:
        charge = self._charges[job_id]
        charge.stop = Kill(force or bool(charge.stop and charge.stop.force))
        if not charge.seen.outcome:
            charge.task.cancel()
            charge.task = asyncio.create_task(self._carry(charge))

    async def release(self, job_id: str) -> None:
        self._charges.pop(job_id).task.cancel()

    async def discard(self, job: Job, *, checkpoints: bool) -> None:
        folder, chunks, traces = self.home.job(job.id), set[str](), {}
        with suppress(StorageError, OSError):  # The far side has its own list.
            roots = [*read_record(JobSpec, folder.spec).refs, *filter(None, [job.results])]
            chunks = await asyncio.to_thread(self.store.names_needed_by, roots)
        with suppress(StorageError):
            traces = self.traces(folder)
        lineage = job.lineage if checkpoints else None
        remains = Remains(job.id, lineage, sorted(chunks), not job.status.ended, traces)
        patience = 0 if job.trial else self.discard_seconds  # A sweep's go together.
        try:
            await self._discarder.add(remains, self.settings, patience)
        except OSError:  # On a full disk nothing can be noted, and deleting is how room is made.
            with suppress(JobsError, OSError, asyncio.TimeoutError):
                await asyncio.wait_for(self.erase([remains]), _LONGEST_PAUSE)

    def resume_discarding(self) -> None:
        self._discarder.resume()

    async def close(self) -> None:
        self._discarder.close()
        for charge in self._charges.values():
            charge.task.cancel()

    def use_environment_of(self, private: Private) -> None:
        self.environment = private.environment or self.environment

    def answered(self) -> None:
        """The far side is there, so jobs that wait for it need wait no longer."""
        with suppress(OSError):
            self._reached.touch()
        self._try_again.set()
        self._try_again.clear()
        self.resume_discarding()

    async def hand_over(self, charge: Charge, submission: Awaitable[None]) -> None:
        """A kill waits for this, or it could find no job just before the far side starts one."""
        charge.handing_over = asyncio.ensure_future(submission)
        await asyncio.shield(charge.handing_over)

    def show(self, charge: Charge, seen: Observation) -> None:
        if seen != charge.seen:
            charge.seen = seen
            self.listener.status_changed()

    def mirror(self, charge: Charge, at: journal.Sizes, piece: journal.Piece) -> None:
        if piece.size:
            journal.append(charge.folder, at, piece)
            self.listener.output_grew(charge.job.id)

    def progress(self, charge: Charge, verb: str, total: int) -> Callable[[int], None]:
        """Returns a function that counts the bytes of a transfer, and shows them if it is long."""
        done = 0

        def add(size: int) -> None:
            nonlocal done
            if total >= _PROGRESS_FROM:
                done += size
                message = f"{verb}: {done * 100 // total // 5 * 5}% of {format_size(total)}."
                self.show(charge, replace(charge.seen, reason=Reason.TRANSFER, message=message))

        return add

    async def receive(
        self, charge: Charge, sizes: dict[str, int], get: Callable[[str], Awaitable[bytes]]
    ) -> None:
        """Bring home the missing chunks of results. If they do not fit, they wait there."""
        missing = await asyncio.to_thread(self.store.lacking, sizes)
        total = sum(map(sizes.__getitem__, missing))
        if total > shutil.disk_usage(self.home.blobs).free:
            raise OSError(errno.ENOSPC, f"{format_size(total)} do not fit in {self.home.root}")
        count = self.progress(charge, "Receiving results", total)

        async def fetch(ref: str) -> None:
            await asyncio.to_thread(store.put_as, ref, data := await get(ref))
            count(len(data))

        with self.store.all_or_nothing() as store:
            await each_at_once(fetch, missing)

    async def pack(self, charge: Charge, far_home: str, platform: str) -> Cargo:
        job, site = charge.job, self.settings.site
        if needs_uv(charge.spec, site):
            uv = await asyncio.to_thread(uv_blob, self.store, platform)
            site = replace(site, uv=uv)
        listing = await asyncio.to_thread(
            put_listing, self.store, charge.spec, can_ask=self.relays_requests
        )
        launch = Launch(
            job.id,
            job.attempt,
            far_home,
            job.lineage,
            env=self.settings.env,
            gpus=job.resources.gpus,
            cpus=job.resources.cpus,
            memory=job.resources.memory,
            site=site,
            is_remote=True,
            listing=listing,
            relays_requests=self.relays_requests,
            earlier=job.attempts,
            seconds_used=job.usage.seconds,
            log_sizes=list(journal.sizes(charge.folder)),
        )
        private = Private(None, read_record(Private, charge.folder.private).secrets)
        roots = [*charge.spec.refs, *launch.refs]
        sizes = await asyncio.to_thread(self.store.sizes, self.store.closure(roots))
        return Cargo(launch, private, sizes)

    async def _carry(self, charge: Charge) -> None:
        if charge.handing_over:
            with suppress(Exception):  # `see_through` finds out whether it got through.
                await asyncio.shield(charge.handing_over)
        pause = 0.5
        while not (outcome := find_record(Outcome, charge.folder.outcome)):
            began = asyncio.get_running_loop().time()
            try:
                await self._attempt(charge)
                continue
            except (JobsError, OSError) as error:
                self._show_trouble(charge, error)
            except Exception as error:
                log.exception("Could not follow job %s; trying again", charge.job.id)
                self._show_trouble(charge, error)
            if asyncio.get_running_loop().time() - began > 2 * _LONGEST_PAUSE:
                pause = 0.5
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._try_again.wait(), pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        if charge.may_be_there:
            with suppress(JobsError, OSError, asyncio.TimeoutError):
                await asyncio.wait_for(self.tidy(charge), _LONGEST_PAUSE)
        self.show(charge, replace(charge.seen, status=outcome.status, outcome=outcome))

    async def _attempt(self, charge: Charge) -> None:
        try:
            if charge.stop and not charge.may_be_there:
                outcome = Outcome.killed()
            else:
                outcome = await self.see_through(charge)
        except JobsError as error:
            if isinstance(error, UnreachableError) or charge.folder.accepted.exists():
                raise
            outcome = Outcome.failed(Reason.SETUP_FAILED, str(error))
        if outcome.results and not outcome.results_held:
            await asyncio.to_thread(self.store.sync, [outcome.results])
        await asyncio.to_thread(journal.sync, charge.folder)
        write_record(charge.folder.outcome, outcome, sync=True)

    def _show_trouble(self, charge: Charge, error: Exception) -> None:
        reason = Reason.NEEDS_SIGN_IN if isinstance(error, SignInError) else Reason.UNREACHABLE
        message = str(error) if isinstance(error, JobsError) else f"It cannot be followed: {error}."
        if is_disk_full(error):
            message = f"There is no room here for its output or results. {explained(error)}"
        if charge.folder.accepted.exists():
            message += " This does not stop the job."
        status = charge.seen.status if charge.seen.status is not Status.STOPPING else Status.RUNNING
        self.show(charge, Observation(status, reason, message))


async def each_at_once(work: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """A few at a time, so that a distant link is kept full and little is held in memory."""
    pending = iter(items)

    async def worker() -> None:
        for item in pending:
            await work(item)

    tasks = [asyncio.create_task(worker()) for _ in range(4)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
