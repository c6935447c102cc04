"""What the agent asks of a scheduler."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Annotated, ClassVar, Generic, TypeVar

from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.backends.remote.script import after_setup
from jupyterlab_jobs.backends.remote.settings import RemoteSettings
from jupyterlab_jobs.model.backends import Node
from jupyterlab_jobs.model.errors import InputError, UnreachableError
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.layout import Home, JobFolder
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds, one_of
from jupyterlab_jobs.model.units import format_duration

# The engine's limit leaves the runner time to set up, to stop the job itself, and to save.
_MARGIN_SECONDS = 600
_COMMAND_SECONDS = 100
# Inside a job of the scheduler, such as Jupyter's own, these would shape the new one.
_OF_ANOTHER_JOB = re.compile(r"SLURMD?_(?!CONF|CLUSTERS|JWT).*|PBS_(?!CONF|DEFAULT|SERVER|EXEC).*")


@dataclass(frozen=True, kw_only=True)
class ShellSettings(RemoteSettings):
    ssh: str | None = None
    ssh_config: AbsolutePath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ssh and (self.ssh.startswith("-") or len(self.ssh.split()) > 1):
            raise InputError(
                f"`ssh` takes a host or user@host, not {self.ssh!r}. Put options in ~/.ssh/config."
            )
        if self.ssh_config and not self.ssh:
            raise InputError("`ssh-config` has no use without `ssh`. Name the host too.")

    @property
    def place(self) -> tuple[str | None, ...]:
        return (self.type, self.ssh, self.dir)

    @property
    def builds_first(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class BatchSettings(ShellSettings):
    account: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    poll: Seconds = 30
    build_on: Annotated[str, one_of("login", "node")] = "login"

    @property
    def builds_first(self) -> bool:
        return self.build_on == "login"


class Phase(Enum):
    WAITING = "waiting"
    NEVER = "never"  # accepted, but it could never run
    RUNNING = "running"
    ENDED = "ended"


@dataclass(frozen=True)
class EngineState:
    phase: Phase
    message: str | None = None
    reason: Reason | None = None  # if it was the engine that ended the job
    position: int | None = None


S = TypeVar("S", bound=ShellSettings)


class Scheduler(ABC, Generic[S]):
    """Methods raise `InputError` for a refusal, and `UnreachableError` for a passing fault."""

    settings_class: ClassVar[type[ShellSettings]]
    title: ClassVar[str]
    scratch_variable: ClassVar[str | None] = None

    def __init__(self, settings: S, home: Home) -> None:
        self.settings = settings
        self.home = home

    @property
    @abstractmethod
    def pauses(self) -> tuple[float, float]:
        """The shortest and the longest time between two calls of `states`."""

    @abstractmethod
    def vet(self, request: Request) -> None: ...

    @abstractmethod
    def submit(self, folder: JobFolder, script: Path, request: Request) -> str:
        """Returns the engine's id for the job."""

    @abstractmethod
    def find(self, job_id: str) -> str | None:
        """The engine's id for a job whose submission was cut short, if it got through."""

    @abstractmethod
    def states(self, engine_ids: Collection[str]) -> dict[str, EngineState]:
        """Leaves out those that the engine has forgotten."""

    @abstractmethod
    def cancel(self, engine_id: str) -> None: ...

    @abstractmethod
    def nodes(self) -> list[Node]: ...

    def verdict_in(self, last_words: str) -> EngineState | None:
        """From what the engine printed into a job that it has since forgotten."""
        return None

    def call(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        path = shutil.which(program) or shutil.which(program, path=_path(*self.settings.setup))
        if not path:
            raise InputError(
                f"There is no {program} on {self.settings.ssh or 'this machine'}. Name the login "
                f"node of the {self.title} cluster as `ssh`, or put it on PATH in a `setup` line."
            )
        env = {k: v for k, v in os.environ.items() if not _OF_ANOTHER_JOB.fullmatch(k)}
        try:
            return subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_COMMAND_SECONDS,
                env=env,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"{self.title} does not answer {program}.") from None

    def ask(self, program: str, *arguments: str) -> str:
        done = self.call(program, *arguments)
        if done.returncode:
            raise UnreachableError(f"{self.title} does not answer: {complaint(done)}.")
        return done.stdout


def engine_name(job_id: str) -> str:
    return f"jobs-{job_id}"


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    lines = (done.stderr or done.stdout).partition("usage:")[0].strip().splitlines()
    return "; ".join(lines[:5]).rstrip(".") or f"exit code {done.returncode}"


def engine_limit(timeout: float, most: float | None, queue: str) -> float:
    if most and timeout > most:
        raise InputError(
            f"--timeout {format_duration(timeout)} is more than the {format_duration(most)} "
            f"that {queue} allows, so the job could never start."
        )
    return min(timeout + _MARGIN_SECONDS, most or float("inf"))


@cache
def _path(*setup: str) -> str:
    """As a login shell has it, which is where many sites add their scheduler."""
    command = after_setup(list(setup), ["printenv", "PATH"], login=True)
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    return done.stdout.strip().rpartition("\n")[2]
