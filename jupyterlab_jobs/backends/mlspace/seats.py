"""ML Space starts one command on every node. On the NFS they settle which is to do what.

The first to come runs the job, and each of the others is a worker. One that finds every seat
taken belongs to a second start of the same job, and leaves.
"""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.model.distributed import Rendezvous
from jupyterlab_jobs.storage.layout import HEARTBEAT_SECONDS, STALE_SECONDS, Home, JobFolder
from jupyterlab_jobs.storage.records import find_record, write_record
from jupyterlab_jobs.util.disk import atomic_write, exists_now

_LOOK_SECONDS = 0.2
_ABSENT_SECONDS = 5 * STALE_SECONDS  # of the first node's beat, after which the others leave


def folder_of(home: Home, tag: str) -> Path:
    return home.service / "seats" / tag


def remove_old(home: Home, keep: float) -> None:
    for folder in folder_of(home, "").iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > keep:
                shutil.rmtree(folder)


class Seats:
    def __init__(self, folder: Path, job: JobFolder) -> None:
        self._folder = folder
        self._job = job
        self._beat = folder / "beat"  # with the first node's address
        self._over = folder / "over"

    def take(self, count: int) -> int | None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            with suppress(FileExistsError):
                (self._folder / str(index)).mkdir()
                return index
        return None

    def starters(self, count: int) -> list[list[str]]:
        """The other nodes start their own workers, so here a process only speaks for each."""
        others = (self._folder / str(index) for index in range(1, count))
        module = __spec__.name.partition(".")[2]
        return [
            our_command("runner", "join", self._job.rendezvous, "0"),
            *(our_command(module, seat, self._job.rendezvous) for seat in others),
        ]

    @contextmanager
    def leading(self) -> Iterator[None]:
        # Pods do not know each other by their bare names.
        address = ""
        with suppress(OSError):
            address = socket.gethostbyname(socket.gethostname())

        def beat() -> None:
            with atomic_write(self._beat, sync=True) as file:
                file.write(f"{address} {time.time()}".encode())

        def keep_beating() -> None:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                with suppress(OSError):
                    beat()

        beat()
        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield
        finally:
            with suppress(OSError):
                self._over.touch()

    def serve(self, index: int, start: Callable[..., subprocess.Popen[bytes]]) -> None:
        """Join each attempt once. `start` takes a command and its log."""
        seat, joined = self._folder / str(index), None
        beat, heard_at = "", time.monotonic()
        while time.monotonic() - heard_at < _ABSENT_SECONDS:
            time.sleep(_LOOK_SECONDS)
            with suppress(OSError):
                if exists_now(self._over) or not self._folder.exists():
                    return
                if (latest := self._beat.read_text()) != beat:
                    beat, heard_at = latest, time.monotonic()
                invitation = _invitation(self._job.rendezvous)
                if not invitation or invitation.token == joined:
                    continue
                joined, hosts = invitation.token, [*beat.split()[:-1], *invitation.hosts]
                write_record(path := seat / "invitation.json", replace(invitation, hosts=hosts))
                with (log := seat / "log").open("wb") as file:
                    code = start(our_command("runner", "join", path, str(index)), file).wait()
                if code:
                    log.replace(_complaint(seat, invitation))


def _invitation(path: Path) -> Rendezvous | None:
    return find_record(Rendezvous, path) if exists_now(path) else None


def _complaint(seat: Path, invitation: Rendezvous) -> Path:
    return seat / f"complaint-{invitation.token[:8]}"


def _speak_for(seat: Path, path: Path) -> None:
    """Stay for as long as the invitation does, unless that node's worker could not join."""
    while invitation := _invitation(path):
        if exists_now(complaint := _complaint(seat, invitation)):
            os.write(sys.stderr.fileno(), complaint.read_bytes())
            sys.exit(1)
        time.sleep(_LOOK_SECONDS)


if __name__ == "__main__":
    _speak_for(*map(Path, sys.argv[1:]))
