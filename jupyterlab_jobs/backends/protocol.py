"""What the service asks of an engine. Records, lineage and policy stay outside it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Generic, Protocol, TypeVar

from jupyterlab_jobs.model.backends import Check, Node, SignIn
from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.errors import ConflictError, InputError, unknown
from jupyterlab_jobs.model.job import Instance, Job, Outcome, Reason, Resources, Status
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.storage.layout import Home, JobFolder, Started

S = TypeVar("S", bound=BackendSettings)
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Request:
    resources: Resources = field(default_factory=Resources)
    options: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None
    start_at: str | None = None
    depends_on: list[str] = field(default_factory=list)  # engine ids
    requeue: bool = False
    team: WorkerGroup | None = None
    brings_software: bool = False  # The job names its own image, Python or packages.
    instance: str | None = None  # its name, for an engine that has a catalogue
    variables: dict[str, str] = field(default_factory=dict)  # for the scheduler's commands

    @property
    def workers(self) -> int:
        return self.team.workers if self.team else 1

    def too_few(self, backend: str, fitting: int, needs: str) -> str:
        """Why a request does not fit, when only so many nodes have what a worker `needs`."""
        listing = "`jupyter jobs instances` shows them."
        if not fitting:
            return f"No node of {backend} has {needs}. {listing}"
        return (
            f"--workers {self.workers} needs as many nodes{f' with {needs}' if needs else ''}, "
            f"and {backend} has {fitting}. {listing}"
        )

    def check_options(self, backend: str, known: tuple[str, ...] = ()) -> None:
        if extra := self.options.keys() - known:
            raise InputError(f"{backend}: {unknown('--option', min(extra), known)}")


@dataclass(frozen=True)
class Observation:
    """A job as its engine sees it now."""

    status: Status
    reason: Reason | None = None
    message: str | None = None
    queue_position: int | None = None
    engine_id: str | None = None
    started: Started | None = None
    outcome: Outcome | None = None
    url: str | None = None  # of the engine's own page for the job
    instance: Instance | None = None  # the one that the engine gave it, if it had a choice

    @classmethod
    def under_way(cls, folder: JobFolder, started: Started | None) -> Observation:
        """Of a job that has left the queue and has not ended."""
        if folder.building.exists():
            return cls(Status.STARTING, Reason.BUILDING, "Its environment is being built.")
        if folder.awaiting_workers.exists():
            return cls(Status.STARTING, Reason.RESOURCES, "It waits for all its nodes to be ready.")
        if folder.stalled.exists():
            return cls(Status.RUNNING, Reason.STALLED, "It has fallen silent.", started=started)
        return cls(Status.RUNNING if started else Status.STARTING, started=started)


class Listener(Protocol):
    """How a backend that hears of changes spares the service from polling for them."""

    def status_changed(self) -> None: ...

    def output_grew(self, job_id: str) -> None: ...


class Backend(ABC, Generic[S]):
    """`launch`, `poll`, `cancel` and `release` must not wait for a network: all jobs would wait.

    The others may, and raise `UnreachableError` or `SignInError` if the engine does not answer.
    """

    settings_class: ClassVar[type[BackendSettings]]
    is_remote: ClassVar[bool] = True
    defers: ClassVar[bool] = False  # Its engine waits for a job's `start_at` and `depends_on`.
    requeues: ClassVar[bool] = False  # Its engine starts a preempted job again.
    runs_teams: ClassVar[bool] = False  # It gives a job several workers, or several processes.
    reaches_ports: ClassVar[bool] = False  # `connect` leads to where a job listens.
    relays_requests: ClassVar[bool] = False  # It fetches unsent files for a running job.
    falls_back: ClassVar[bool] = False  # Its engine tries a job's `fallbacks` when it has no room.
    attaches: ClassVar[tuple[str, ...]] = ()  # its options that a spec's `attached` may hold

    def __init__(self, settings: S, home: Home, listener: Listener) -> None:
        self.settings = settings
        self.home = home
        self.listener = listener

    @abstractmethod
    async def offer(self, request: Request, private: Private) -> Resources:
        """What a job that wants this would get. Raises `InputError` if it could never run."""

    @abstractmethod
    async def launch(self, job: Job) -> None:
        """Take charge of a job. Called again after a restart, and must not run the job twice."""

    @abstractmethod
    async def poll(self) -> dict[str, Observation]:
        """Every job in its charge, by id. One with an outcome has its output and results home."""

    @abstractmethod
    async def cancel(self, job_id: str, *, force: bool) -> None:
        """Start to stop a job. `poll` says when it has ended."""

    @abstractmethod
    async def release(self, job_id: str) -> None:
        """Forget a job whose outcome is recorded."""

    @abstractmethod
    async def nodes(self) -> list[Node]:
        """Its machines, and what is free on them."""

    @abstractmethod
    def check(self, private: Private) -> AsyncIterator[Check]:
        """The doctor's steps. A `JobsError` ends them, and is shown as the step that failed."""

    async def catalogue(self) -> list[Instance]:
        """Its own names for instances, if its settings say that it has any."""
        return []

    async def has_room(self, request: Request) -> bool:
        """False if it knows that the job would wait, so that the user's next choice is tried."""
        return True

    def reconfigure(self, settings: S) -> None:
        """Take edited settings, whose `place` is the same."""
        self.settings = settings

    def sign_in(self) -> SignIn:
        raise InputError(f"{self.settings.name} is not reached through SSH, so it has no sign-in.")

    @asynccontextmanager
    async def connect(self, job: Job) -> AsyncIterator[Streams]:
        """To the job's `address`. By default, straight from this machine."""
        host, _, port = (job.address or "").rpartition(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        try:
            yield reader, writer
        finally:
            writer.close()

    async def fetch_held(self, job: Job, private: Private) -> None:
        """Bring home the results of a job whose outcome says that they are held."""
        raise ConflictError(f"{self.settings.name} holds no results of job {job.id}.")

    async def discard(self, job: Job, *, checkpoints: bool) -> None:
        """Remove what the far side still keeps of a job that is being deleted."""

    def resume_discarding(self) -> None:
        """Go on, in the background, with what `discard` could not do at the time."""

    async def close(self) -> None:
        """The service is stopping. Jobs go on."""
