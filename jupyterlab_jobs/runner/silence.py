"""Notices when a job has printed nothing for too long."""

from __future__ import annotations

import math
import time
from contextlib import suppress

from jupyterlab_jobs.model.spec import Stall
from jupyterlab_jobs.model.text.units import format_duration
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.storage.layout import NOTIFY_STATUS, JobFolder


class Silence:
    def __init__(self, stall: Stall | None, folder: JobFolder, journal: Journal) -> None:
        self._stall = stall
        self._mark = folder.stalled
        self._journal = journal
        self._is_marked = False
        self.due_at = math.inf

    def restart(self) -> None:
        """The job has begun, or has been heard."""
        if self._stall:
            self.end()
            self.due_at = time.monotonic() + self._stall.seconds

    def end(self) -> None:
        self.due_at = math.inf
        if self._is_marked:
            self._is_marked = False
            self._mark.unlink(missing_ok=True)
            self._journal.ring(NOTIFY_STATUS)

    def calls_for_a_stop(self) -> bool:
        if not self._stall or time.monotonic() < self.due_at:
            return False
        self.due_at = math.inf
        if self._stall.action != "notify":
            return True
        self._journal.warn(
            f"The job has printed nothing for {format_duration(self._stall.seconds)}."
        )
        self._is_marked = True
        with suppress(OSError):
            self._mark.touch()
        self._journal.ring(NOTIFY_STATUS)
        return False
