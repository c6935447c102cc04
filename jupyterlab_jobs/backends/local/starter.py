"""Starts runners. One is kept ready, with its imports done, for the next job."""

from __future__ import annotations

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Idle(NamedTuple):
    process: subprocess.Popen[bytes]
    line: socket.socket  # When this closes, as it does with the service, the runner leaves.


class Starter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spare: _Idle | None = None

    def prepare(self) -> None:
        with suppress(OSError):
            self._spare = self._spare or self._spawn()

    def start(self, verb: str, folder: Path, doorbell: int, log: int) -> subprocess.Popen[bytes]:
        spare, self._spare = self._spare, None
        process, line = spare if spare and spare.process.poll() is None else self._spawn()
        with line:
            socket.send_fds(line, [json.dumps([verb, str(folder)]).encode()], [doorbell, log])
        return process

    def _spawn(self) -> _Idle:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", "jupyterlab_jobs.runner"]
            process = subprocess.Popen(
                command, cwd=self._folder, stdin=theirs.fileno(), start_new_session=True
            )
        return _Idle(process, ours)
