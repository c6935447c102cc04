"""Watches the user's process: carries its output, and stops it on request or at its time limit."""

from __future__ import annotations

import fcntl
import json
import math
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.runner.cell import pipes
from jupyterlab_jobs.runner.contact import Contact, Stop
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.meter import Meter
from jupyterlab_jobs.runner.processes import ProcessTree
from jupyterlab_jobs.runner.reports import Reports
from jupyterlab_jobs.runner.silence import Silence

_READ_SIZE = 1 << 20
# A stopped cell may need far longer than the grace period to save its variables.
_SAVING_SECONDS = 900
_LINGER_SECONDS = 1.0
_ENGINE_SECONDS = 5.0  # for a container's engine to tidy up after the work in it is killed


class Program:
    """After `run`, the attributes say how it ended, and no process of the job is left."""

    def __init__(
        self,
        spec: JobSpec,
        journal: Journal,
        tree: ProcessTree,
        contact: Contact,
        meter: Meter,
        reports: Reports,
        silence: Silence,
    ) -> None:
        """The spec's time limit is what is left of the job's."""
        self._meter = meter
        self._reports = reports
        self._silence = silence
        self._channel: list[int] = []
        self._spec = spec
        self._journal = journal
        self._tree = tree
        self._contact = contact
        self._selector = selectors.DefaultSelector()
        self._pipes: dict[int, str] = {}
        self._unparsed = bytearray()
        self._times_out_at = self._kills_at = self._first_killed_at = math.inf
        self._cell_is_over = False
        self._process: subprocess.Popen[bytes]
        self.returncode: int | None = None
        self.stopped_for: Reason | None = None
        self.was_told_to_stop: Reason | None = None  # even if it had ended or was stopping by then
        self.report: dict[str, Any] | None = None  # a cell's last message

    def open_channel(self, scratch: Path, brief: dict[str, Any]) -> None:
        """For a cell's process, which finds it in `scratch`."""
        (scratch / pipes.BRIEF).write_text(json.dumps(brief))
        ends = self._channel
        for name in (pipes.MESSAGES, pipes.ANSWERS):
            os.mkfifo(scratch / name, 0o600)
            ends.append(os.open(scratch / name, os.O_RDWR))  # so that no side waits for the other
        _widen(ends[0])
        self._watch(ends[0], partial(self._on_message, *ends))

    def start(
        self,
        command: list[str],
        cwd: Path,
        env: Mapping[str, str],
        before: Callable[[], None] | None = None,
    ) -> None:
        self._process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=partial(_set_apart, before),  # noqa: PLW1509 - the runner has no threads
        )
        self._times_out_at = time.monotonic() + (self._spec.timeout or math.inf)
        self._silence.restart()
        self._watch(self._contact.signals, self._on_signals)
        streams = {events.STDOUT: self._process.stdout, events.STDERR: self._process.stderr}
        for stream, pipe in streams.items():
            assert pipe
            os.set_blocking(pipe.fileno(), False)
            _widen(pipe.fileno())
            self._pipes[pipe.fileno()] = stream
            self._watch(pipe.fileno(), partial(self._on_output, pipe.fileno()))

    def run(self) -> None:
        while self.returncode is None:
            self._step(math.inf)
        self._silence.end()
        if self.report and self.returncode == -signal.SIGKILL and not self.stopped_for:
            self._journal.warn(
                "Threads that the cell left running were ended with the job. Join them in the cell."
            )
        self._kills_at = min(self._kills_at, time.monotonic() + self._spec.grace)
        # Helpers, such as multiprocessing's, end by themselves in a moment.
        if not self.stopped_for and not self._wait_for_the_rest(time.monotonic() + _LINGER_SECONDS):
            self._journal.warn(
                "Processes that were left running are ended with the job. Wait for them in it."
            )
            self._tree.send(signal.SIGTERM)
        self._wait_for_the_rest(math.inf)
        if not self._tree.kill():
            self._journal.system("Some processes of the job are stuck and could not be ended.")
        while self._drain():
            pass
        self._journal.end_program_output()
        self._reports.take_the_rest()
        self._reap()
        self._silence.end()
        self._selector.close()
        for descriptor in self._channel:
            os.close(descriptor)

    def _wait_for_the_rest(self, deadline: float) -> bool:
        while self._tree.members():
            if time.monotonic() >= min(deadline, self._kills_at):
                return False
            self._step(0.1)  # Only our own children announce their end.
        return True

    def _watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def _step(self, at_most: float) -> None:
        due = min(self._times_out_at, self._kills_at, self._contact.due_at)
        due = min(due, self._meter.due_at, self._reports.due_at, self._silence.due_at)
        for key, _ in self._selector.select(max(0, min(at_most, due - time.monotonic()))):
            if key.fd in self._selector.get_map():
                key.data()
        moment = time.monotonic()
        if moment >= self._times_out_at:
            self._times_out_at = math.inf
            self._stop(Reason.TIMEOUT)
        if moment >= self._kills_at and self.returncode is None:
            self._first_killed_at = min(self._first_killed_at, moment)
            is_overdue = moment > self._first_killed_at + _ENGINE_SECONDS
            self._tree.send(signal.SIGKILL, everything=is_overdue)
            self._kills_at = moment + 0.1
        self._heed(self._contact.keep())
        self._meter.sample()
        if self._reports.take() and not self._cell_is_over:
            self._silence.restart()
        if self._silence.calls_for_a_stop() and not self._cell_is_over:
            self._stop(Reason.STALLED)

    def _stop(self, reason: Reason) -> None:
        if self.stopped_for or self.returncode is not None:
            return
        if self._cell_is_over:
            # The work is done. Let it be saved.
            self._kills_at = min(self._kills_at, time.monotonic() + _SAVING_SECONDS)
            return
        self.stopped_for = reason
        self._kills_at = time.monotonic() + self._spec.grace
        number = signal.Signals[self._spec.stop_signal]
        if not self._tree.send(number) and self._tree.has_engine:
            os.kill(self._process.pid, number)  # which passes it on
        self._tree.send(signal.SIGCONT)  # A suspended process would never see it.

    def _heed(self, stop: Stop | None) -> None:
        if not stop:
            return
        self.was_told_to_stop = stop.reason
        if stop.force and not self.report:
            self._cell_is_over = False
        self._stop(stop.reason)
        if stop.force:
            self._kills_at = time.monotonic()

    def _on_signals(self) -> None:
        stop = self._contact.read_signals()
        self._reap()
        self._heed(stop)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                self._meter.count(ended[2])
                if ended[0] == self._process.pid:
                    self.returncode = os.waitstatus_to_exitcode(ended[1])
                    self._process.returncode = self.returncode

    def _on_output(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _READ_SIZE)
        except BlockingIOError:
            return False
        if data:
            self._silence.restart()
            self._journal.program_output(self._pipes[descriptor], data)
        else:
            self._selector.unregister(descriptor)
            del self._pipes[descriptor]
        return bool(data)

    def _drain(self) -> bool:
        """One read takes all that a pipe can hold."""
        return any([self._on_output(descriptor) for descriptor in list(self._pipes)])  # noqa: C419

    def _on_message(self, messages: int, answers: int) -> None:
        """The cell waits for our answer, so what it printed before comes before, and no more."""
        self._unparsed += (data := os.read(messages, _READ_SIZE))
        if data.endswith(b"\n"):
            message, self._unparsed = json.loads(self._unparsed), bytearray()
            self._drain()
            self._handle(message)
            os.write(answers, b"\n")

    def _handle(self, message: dict[str, Any]) -> None:
        if message["type"] == "saving":
            self._cell_is_over = True
            self._times_out_at = math.inf
            self._silence.end()
            if self.stopped_for:
                self._kills_at = time.monotonic() + _SAVING_SECONDS
        elif message["type"] == "done":
            self.report = message
            # A thread that the cell left running would keep the process for ever.
            self._kills_at = time.monotonic() + self._spec.grace
        else:
            self._silence.restart()
            self._journal.rich(message)


def _set_apart(then: Callable[[], None] | None) -> None:
    """Its `kill 0` must not reach us. It stays in our session, by which PBS knows a job."""
    os.setpgid(0, 0)
    if then:
        then()


def _widen(pipe: int) -> None:
    with suppress(AttributeError, OSError):  # Linux only. Fewer wake-ups in a flood.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _READ_SIZE)
