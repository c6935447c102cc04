"""How a runner shows that it lives, and hears that its job is to stop."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple, Protocol

from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.spec import Kill
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.storage.layout import (
    FORCE_SIGNAL,
    HEARTBEAT_SECONDS,
    KILL_SIGNAL,
    STOP_CHECK_SECONDS,
    JobFolder,
)
from jupyterlab_jobs.storage.records import find_record
from jupyterlab_jobs.util.disk import exists_now

_OUTSIDE_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Stop(NamedTuple):
    reason: Reason
    force: bool = False


class Stops(Protocol):
    """Where a request to stop comes from: a descriptor to watch, and a look that is due."""

    signals: int

    @property
    def due_at(self) -> float: ...

    def keep(self) -> Stop | None: ...

    def read_signals(self) -> Stop | None: ...


class Contact:
    """`by_files` is for a folder that is watched from another machine, with no signal or bell."""

    def __init__(self, folder: JobFolder, journal: Journal, *, by_files: bool) -> None:
        self._folder = folder
        self._journal = journal
        self._beats_at = time.monotonic() + HEARTBEAT_SECONDS
        self._looks_at = time.monotonic() + STOP_CHECK_SECONDS if by_files else math.inf
        # The numbers of signals are read from this descriptor, as they arrive.
        self.signals, writer = os.pipe()
        os.set_blocking(self.signals, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, KILL_SIGNAL, FORCE_SIGNAL, *_OUTSIDE_STOPS):
            signal.signal(number, lambda *_: None)

    @property
    def due_at(self) -> float:
        """When `keep` next has something to do."""
        return min(self._beats_at, self._looks_at)

    def keep(self) -> Stop | None:
        moment = time.monotonic()
        if moment < self.due_at:
            return None
        if moment >= self._beats_at:
            self._beats_at = moment + HEARTBEAT_SECONDS
            self._beat()
        if moment >= self._looks_at:
            self._journal.sync()  # A network file system shows others only what was flushed.
            self._looks_at = time.monotonic() + STOP_CHECK_SECONDS
        with suppress(OSError):  # A shared file system's hiccup must not end the job.
            if exists_now(self._folder.stop) and (request := find_record(Kill, self._folder.stop)):
                return Stop(Reason.KILLED, request.force)
        return None

    def beat_from_now_on(self) -> None:
        """For the last step, which may be long. Until then a thread would make forking unsafe."""

        def beat() -> None:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self._beat()

        threading.Thread(target=beat, daemon=True).start()

    def _beat(self) -> None:
        with suppress(OSError):
            os.utime(self._folder.started)

    def read_signals(self) -> Stop | None:
        numbers = set(os.read(self.signals, 4096))
        if numbers & {KILL_SIGNAL, FORCE_SIGNAL}:
            return Stop(Reason.KILLED, FORCE_SIGNAL in numbers)
        return Stop(Reason.LOST) if numbers & set(_OUTSIDE_STOPS) else None
