"""Appends to a job's log and events, and rings the doorbell so that nobody has to poll them."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.layout import RING_OUTPUT, JobFolder
from jupyterlab_jobs.runner.masking import Masker

_MARK_SECONDS = 1.0
_LAST_WORDS = 4096


class Journal:
    def __init__(
        self,
        folder: JobFolder,
        masker: Masker,
        doorbell: int | None,
        least_sizes: Sequence[int] = (0, 0),
    ) -> None:
        """With `least_sizes` it goes on from a log that is elsewhere, after a hole that long."""
        self._masker = masker
        self._doorbell = doorbell
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._output = os.open(folder.output, flags, 0o600)
        self._events = os.open(folder.events, flags, 0o600)
        for descriptor, size in zip((self._events, self._output), least_sizes, strict=True):
            if os.fstat(descriptor).st_size < size:
                os.ftruncate(descriptor, size - 1)
                os.write(descriptor, b"\n")
        self._offset = os.fstat(self._output).st_size
        self._stream: str | None = None
        self._marked_at = 0.0
        # What a dead runner left may end in the middle of a line or an event.
        self._mid_line, self._mid_event = map(_ends_mid_line, (folder.output, folder.events))
        self._is_synced = True
        self.failure: OSError | None = None
        self.last_words = b""  # the end of the program's stderr
        self.mirror_root = (
            ""  # taken off the paths that a cell prints, which are then the notebook's
        )

    @property
    def size(self) -> int:
        return self._offset

    def program_output(self, stream: str, data: bytes) -> None:
        if self.mirror_root:
            data = data.replace(os.fsencode(f"{self.mirror_root}/"), b"/")
        self._text(stream, data := self._masker.stream(stream, data))
        if stream == events.STDERR:
            self.last_words = (self.last_words + data[-_LAST_WORDS:])[-_LAST_WORDS:]

    def system(self, message: str) -> None:
        self._line(events.SYSTEM, f"[jobs] {self._masker.json(message)}")

    def warn(self, message: str) -> None:
        """Unlike a system line, this is shown wherever the output is."""
        self._line(events.STDERR, self._masker.json(message))

    def rich(self, event: dict[str, Any]) -> None:
        event = self._masker.json(event)
        if self.mirror_root and isinstance(text := event.get("data", {}).get("text/plain"), str):
            event["data"]["text/plain"] = text.replace(f"{self.mirror_root}/", "/")
        self._event(event)
        if event["type"] == "error":
            self._line(events.RICH, "\n".join(event["traceback"]))
        elif event["type"] in ("display", "result") and (text := event["data"].get("text/plain")):
            self._line(events.RICH, str(text))
        self.ring(RING_OUTPUT)

    def masked(self, text: str) -> str:
        return str(self._masker.json(text))

    def reading(self, kind: str, **keys: Any) -> None:
        self._event({"type": kind, **keys})
        self.ring(RING_OUTPUT)

    def end_program_output(self) -> None:
        for stream in (events.STDOUT, events.STDERR):
            self._text(stream, self._masker.release(stream))

    def sync(self) -> None:
        if not self._is_synced:
            self._is_synced = True
            with suppress(OSError):
                os.fsync(self._events)
                os.fsync(self._output)

    def ring(self, what: bytes) -> None:
        if self._doorbell is not None:
            with suppress(
                BlockingIOError
            ):  # Nobody listens. The service reads all when it returns.
                os.write(self._doorbell, what)

    def _line(self, stream: str, text: str) -> None:
        start = "\n" if self._mid_line else ""
        self._text(stream, f"{start}{text}\n".encode(errors="replace"))

    def _text(self, stream: str, data: bytes) -> None:
        if not data:
            return
        if stream != self._stream or time.monotonic() - self._marked_at > _MARK_SECONDS:
            if not self._event({"type": "text", "stream": stream}):
                return
            self._stream, self._marked_at = stream, time.monotonic()
        self._offset += self._append(self._output, data)
        self._mid_line = not data.endswith(b"\n")
        self.ring(RING_OUTPUT)

    def _event(self, event: dict[str, Any]) -> bool:
        line = json.dumps({"offset": self._offset, "time": round(time.time(), 3), **event})
        data = b"\n" * self._mid_event + line.encode() + b"\n"
        self._stream = None
        self._mid_event = self._append(self._events, data) < len(data)
        return not self._mid_event

    def _append(self, descriptor: int, data: bytes) -> int:
        """A full disk costs output, but must not cost the job."""
        written, self._is_synced = 0, False
        try:
            while written < len(data):
                written += os.write(descriptor, data[written:])
        except OSError as error:
            self.failure = error
        return written


def _ends_mid_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        return file.read(1) not in (b"", b"\n")
