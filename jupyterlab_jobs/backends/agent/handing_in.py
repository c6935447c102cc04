"""Gives a staged job to the scheduler, once, however often it is tried."""

from __future__ import annotations

import fcntl
import hashlib
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.backends.remote.endings import without_record
from jupyterlab_jobs.backends.remote.script import after_setup, our_command
from jupyterlab_jobs.backends.schedulers.base import Scheduler
from jupyterlab_jobs.model.errors import InputError, UnreachableError
from jupyterlab_jobs.model.job import Job, Outcome, Reason
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.storage.layout import JobFolder, Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record
from jupyterlab_jobs.util.disk import atomic_write, exists_now

BEAT_SECONDS = 3


@dataclass(frozen=True)
class _TurnedAway:
    at: float
    message: str


def heartbeat(folder: JobFolder) -> Path:
    """Touched while a process builds for the job, perhaps on another login node."""
    return folder.root / "preparing"


def engine_id(folder: JobFolder) -> str | None:
    try:
        return folder.accepted.read_text()
    except FileNotFoundError:
        return None


def refusal(job: Job, message: str) -> Outcome:
    """If the dependency was not the cause, the service learns that when it tries without."""
    return Outcome.failed(Reason.DEPENDENCY if job.depends_on else Reason.SETUP_FAILED, message)


def hand_in(scheduler: Scheduler[Any], folder: JobFolder) -> None:
    """Ends with the engine's id or an exit record, or else raises `UnreachableError`."""
    with (folder.root / "handing-in").open("w") as turn:
        # The agent of a link that has dropped may still be at it. Not every disk has locks.
        with suppress(OSError):
            fcntl.flock(turn, fcntl.LOCK_EX)
        if exists_now(folder.accepted):
            return
        job = read_record(Job, folder.record)
        with nullcontext() if folder.stop.exists() else _one_try_for_all(scheduler, job):
            _hand_in(scheduler, folder, job)


@contextmanager
def _one_try_for_all(scheduler: Scheduler[Any], job: Job) -> Iterator[None]:
    """Of jobs that meet the same passing refusal, such as a full queue, one asks in each pause."""
    kind = ascii((scheduler.settings.name, job.resources, job.options))
    path = scheduler.home.service / f"turned-away-{hashlib.sha256(kind.encode()).hexdigest()[:12]}"
    last = find_record(_TurnedAway, path)
    if last and 0 <= time.time() - last.at < scheduler.pauses[1]:
        raise UnreachableError(last.message)
    try:
        yield
    except UnreachableError as error:
        write_record(path, _TurnedAway(time.time(), str(error)), sync=True)
        raise
    path.unlink(missing_ok=True)


def _hand_in(scheduler: Scheduler[Any], folder: JobFolder, job: Job) -> None:
    spec = read_record(JobSpec, folder.spec)
    script = folder.root / "job.sh"
    try:
        # The script is written before the first try, so without it there has been none.
        found = scheduler.find(job.id) if script.exists() else None
        if not found and (folder.claim.exists() or folder.stop.exists()):
            write_record(folder.outcome, without_record(folder), sync=True)
            return
        if not found:
            _write_script(script, scheduler.settings.setup, folder)
            waits = (job.start_at, job.depends_on)
            request = Request(
                job.resources, job.options, spec.timeout, *waits, job.max_attempts > 1, job.team
            )
            launch = find_record(Launch, folder.launch)
            request = replace(request, variables=launch.env if launch else {})
            found = scheduler.submit(folder, script, request)
    except InputError as error:
        write_record(folder.outcome, refusal(job, str(error)), sync=True)
        return
    with atomic_write(folder.accepted, sync=True) as file:
        file.write(found.encode())


def build_and_hand_in(scheduler: Scheduler[Any], folder: JobFolder) -> None:
    """Build here, where there is a network and no allocation is being spent."""
    threading.Thread(target=_beat, args=[heartbeat(folder)], daemon=True).start()
    build = our_command("runner", "build", folder.root)
    command = after_setup(scheduler.settings.setup, build, login=True)
    if subprocess.run(command, check=False).returncode:
        write_record(folder.outcome, without_record(folder), sync=True)
    while not (engine_id(folder) or folder.outcome.exists()):
        try:
            hand_in(scheduler, folder)
        except UnreachableError as error:
            heartbeat(folder).write_text(str(error))
            time.sleep(scheduler.pauses[1])


def _beat(path: Path) -> None:
    while True:
        time.sleep(BEAT_SECONDS)
        with suppress(OSError):
            path.touch()


def _write_script(path: Path, setup: list[str], folder: JobFolder) -> None:
    command = after_setup(setup, our_command("runner", "run", folder.root), login=True)
    text = (
        "#!/bin/sh\n"
        f"cd {shlex.quote(str(folder.root))} || exit 1\n"
        f"exec {shlex.join(command)} </dev/null >>{folder.runner_log.name} 2>&1\n"
    )
    with atomic_write(path, sync=True, mode=0o700) as file:
        file.write(text.encode(errors="surrogateescape"))
