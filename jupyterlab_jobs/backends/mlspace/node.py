"""What ML Space runs on each node of a job: `node BRIEF`."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from jupyterlab_jobs.backends.mlspace import seats
from jupyterlab_jobs.backends.mlspace.brief import Brief
from jupyterlab_jobs.backends.mlspace.posting import Postman
from jupyterlab_jobs.backends.remote import endings, far_home
from jupyterlab_jobs.backends.remote.script import after_setup, our_command
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Outcome, Status
from jupyterlab_jobs.storage.layout import Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record

# ML Space starts us as a rank of its own mpirun. The job is none, and may start its own.
_OF_ITS_LAUNCHER = re.compile(
    r"(OMPI|PMIX?|ORTE|PRTE)_.*|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)"
)
_ECHO_SECONDS = 1
_ECHO_BYTES = 1 << 18


class Node:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._home = far_home.open_home(brief.dir)
        self._folder = self._home.job(brief.job_id)
        self._seats = seats.Seats(seats.folder_of(self._home, brief.tag), self._folder)
        self._postman = Postman(brief.post, self._home) if brief.post else None

    def run(self) -> bool:
        """Whether ML Space is to show a success."""
        if (seat := self._seats.take(self._brief.workers)) is None:
            sys.exit("This job has been started before. To run it again: jupyter jobs restart")
        if seat:
            self._seats.serve(seat, self._start)
            return True
        with self._seats.leading():
            outcome = self._left_behind() if self._brief.is_errand else self._run_job()
            if self._postman:
                self._postman.deliver(outcome)
                far_home.sweep(self._home, self._brief.keep)
                seats.remove_old(self._home, self._brief.keep)
        return self._brief.is_errand or outcome.status is Status.COMPLETED

    def _left_behind(self) -> Outcome:
        return read_record(Outcome, self._folder.outcome)

    def _run_job(self) -> Outcome:
        folder, over, posting = self._folder, threading.Event(), None
        if self._postman:
            self._postman.fetch_job()
            posting = threading.Thread(target=self._postman.exchange_until, args=[over])
        launch = read_record(Launch, folder.launch)
        if self._brief.workers > 1:
            starters = self._seats.starters(self._brief.workers)
            write_record(folder.launch, replace(launch, starters=starters))
        with folder.runner_log.open("ab") as log:
            runner = self._start(our_command("runner", "run", folder.root), log)
        if posting:
            posting.start()
        try:
            self._echo(runner, launch.log_sizes[1])
        finally:
            over.set()
        if not (outcome := find_record(Outcome, folder.outcome)):
            write_record(folder.outcome, outcome := endings.without_record(folder), sync=True)
        return outcome

    def _start(self, command: list[str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            after_setup(self._brief.setup, command, login=False),
            env={k: v for k, v in os.environ.items() if not _OF_ITS_LAUNCHER.fullmatch(k)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        # When ML Space ends the job, the runner saves what it can, and we stay to pass that on.
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return process

    def _echo(self, runner: subprocess.Popen[bytes], at: int) -> None:
        """Until the runner ends, copy its log to ML Space's, but for the middle of a flood."""
        while runner.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                runner.wait(_ECHO_SECONDS)
            with suppress(OSError), self._folder.output.open("rb") as log:
                log.seek(max(at, log.seek(0, os.SEEK_END) - _ECHO_BYTES))
                data, at = log.read(_ECHO_BYTES), log.tell()
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        sys.exit(not Node(read_record(Brief, Path(sys.argv[1]))).run())
    except (JobsError, OSError) as error:
        sys.exit(f"The job could not go on on this node: {error}")
