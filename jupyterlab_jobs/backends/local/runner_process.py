"""One job's runner, as the service sees it from outside.

The runner holds a named pipe open, its doorbell, from the moment it is spawned. So a restarted
service can tell whether it lives, a reused process id misleads nobody, and on Linux its end is
heard at once.
"""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress

from jupyterlab_jobs.backends.local.starter import PLAIN, Starter, Warmth
from jupyterlab_jobs.backends.protocol import Listener
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.spec import Kill
from jupyterlab_jobs.storage.layout import (
    FORCE_SIGNAL,
    KILL_SIGNAL,
    NOTIFY_OUTPUT,
    NOTIFY_STATUS,
    STALE_SECONDS,
    JobFolder,
    Launch,
    Started,
)
from jupyterlab_jobs.storage.records import find_record, write_record
from jupyterlab_jobs.util.host import host_id


class RunnerProcess:
    def __init__(self, folder: JobFolder, launch: Launch, listener: Listener) -> None:
        self.launch = launch
        self._folder = folder
        self._listener = listener
        self._doorbell: int | None = None
        self._is_ours = False  # This service started it.
        self._started: Started | None = None
        self._has_news = False

    def spawn(self, starter: Starter, verb: str, warmth: Warmth = PLAIN) -> None:
        self._folder.notify_pipe.unlink(missing_ok=True)
        os.mkfifo(self._folder.notify_pipe, 0o600)
        held = os.open(self._folder.notify_pipe, os.O_RDWR | os.O_NONBLOCK)
        try:
            with self._folder.runner_log.open("ab") as log:
                starter.start(verb, self._folder, warmth, [held, log.fileno()])
            self._is_ours = True
            self.listen()
        finally:
            os.close(held)

    def recover(self, starter: Starter) -> None:
        """Start another in place of one that died without a record."""
        self._folder.recovering.touch()
        self.spawn(starter, "recover")

    def listen(self) -> None:
        with suppress(FileNotFoundError):
            self._doorbell = os.open(self._folder.notify_pipe, os.O_RDONLY | os.O_NONBLOCK)
            asyncio.get_running_loop().add_reader(self._doorbell, self._answer)

    def is_alive(self) -> bool:
        while self._doorbell is not None and self._answer():
            pass
        if self._doorbell is not None:
            return True
        if self._is_ours or self.launch.host == host_id():
            return False
        # It was started from another host that shares this home, where a pipe does not reach.
        self._listener.output_grew(self.launch.job_id)
        sign = self._folder.started if self._folder.started.exists() else self._folder.launch
        return time.time() - sign.stat().st_mtime < STALE_SECONDS

    def started(self) -> Started | None:
        with suppress(StorageError):  # not yet on disk when the power failed
            if self._has_news or not self._started or self._doorbell is None:
                self._has_news = False
                self._started = find_record(Started, self._folder.started)
        return self._started

    def stop(self, *, force: bool) -> None:
        """A signal asks at once. The file asks a runner that is starting, or on another host."""
        try:
            write_record(self._folder.stop, Kill(force))
        finally:  # even if the job has filled the disk
            started = self.started() if self.is_alive() and self._doorbell is not None else None
            if started and not self._folder.recovering.exists():
                with suppress(ProcessLookupError):
                    os.kill(started.pid, FORCE_SIGNAL if force else KILL_SIGNAL)

    def _answer(self) -> bool:
        assert self._doorbell is not None
        try:
            rings = os.read(self._doorbell, 1 << 16)
        except BlockingIOError:
            return False
        if NOTIFY_OUTPUT in rings:
            self._listener.output_grew(self.launch.job_id)
        if NOTIFY_STATUS in rings or not rings:
            self._has_news = True
            self._listener.status_changed()
        if not rings:
            asyncio.get_running_loop().remove_reader(self._doorbell)
            os.close(self._doorbell)
            self._doorbell = None
        return len(rings) == 1 << 16
