"""Runs the programs that come before and after a job's own, such as uv, and heeds a stop."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from jupyterlab_jobs.environments.context import CommandResult
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.text.units import format_duration
from jupyterlab_jobs.runner.contact import Stops
from jupyterlab_jobs.runner.journal import Log
from jupyterlab_jobs.storage.layout import NOTIFY_STATUS, JobFolder

_LAST_WORDS_SECONDS = 0.5


class StoppedError(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class JobErrands:
    def __init__(self, folder: JobFolder, journal: Log, contact: Stops) -> None:
        self._folder = folder
        self._journal = journal
        self._contact = contact
        self.is_rehearsal = False  # The job's run will give the same warnings.
        self.needs_force = False  # Once the job is over, a stop is old news.

    def run(
        self, command: list[str], env: Mapping[str, str], *, logged: bool = False
    ) -> CommandResult:
        with subprocess.Popen(
            command,
            cwd="/",
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = self._read(process, logged)
                return CommandResult(process.wait(), stdout, stderr)
            except BaseException:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise

    def pause(self, seconds: float) -> None:
        self._wait([], seconds)

    def say(self, message: str) -> None:
        self._journal.system(message)

    def warn(self, message: str) -> None:
        if not self.is_rehearsal:
            self._journal.warn(message)

    @contextmanager
    def building(self, what: str) -> Iterator[None]:
        began = time.monotonic()
        self.say(f"Building {what}.")
        self._folder.building.touch()
        self._journal.ring(NOTIFY_STATUS)
        try:
            yield
        finally:
            self._folder.building.unlink(missing_ok=True)
            self._journal.ring(NOTIFY_STATUS)
        self.say(f"Built {what} in {format_duration(time.monotonic() - began)}.")

    def _read(self, process: subprocess.Popen[bytes], logged: bool) -> list[str]:
        assert process.stdout
        assert process.stderr
        said = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr)}
        open_pipes, shown = list(said), 0
        while open_pipes:
            # A daemon that it left behind may hold the pipes open for ever.
            has_ended = process.poll() is not None
            ready = self._wait(open_pipes, _LAST_WORDS_SECONDS)
            if has_ended and not ready:
                break
            for pipe in ready:
                said[pipe] += (data := os.read(pipe, 1 << 16))
                if not data:
                    open_pipes.remove(pipe)
            stderr = said[process.stderr.fileno()]
            if logged and (end := stderr.rfind(b"\n") + 1) > shown:
                for line in stderr[shown:end].decode(errors="replace").splitlines():
                    self.say(f"  {line}")
                shown = end
        return [text.decode(errors="replace") for text in said.values()]

    def _wait(self, pipes: list[int], seconds: float) -> list[int]:
        """The pipes that can be read, after `seconds` at the latest."""
        contact, until = self._contact, time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            for descriptor in (contact.signals, *pipes):
                selector.register(descriptor, selectors.EVENT_READ)
            while True:
                patience = max(0, min(until, contact.due_at) - time.monotonic())
                ready = {key.fd for key, _ in selector.select(patience)}
                stop = (contact.signals in ready and contact.read_signals()) or contact.keep()
                if stop and (stop.force or not self.needs_force):
                    raise StoppedError(stop.reason)
                if (ready := ready - {contact.signals}) or time.monotonic() >= until:
                    return list(ready)
