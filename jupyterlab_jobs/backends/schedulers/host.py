"""One machine with no scheduler: a queue of files, which goes on while the service is away.

A job is a file `ID.waiting`, then `ID.running`, which its processes keep locked and then remove.
If it went well it leaves `ID.completed`, for the jobs that are to come after it.
"""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from jupyterlab_jobs.backends.local.machine import (
    Machine,
    MachineSettings,
    least_used_first,
    limits,
)
from jupyterlab_jobs.backends.local.queue import Need
from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.backends.schedulers.base import (
    EngineState,
    Phase,
    Scheduler,
    ShellSettings,
    seconds_until,
)
from jupyterlab_jobs.model.backends import Node
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Reason, Resources, now
from jupyterlab_jobs.model.text.units import describe_resources
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import read_record, write_record

_DISPATCH_SECONDS = 0.25
# The entry goes only when what a dead runner left is gone too, and its GPU is free. The lock alone
# would not do: a daemon that a profile or a setup line has started inherits it.
_RUN_THEN_TIDY = """own=$1; sh "$0" && : >"${own%.*}.completed"
[ -e "$2" ] || [ ! -e "$3" ] || { shift 3; "$@"; }; rm "$own"
"""
_REMEMBERED_SECONDS = 7 * 86400


@dataclass(frozen=True, kw_only=True)
class HostSettings(ShellSettings, MachineSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.ssh:
            raise InputError("A host needs the key `ssh`. This machine is the backend `local`.")


@dataclass(frozen=True)
class _Entry:
    script: str
    resources: Resources
    need: Need
    queued_at: str
    start_at: str | None = None
    depends_on: list[str] = field(default_factory=list)
    gpu_ids: list[str] = field(default_factory=list)


class Host(Scheduler[HostSettings]):
    settings_class = HostSettings
    title = "The host"

    def __init__(self, settings: HostSettings, home: Home) -> None:
        super().__init__(settings, home)
        self._machine = Machine(settings)
        # Several hosts may share one home folder.
        self._queue = home.root / "queues" / socket.gethostname()
        self._queue.mkdir(parents=True, exist_ok=True)

    @property
    def pauses(self) -> tuple[float, float]:
        return 0.1, 1

    def vet(self, request: Request) -> None:
        request.check_options(self.settings.name)
        self._machine.check_team(request.team, request.resources.gpus)
        wanted = request.resources.times(request.workers)
        if (given := self._machine.at_most(wanted, {}, self.home.root)) != wanted:
            asks, has = describe_resources(wanted), describe_resources(given)
            short = [f"{asks[key]}, and it has {has[key]}" for key in asks if asks[key] != has[key]]
            raise InputError(
                f"The job could never run on {self.settings.name}: it asks for {'; '.join(short)}. "
                "Choose a smaller instance, or lower --cpus, --memory, --gpus, --disk or --workers."
            )

    def submit(self, folder: JobFolder, script: Path, request: Request) -> str:
        self.vet(request)
        need = self._machine.need(request.resources, {}, request.workers)
        waits = (request.start_at, request.depends_on)
        entry = _Entry(str(script), request.resources, need, now(), *waits)
        for path in self._queue.glob("*.completed"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _REMEMBERED_SECONDS:
                    path.unlink()
        write_record(self._queue / f"{folder.root.name}.waiting", entry)
        self.states([])
        return folder.root.name

    def find(self, job_id: str) -> str | None:
        return job_id if job_id in self.states([job_id]) else None

    def states(self, engine_ids: Collection[str]) -> dict[str, EngineState]:
        with self._turn():
            states = self._dispatch()
            if _any_waits(states) and not _is_locked(self._queue / "dispatcher"):
                waiting = next(self._queue.glob("*.waiting"))
                command = our_command(
                    "backends.agent", "dispatch", self.home.job(waiting.stem).root
                )
                _start_holding(self._queue / "dispatcher", command, {})
        for job_id in engine_ids:
            # One that is unknown here may be on another host with the same name in `ssh`.
            if job_id not in states and (self.home.job(job_id).root / self._queue.name).exists():
                states[job_id] = EngineState(Phase.ENDED)
        return states

    def cancel(self, engine_id: str) -> None:
        with self._turn():
            (self._queue / f"{engine_id}.waiting").unlink(missing_ok=True)
            mark = self.home.job(engine_id).root / self._queue.name
            if not mark.exists():
                mark.touch()
            elif _is_locked(running := self._queue / f"{engine_id}.running"):
                with suppress(ProcessLookupError, ValueError):
                    os.killpg(int(mark.read_text()), signal.SIGKILL)
                running.unlink(missing_ok=True)  # A daemon may hold the lock, and the id is free.

    def nodes(self) -> list[Node]:
        with self._turn():
            return [self._machine.node(entry.need for entry in self._running().values())]

    def dispatch_until_none_waits(self) -> None:
        while True:
            with self._turn():
                if not _any_waits(self._dispatch()):
                    (self._queue / "dispatcher").unlink()  # so that the next job starts another
                    return
            time.sleep(_DISPATCH_SECONDS)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with (self._queue / "turn").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _running(self) -> dict[str, _Entry]:
        found = {}
        for path in self._queue.glob("*.running"):
            with suppress(FileNotFoundError):  # It has just ended.
                if _is_locked(path):
                    found[path.stem] = read_record(_Entry, path)
                else:
                    path.unlink()
        return found

    def _dispatch(self) -> dict[str, EngineState]:
        room, running = self._machine.room(), self._running()
        for entry in running.values():
            room.take(entry.need, entry.gpu_ids)
        states, position = dict.fromkeys(running, EngineState(Phase.RUNNING)), 0
        waiting = {path: read_record(_Entry, path) for path in self._queue.glob("*.waiting")}
        for path, entry in sorted(waiting.items(), key=lambda item: item[1].queued_at):
            if held := self._held(entry, {*running, *(other.stem for other in waiting)}):
                states[path.stem] = held
                continue
            need = entry.need
            if need.gpus and not room.lacks(need):
                need = replace(need, usable_gpus=least_used_first(need.usable_gpus))
            if (verdict := room.consider(need)).waits_for:
                position += 1
                states[path.stem] = EngineState(Phase.WAITING, verdict.message, position=position)
            else:
                self._start(path, replace(entry, gpu_ids=verdict.gpu_ids))
                states[path.stem] = EngineState(Phase.RUNNING)
        return states

    def _held(self, entry: _Entry, live: set[str]) -> EngineState | None:
        ended = (self._queue / f"{i}.completed" for i in entry.depends_on if i not in live)
        if not all(map(Path.exists, ended)):
            return EngineState(Phase.NEVER, "The job before it did not complete.")
        if not live.isdisjoint(entry.depends_on):
            return EngineState(Phase.WAITING, "It waits for the job before it.", Reason.DEPENDENCY)
        if seconds_until(entry.start_at):
            return EngineState(Phase.WAITING, "It waits for its start time.", Reason.SCHEDULED)
        return None

    def _start(self, path: Path, entry: _Entry) -> None:
        folder, running = self.home.job(path.stem), path.with_suffix(".running")
        env = limits(entry.resources, entry.gpu_ids)  # First, since the driver may not answer.
        write_record(running, entry)
        path.unlink()
        recover = our_command("runner", "recover", folder.root)
        paths = map(str, (entry.script, running, folder.outcome, folder.claim))
        command = ["sh", "-c", _RUN_THEN_TIDY, *paths]
        pid = _start_holding(running, command + recover, env)
        with suppress(FileNotFoundError):  # The job was deleted as it waited.
            (folder.root / self._queue.name).write_text(str(pid))


def _any_waits(states: dict[str, EngineState]) -> bool:
    return any(state.phase is Phase.WAITING for state in states.values())


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _start_holding(path: Path, command: list[str], env: dict[str, str]) -> int:
    """Start a process that outlives us, and keeps `path` locked for as long as it lives."""
    with path.open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            command,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return process.pid
