"""What every relay does on a node: it starts the runner, and tells of it in frames on stdout."""

from __future__ import annotations

import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping

from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import frames, journal
from jupyterlab_jobs.backends.remote.script import after_setup, our_command
from jupyterlab_jobs.backends.remote.wire import frame
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.job import Outcome, Reason
from jupyterlab_jobs.storage.layout import JobFolder, Started
from jupyterlab_jobs.storage.records import find_record

_PR_SET_PDEATHSIG = 1
_BYTES_PER_SECOND = 10 << 20  # An engine may hold a whole log in memory to serve it.


def start_runner(
    folder: JobFolder, setup: list[str], env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    with folder.runner_log.open("ab") as log:
        return subprocess.Popen(
            after_setup(setup, our_command("runner", "run", folder.root), login=False),
            cwd=folder.root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_stop_with_parent,  # noqa: PLW1509 - there is one thread
        )


class Teller:
    """Tells a job's status and its journal from `at` on, in up to `room` bytes of the log."""

    def __init__(self, folder: JobFolder, at: journal.Sizes, room: int = sys.maxsize) -> None:
        self._folder = folder
        self._at = at
        self._room = room

    def follow(self, runner: subprocess.Popen[bytes]) -> None:
        known, said_at = None, time.monotonic()
        while runner.poll() is None and not self._folder.outcome.exists():
            seen = self.status()
            if seen != known or time.monotonic() - said_at > frames.BEAT_SECONDS:
                known, said_at = seen, time.monotonic()
                self._room -= say(seen)
            pause = min(0.25, 0.01 + (time.monotonic() - said_at) / 20)
            if piece := next(self.pieces(), None):
                self._room -= say(piece)
                said_at = time.monotonic()
            time.sleep(max(pause, len(piece or b"") / _BYTES_PER_SECOND))

    def catch_up(self) -> None:
        say(self.status())
        for piece in self.pieces():
            self._room -= say(piece)

    def status(self) -> bytes:
        seen = Observation.under_way(self._folder, find_record(Started, self._folder.started))
        if self._room <= 0 and not seen.message:
            message = "Its output is more than the live log takes. The rest comes when it ends."
            seen = Observation(seen.status, message=message, started=seen.started)
        return frame({"seen": seen})

    def pieces(self) -> Iterator[bytes]:
        while self._room > 0 and (piece := journal.read_piece(self._folder, self._at)).size:
            at, self._at = self._at, self._at.after(piece)
            yield frame({"at": at, "events": len(piece.events)}, b"".join(piece))


def ended_job_frames(
    folder: JobFolder, at: journal.Sizes, store: BlobStore, refs: Iterable[str], end: frames.End
) -> Iterator[bytes]:
    """Its log from `at` on, and its results."""
    teller = Teller(folder, at)
    yield teller.status()
    yield from teller.pieces()
    yield from chunk_frames(store, refs)
    yield frame({"end": end})


def chunk_frames(store: BlobStore, refs: Iterable[str]) -> Iterator[bytes]:
    return (frame({"ref": ref}, store.path(ref).read_bytes()) for ref in refs)


def not_set_up(error: Exception) -> bytes:
    cause = f"It could not be set up on the node: {error}"
    return frame({"end": frames.End(Outcome.failed(Reason.SETUP_FAILED, cause), "")})


def say(framed: bytes) -> int:
    """Returns how much of the log it took."""
    sys.stdout.buffer.write(line := frames.as_line(framed))
    sys.stdout.buffer.flush()
    return len(line)


def _stop_with_parent() -> None:
    """If we are killed, the runner must not go on with resources that are taken to be free."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
