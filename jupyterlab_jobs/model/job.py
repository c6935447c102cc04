"""A job's record: what became of a `JobSpec`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from enum import Enum

ID_PATTERN = re.compile(r"[a-z0-9]{10}")


class Status(str, Enum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def ended(self) -> bool:
        return self in (Status.COMPLETED, Status.FAILED, Status.STOPPED)


class Reason(str, Enum):
    RESOURCES = "resources"
    PARENT = "parent"
    TRANSFER = "transfer"
    BUILDING = "building"
    UNREACHABLE = "unreachable"
    NEEDS_SIGN_IN = "needs_sign_in"
    ERROR = "error"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    PREEMPTED = "preempted"
    LOST = "lost"
    SETUP_FAILED = "setup_failed"
    KILLED = "killed"


@dataclass(frozen=True)
class Resources:
    """None means that nothing was asked for, and nothing is limited."""

    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    disk: int | None = None

    def covers(self, wanted: Resources) -> bool:
        """In CPUs, memory and GPUs."""
        amounts = ((self.cpus, wanted.cpus), (self.memory, wanted.memory), (self.gpus, wanted.gpus))
        return all((has or 0) >= (needs or 0) for has, needs in amounts)


@dataclass(frozen=True)
class Instance:
    name: str
    backend: str
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    disk: int | None = None
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Grant:
    """Where a request would run, and what it would get there."""

    backend: str
    instance: str | None
    resources: Resources
    notices: list[str] = field(default_factory=list)
    shared_paths: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    is_remote: bool = False  # it sees none of this machine's files, packages or variables


@dataclass(frozen=True)
class Change:
    status: Status
    at: str


@dataclass(frozen=True)
class Outcome:
    """How a job ended. The runner writes it; the service copies it into the record."""

    status: Status
    finished_at: str
    reason: Reason | None = None
    message: str | None = None
    exit_code: int | None = None
    results: str | None = None
    results_held: bool = False  # they are still on the far side, and the message says why

    @classmethod
    def failed(cls, reason: Reason, message: str, exit_code: int | None = None) -> Outcome:
        return cls(Status.FAILED, now(), reason, message, exit_code)

    @classmethod
    def killed(cls, exit_code: int | None = None) -> Outcome:
        return cls(Status.STOPPED, now(), Reason.KILLED, "It was killed on request.", exit_code)


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    kind: str
    backend: str
    folder: str
    created_at: str
    desc: str = ""
    notebook: str | None = None
    status: Status = Status.QUEUED
    reason: Reason | None = None
    message: str | None = None
    exit_code: int | None = None
    instance: str | None = None
    resources: Resources = Resources()
    options: dict[str, str] = field(default_factory=dict)
    engine_id: str | None = None  # what the backend's own tools call it
    node: str | None = None
    gpu_ids: list[str] = field(default_factory=list)
    gpu_model: str | None = None
    notices: list[str] = field(default_factory=list)
    attempt: int = 1
    parent: str | None = None
    lineage: str = ""  # the first job in a chain of restarts, which share a checkpoint folder
    started_at: str | None = None
    finished_at: str | None = None
    history: list[Change] = field(default_factory=list)
    results: str | None = None
    results_held: bool = False
    # Derived when the job is served, so what a stored record says of them is never used.
    queue_position: int | None = None
    children: list[str] = field(default_factory=list)

    @property
    def duration(self) -> float | None:
        if not self.started_at:
            return None
        return max(0, timestamp(self.finished_at or now()) - timestamp(self.started_at))

    @property
    def restarted_as(self) -> str | None:
        """The job that took this one's place, if a restart is what stopped it."""
        return self.children[-1] if self.status is Status.STOPPED and self.children else None

    @property
    def is_delayed(self) -> bool:
        return self.reason is not None and not self.status.ended

    @property
    def is_out_of_sight(self) -> bool:
        """Its backend does not answer, so its status is the last that was seen."""
        return self.reason in (Reason.UNREACHABLE, Reason.NEEDS_SIGN_IN)

    @property
    def label(self) -> str:
        return f"{self.id} ({self.name})"

    @property
    def summary(self) -> str:
        """The status, and why, as a sentence."""
        place = f" (place {self.queue_position})" if self.queue_position else ""
        verb = "" if self.status in (Status.COMPLETED, Status.FAILED) else "is "
        start = f"Job {self.id} {verb}{self.status.value}{place}"
        return f"{start}: {self.message}" if self.message else f"{start}."


def new_id() -> str:
    """Starts with a letter, so that no tool reads it as a number. No look-alike characters."""
    letters = "abcdefghjkmnpqrstuvwxyz"
    first, *rest = os.urandom(10)
    return letters[first % 23] + "".join((letters + "23456789")[byte % 31] for byte in rest)


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
