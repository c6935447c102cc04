"""Submits a job's folder to the scheduler exactly once, however often that is tried.

This happens on the login node, so that a job whose environment is built there first reaches the
scheduler while the service is away. The scheduler's id is stored in the folder's `accepted`.
"""

from __future__ import annotations

import fcntl
import hashlib
import math
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends.node.config import CONFIG_FILE, Assignment, NodeConfig
from jupyterlab_jobs.backends.node.home import recover_outcome
from jupyterlab_jobs.backends.node.schedulers.base import Scheduler
from jupyterlab_jobs.backends.node.shell import after_setup, our_command
from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.environments.choice import needs_building
from jupyterlab_jobs.model.errors import InputError, UnreachableError
from jupyterlab_jobs.model.job import Job, Outcome, Reason
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.storage.layout import JobFolder, Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record
from jupyterlab_jobs.util.disk import atomic_write, exists_now

_HEARTBEAT_SECONDS = 3


@dataclass(frozen=True)
class _Rejection:
    """The scheduler's last temporary refusal of a kind of job."""

    at: float
    message: str


class SchedulerSubmission:
    """The agent's progress in submitting one job."""

    def __init__(self, scheduler: Scheduler[Any], folder: JobFolder) -> None:
        self.error: str | None = None  # why the scheduler does not take it for now
        self._scheduler = scheduler
        self._folder = folder
        self._engine_id = ""
        self._lock = threading.Lock()
        self._retry_at = -math.inf
        self._last_heartbeat = (0, -math.inf)  # the file's time, and when we first saw that

    def retry_now(self) -> None:
        self._retry_at = -math.inf

    def advance(self) -> str:
        """Take the next step, if one is due. Return the scheduler's id, or "" if it has none."""
        with self._lock:
            self._engine_id = self._engine_id or read_engine_id(self._folder)
            if self._engine_id or self._folder.outcome.exists() or self._is_building():
                return self._engine_id
            if time.monotonic() >= self._retry_at:
                self._submit()
            return read_engine_id(self._folder)

    def _submit(self) -> None:
        scheduler, folder, self.error = self._scheduler, self._folder, None
        if scheduler.settings.builds_first and not folder.stop.exists():
            spec, launch = read_record(JobSpec, folder.spec), read_record(Launch, folder.launch)
            if needs_building(spec, launch.site):
                self._start_builder()
                return
        try:
            submit_job(scheduler, folder)
        except UnreachableError as error:
            self.error = str(error)
            self._retry_at = time.monotonic() + scheduler.settings.poll_intervals[1]

    def _is_building(self) -> bool:
        with suppress(FileNotFoundError):
            path = _heartbeat(self._folder)
            self.error = path.read_text() or None
            if (changed_at := path.stat().st_mtime_ns) != self._last_heartbeat[0]:
                self._last_heartbeat = (changed_at, time.monotonic())
            # By our own clock, since the file server's may differ.
            return time.monotonic() - self._last_heartbeat[1] < 5 * _HEARTBEAT_SECONDS
        return False

    def _start_builder(self) -> None:
        _heartbeat(self._folder).write_text("")
        with self._folder.runner_log.open("ab") as log:
            builder = subprocess.Popen(
                our_command("backends.node.agent", "build", self._folder.root),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=builder.wait, daemon=True).start()


def read_engine_id(folder: JobFolder) -> str:
    try:
        return folder.accepted.read_text()
    except FileNotFoundError:
        return ""


def refusal_reason(job: Job) -> Reason:
    """Blame a dependency if there is one. The service then tries without, and learns the truth."""
    return Reason.DEPENDENCY if job.depends_on else Reason.SETUP_FAILED


def submit_job(scheduler: Scheduler[Any], folder: JobFolder) -> None:
    """Leave the scheduler's id or an exit record in the folder, or raise `UnreachableError`."""
    with (folder.root / "handing-in").open("w") as lock:  # Earlier releases lock this name too.
        # The agent of a session that has dropped may still be at it. Not every disk has locks.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if exists_now(folder.accepted):
            return
        job = read_record(Job, folder.record)
        with nullcontext() if folder.stop.exists() else _throttled(scheduler, job):
            _find_or_submit(scheduler, folder, job)


def build_and_submit(scheduler: Scheduler[Any], folder: JobFolder) -> None:
    """Build the environment here, where there is a network and no allocation is being spent."""
    threading.Thread(target=_keep_touching, args=[_heartbeat(folder)], daemon=True).start()
    build = our_command("runner", "build", folder.root)
    command = after_setup(scheduler.settings.setup, build, login=True)
    if subprocess.run(command, check=False).returncode:
        write_record(folder.outcome, recover_outcome(folder), sync=True)
    while not (read_engine_id(folder) or folder.outcome.exists()):
        try:
            submit_job(scheduler, folder)
        except UnreachableError as error:
            _heartbeat(folder).write_text(str(error))
            time.sleep(scheduler.settings.poll_intervals[1])


@contextmanager
def _throttled(scheduler: Scheduler[Any], job: Job) -> Iterator[None]:
    """Let only one of the jobs that meet the same refusal, such as a full queue, try per pause."""
    kind = ascii((scheduler.settings.name, job.resources, job.options))
    path = scheduler.home.service / f"rejected-{hashlib.sha256(kind.encode()).hexdigest()[:12]}"
    last = find_record(_Rejection, path)
    if last and 0 <= time.time() - last.at < scheduler.settings.poll_intervals[1]:
        raise UnreachableError(last.message)
    try:
        yield
    except UnreachableError as error:
        write_record(path, _Rejection(time.time(), str(error)), sync=True)
        raise
    path.unlink(missing_ok=True)


def _find_or_submit(scheduler: Scheduler[Any], folder: JobFolder, job: Job) -> None:
    script = batch_script(folder)
    try:
        # The script is written before the first try, so without it there has been none.
        engine_id = scheduler.find(job.id) if script.exists() else None
        if not engine_id and (folder.claim.exists() or folder.stop.exists()):
            write_record(folder.outcome, recover_outcome(folder), sync=True)
            return
        if not engine_id:
            _write_script(scheduler, folder)
            engine_id = scheduler.submit(folder, script, _request(folder, job))
    except InputError as error:
        write_record(folder.outcome, Outcome.failed(refusal_reason(job), str(error)), sync=True)
        return
    with atomic_write(folder.accepted, sync=True) as file:
        file.write(engine_id.encode())


def _request(folder: JobFolder, job: Job) -> Request:
    launch = find_record(Launch, folder.launch)
    return Request(
        job.resources,
        job.options,
        read_record(JobSpec, folder.spec).timeout,
        job.start_at,
        job.depends_on,
        requeue=job.max_attempts > 1,
        team=job.team,
        variables=launch.env if launch else {},
    )


def batch_script(folder: JobFolder) -> Path:
    return folder.root / "job.sh"


def _write_script(scheduler: Scheduler[Any], folder: JobFolder) -> None:
    """The `setup` lines come before the node program, since they may load its Python."""
    settings, config_path = scheduler.settings, folder.root / CONFIG_FILE
    job = Assignment(folder.root.name)
    config = NodeConfig(str(scheduler.home.root), settings.keep, first_job=job, in_process=True)
    write_record(config_path, config, sync=True)
    command = after_setup(
        settings.setup, our_command("backends.node.program", config_path), login=True
    )
    text = (
        "#!/bin/sh\n"
        f"cd {shlex.quote(str(folder.root))} || exit 1\n"
        f"exec {shlex.join(command)} </dev/null >>{folder.runner_log.name} 2>&1\n"
    )
    with atomic_write(batch_script(folder), sync=True, mode=0o700) as file:
        file.write(text.encode(errors="surrogateescape"))


def _heartbeat(folder: JobFolder) -> Path:
    """Return the file that a builder, perhaps on another login node, touches while it lives."""
    return folder.root / "preparing"


def _keep_touching(path: Path) -> None:
    while True:
        time.sleep(_HEARTBEAT_SECONDS)
        with suppress(OSError):
            path.touch()
