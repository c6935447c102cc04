"""Waits for a job's pipes, and says when the job is to stop: on request, or at a limit."""

from __future__ import annotations

import math
import time

from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.runner.contact import Contact, Stop
from jupyterlab_jobs.runner.piping import Poller
from jupyterlab_jobs.runner.reports import Reports
from jupyterlab_jobs.runner.silence import Silence

# A stopped cell may need far longer than the grace period to save its variables.
SAVING_SECONDS = 900


class Watch:
    def __init__(
        self, timeout: float | None, contact: Contact, reports: Reports, silence: Silence
    ) -> None:
        """`timeout` is what is left of the job's."""
        self.poller = Poller()
        self.was_told_to_stop: Reason | None = None  # even if it had ended or was stopping by then
        self._timeout = timeout
        self._contact = contact
        self._reports = reports
        self._silence = silence
        self._times_out_at = math.inf
        self._is_at_work = False
        self._requests: list[Stop | None] = []
        self.poller.add(contact.signals, lambda: self._requests.append(contact.read_signals()))

    def begin(self) -> None:
        self._times_out_at = time.monotonic() + (self._timeout or math.inf)
        self._is_at_work = True
        self._silence.restart()

    def heard(self) -> None:
        if self._is_at_work:
            self._silence.restart()

    def work_is_over(self) -> None:
        """No limit cuts short the saving of what is done."""
        self._times_out_at, self._is_at_work = math.inf, False
        self._silence.end()

    def step(self, until: float) -> list[Stop]:
        due = (self._times_out_at, self._contact.due_at, self._reports.due_at, self._silence.due_at)
        self.poller.step(min(until, *due) - time.monotonic())
        stops = [stop for stop in (*self._requests, self._contact.keep()) if stop]
        self._requests.clear()
        if stops:
            self.was_told_to_stop = stops[-1].reason
        if time.monotonic() >= self._times_out_at:
            self._times_out_at = math.inf
            stops.append(Stop(Reason.TIMEOUT))
        if self._reports.take():
            self.heard()
        if self._silence.calls_for_a_stop():
            stops.append(Stop(Reason.STALLED))
        return stops

    def close(self) -> None:
        self.work_is_over()
        self._reports.take_the_rest()
        self.poller.close()
