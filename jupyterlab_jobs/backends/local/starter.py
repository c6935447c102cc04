"""Starts runners, from processes that have done the imports already."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from jupyterlab_jobs.environments.variables import inheritable
from jupyterlab_jobs.model.envvars import JOB_ID
from jupyterlab_jobs.model.spec import JobSpec, Libraries, Private
from jupyterlab_jobs.storage.layout import JobFolder, Launch
from jupyterlab_jobs.storage.records import to_json
from jupyterlab_jobs.util.host import IS_LINUX

_MOST_WARM = 3


class Warmth:
    """What a process must be like to become a job's cell as well as its runner."""

    def __init__(self, environment: Mapping[str, str], libraries: Libraries | None) -> None:
        self.environment, self.libraries = environment, libraries

    @classmethod
    def of(cls, spec: JobSpec, private: Private, launch: Launch) -> Warmth:
        software, cell = spec.software, spec.cell
        is_apart = software.has_base_environment or software.adds_packages or software.no_internet
        could_break_us = any(name.startswith(("PYTHON", "LD_")) for name in spec.env)
        if not (IS_LINUX and cell and cell.python == sys.executable and private.environment):
            return PLAIN
        if is_apart or could_break_us or spec.team:
            return PLAIN
        inherited = inheritable(private.environment)
        own = {"PYTHONUNBUFFERED": "1", **launch.env, **spec.env, **private.secrets}
        # The cell's process writes its job's id over this.
        return cls({**inherited, **own, JOB_ID: "-" * len(launch.job_id)}, cell.libraries)


PLAIN = Warmth(os.environ, None)


class Starter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A process leaves when its line closes, as it does with the service, or when it is idle.
        self._lines: dict[frozenset[tuple[str, str]], socket.socket] = {}

    def start(self, verb: str, folder: JobFolder, warmth: Warmth, descriptors: list[int]) -> None:
        """`descriptors` are the doorbell and the log."""
        key = frozenset(warmth.environment.items())
        request = [json.dumps([verb, str(folder.root), to_json(warmth.libraries)]).encode()]
        line = self._lines.pop(key, None) or self._spawn(warmth)
        try:
            socket.send_fds(line, request, descriptors)
        except OSError:
            line.close()
            socket.send_fds(line := self._spawn(warmth), request, descriptors)
        self._lines[key] = line
        while len(self._lines) > _MOST_WARM * IS_LINUX:
            self._lines.pop(next(iter(self._lines))).close()

    def _spawn(self, warmth: Warmth) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)  # One that is stuck is replaced, and not waited for.
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab_jobs.runner", "wait"],
                cwd=self._folder,
                env=warmth.environment,
                stdin=theirs.fileno(),
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        return ours
