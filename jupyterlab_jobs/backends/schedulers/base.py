"""What the agent asks of a scheduler."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Annotated, ClassVar, Generic, TypeVar

from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.backends.remote.settings import RemoteSettings
from jupyterlab_jobs.backends.schedulers.login import (
    COMMAND_SECONDS,
    Login,
    LoginShell,
    run_after_setup,
)
from jupyterlab_jobs.environments.launchers import check_script
from jupyterlab_jobs.model.backends import Node
from jupyterlab_jobs.model.errors import InputError, UnreachableError
from jupyterlab_jobs.model.job import Job, Reason, timestamp
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds, one_of
from jupyterlab_jobs.model.text.units import format_duration
from jupyterlab_jobs.storage.layout import Home, JobFolder

# The engine's limit leaves the runner time to set up, to stop the job itself, and to save.
_MARGIN_SECONDS = 600
# Inside a job of the scheduler, such as Jupyter's own, the first two would shape the new one.
# The next are a user's defaults for reading, which could hide a job from us. The last would make
# sbatch wait, start many jobs, or divert the log.
_MISLEADING = re.compile(
    r"SLURMD?_(?!CONF|CLUSTERS|JWT).*|PBS_(?!CONF|DEFAULT|SERVER|EXEC).*"
    r"|S(QUEUE|CANCEL|INFO|ACCT)_.*|SBATCH_(WAIT|ARRAY_INX|ERROR)"
)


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
    reason: Reason | None = None  # why it waits, or why the engine ended it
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
        self._shell = LoginShell(settings.setup, is_submitters_machine=not settings.ssh)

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

    def starters(self, folder: JobFolder, job: Job) -> list[list[str]]:
        """For a job of several workers. With none, they share the node."""
        return []

    def vet_launcher(self, request: Request) -> None:
        """The login node is taken to have what the others have."""
        settings = self.settings
        if not request.team or request.brings_software or settings.image or settings.conda_env:
            return
        python = settings.python if (settings.python or "").startswith("/") else None
        if script := check_script(request.team.launcher, python):
            is_there, said = run_after_setup(settings.setup, ["sh", "-c", script])
            if not is_there:
                raise InputError(f"--launcher {request.team.launcher} on {settings.name}: {said}")

    def verdict_in(self, stderr_tail: str) -> EngineState | None:
        """From what the engine printed into a job that it has since forgotten."""
        return None

    def login_for(self, request: Request) -> Login:
        return self._shell.for_submitting(request.variables | self.settings.env)

    def call(
        self, program: str, *arguments: str, request: Request | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs it as the user's own shell would. `request` is the job that it submits."""
        login = self.login_for(request) if request else self._shell.for_asking()
        if not (path := shutil.which(program, path=login.variables.get("PATH"))):
            raise InputError(
                f"{self.title}'s commands could not be looked for: {login.failure}"
                if login.failure
                else f"There is no {program} on {self.settings.ssh or 'this machine'}. Name the "
                f"login node of the {self.title} cluster as `ssh`, or put it on PATH in a `setup` "
                "line."
            )
        env = {k: v for k, v in login.variables.items() if not _MISLEADING.fullmatch(k)}
        try:
            return subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=COMMAND_SECONDS,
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


def join_command(folder: JobFolder, index: int) -> list[str]:
    return our_command("runner", "join", folder.rendezvous, str(index))


def engine_name(job_id: str) -> str:
    return f"jobs-{job_id}"


def seconds_until(start_at: str | None) -> int:
    return max(0, math.ceil(timestamp(start_at) - time.time())) if start_at else 0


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
