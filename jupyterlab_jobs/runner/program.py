"""Watches the user's process: carries its output, and stops it on request or at its time limit."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.runner.contact import Stop
from jupyterlab_jobs.runner.forking import Forked, dismiss, start_forked
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.meter import Meter
from jupyterlab_jobs.runner.outcomes import Ending
from jupyterlab_jobs.runner.piping import CellLine, Streams
from jupyterlab_jobs.runner.processes import ProcessTree, out_of_memory_kills, reaped
from jupyterlab_jobs.runner.surroundings import Surroundings
from jupyterlab_jobs.runner.unsent.access import Access
from jupyterlab_jobs.runner.watch import SAVING_SECONDS, Watch
from jupyterlab_jobs.runner.workspace import Workspace

THREADS_LEFT = "Threads that the cell left running were ended with the job. Join them in the cell."
PROCESSES_LEFT = "Processes that were left running are ended with the job. Wait for them in it."

_LINGER_SECONDS = 1.0
_ENGINE_SECONDS = 5.0  # for a container's engine to tidy up after the work in it is killed


class Program:
    def __init__(
        self,
        spec: JobSpec,
        journal: Journal,
        tree: ProcessTree,
        watch: Watch,
        meter: Meter,
        access: Access,
    ) -> None:
        self.on_saving: Callable[[], None] = lambda: None
        self._access = access
        self._spec = spec
        self._journal = journal
        self._tree = tree
        self._watch = watch
        self._meter = meter
        self._streams = Streams(watch.poller, self._on_output)
        self._line: CellLine | None = None
        self._kills_at = self._first_killed_at = math.inf
        self._cell_is_over = False
        self._process: subprocess.Popen[bytes] | Forked
        self._returncode: int | None = None
        self._stopped_for: Reason | None = None
        self._report: dict[str, Any] | None = None  # a cell's last message

    def start(self, surroundings: Surroundings, workspace: Workspace) -> None:
        command, cwd = surroundings.command(workspace)
        if brief := surroundings.brief(workspace):
            command = [*command, brief["scratch"]]
            brief["is_intercepted"] = bool(self._access.interceptor)
            self._line = CellLine(self._watch.poller, self._streams, brief, self._on_message)
            self._journal.mirror_root = str(workspace.root)
        self._tree.has_engine = bool(surroundings.runtime.container)
        self._journal.stderr_tail, self._kills_before = b"", out_of_memory_kills()
        workspace.begin()
        stop = partial(self._stop, Reason.SETUP_FAILED)
        self._access.watch(self._watch.poller, self._journal, self._watch.heard, stop)
        interceptor, forked = self._access.interceptor, None
        if brief and not (surroundings.runtime.python or self._spec.software.no_internet):
            env = surroundings.wrapped(command, cwd, workspace)[1]
            forked = start_forked(command, cwd, env, interceptor.listen if interceptor else None)
        dismiss()
        start = partial(surroundings.start, command, cwd, workspace)
        self._process = forked or (interceptor.start_under(start) if interceptor else start())
        process = self._process
        self._watch.begin()
        for stream, pipe in ((events.STDOUT, process.stdout), (events.STDERR, process.stderr)):
            assert pipe
            self._streams.add(stream, pipe.fileno())

    def run(self) -> Ending:
        """Afterwards no process of the job is left."""
        while self._returncode is None:
            self._step(math.inf)
        self._watch.work_is_over()
        if self._report and self._returncode == -signal.SIGKILL and not self._stopped_for:
            self._journal.warn(THREADS_LEFT)
        self._kills_at = min(self._kills_at, time.monotonic() + self._spec.grace)
        # Helpers, such as multiprocessing's, end by themselves in a moment.
        if not (self._stopped_for or self._wait_for_the_rest(time.monotonic() + _LINGER_SECONDS)):
            self._journal.warn(PROCESSES_LEFT)
            self._tree.send(signal.SIGTERM)
        self._wait_for_the_rest(math.inf)
        if not self._tree.kill():
            self._journal.system("Some processes of the job are stuck and could not be ended.")
        while self._streams.drain():
            pass
        self._journal.end_program_output()
        self._access.close()
        self._reap()
        if self._line:
            self._line.close()
        self._watch.close()
        return Ending(
            self._returncode,
            self._stopped_for,
            self._report,
            self._meter.usage(),
            self._journal.stderr_tail.decode(errors="replace"),
            memory_ran_out=out_of_memory_kills() > self._kills_before,
        )

    def _wait_for_the_rest(self, deadline: float) -> bool:
        while self._tree.members():
            if time.monotonic() >= min(deadline, self._kills_at):
                return False
            self._step(0.1)  # Only our own children announce their end.
        return True

    def _step(self, at_most: float) -> None:
        due = min(time.monotonic() + at_most, self._kills_at, self._meter.due_at)
        stops = self._watch.step(due)
        self._reap()
        for stop in stops:
            self._heed(stop)
        if (moment := time.monotonic()) >= self._kills_at and self._returncode is None:
            self._first_killed_at = min(self._first_killed_at, moment)
            is_overdue = moment > self._first_killed_at + _ENGINE_SECONDS
            self._tree.send(signal.SIGKILL, everything=is_overdue)
            self._kills_at = moment + 0.1
        self._meter.sample()

    def _heed(self, stop: Stop) -> None:
        if stop.force and not self._report:
            self._cell_is_over = False
        self._stop(stop.reason)
        if stop.force:
            self._kills_at = time.monotonic()

    def _stop(self, reason: Reason) -> None:
        if self._stopped_for or self._returncode is not None:
            return
        if self._cell_is_over:
            # The work is done. Let it be saved.
            self._kills_at = min(self._kills_at, time.monotonic() + SAVING_SECONDS)
            return
        self._stopped_for = reason
        self._kills_at = time.monotonic() + self._spec.grace
        number = signal.Signals[self._spec.stop_signal]
        if not self._tree.send(number) and self._tree.has_engine:
            os.kill(self._process.pid, number)  # which passes it on
        self._tree.send(signal.SIGCONT)  # A suspended process would never see it.

    def _reap(self) -> None:
        for pid, returncode, used in reaped():
            self._meter.count(used)
            if pid == self._process.pid:
                self._returncode = self._process.returncode = returncode

    def _on_output(self, stream: str, data: bytes) -> None:
        self._watch.heard()
        self._journal.program_output(stream, data)

    def _on_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "saving":
            self._cell_is_over = True
            self.on_saving()
            self._watch.work_is_over()
            if self._stopped_for:
                self._kills_at = time.monotonic() + SAVING_SECONDS
        elif message["type"] == "done":
            self._report = message
            # A thread that the cell left running would keep the process for ever.
            self._kills_at = time.monotonic() + self._spec.grace
        else:
            self._watch.heard()
            self._journal.rich(message)
