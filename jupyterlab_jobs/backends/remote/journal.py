"""Copies a job's log and events from one machine to another. The copies' sizes are the cursor."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.model.events import SYSTEM
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.util.disk import sync_path

_MOST = 1 << 20


class Sizes(NamedTuple):
    events: int = 0
    output: int = 0

    def after(self, piece: Piece) -> Sizes:
        return Sizes(self.events + len(piece.events), self.output + len(piece.output))


class Piece(NamedTuple):
    events: bytes = b""
    output: bytes = b""

    @classmethod
    def split(cls, joined: bytes, events_size: int) -> Piece:
        return cls(joined[:events_size], joined[events_size:])

    @property
    def size(self) -> int:
        return len(self.events) + len(self.output)


def read_piece(folder: JobFolder, at: Sizes) -> Piece:
    """The next events and bytes, such that neither runs ahead of the other."""
    # An event is written before the bytes that follow it, so all of these are described.
    output = _read(folder.output, at.output)
    end, lines, size = at.output + len(output), [], 0
    try:
        with folder.events.open("rb") as file:
            file.seek(at.events)
            while (line := file.readline()).endswith(b"\n"):
                offset = offset_of(line)
                if offset > end:
                    break
                if size >= _MOST and offset >= 0:
                    end = max(offset, at.output)
                    break
                lines.append(line)
                size += len(line)
    except FileNotFoundError:
        return Piece()
    return Piece(b"".join(lines), output[: end - at.output])


def sizes(folder: JobFolder) -> Sizes:
    return Sizes(*(path.stat().st_size if path.exists() else 0 for path in _files(folder)))


def append(folder: JobFolder, at: Sizes, piece: Piece) -> None:
    """Takes what the copy lacks of a piece that begins `at`, so a repeated one does no harm."""
    for path, start, size, data in zip(_files(folder), at, sizes(folder), piece, strict=True):
        if start <= size < start + len(data):
            with path.open("ab") as file:
                file.write(data[size - start :])


def system_lines(at: Sizes, text: str) -> Piece:
    """The service's own lines, for the time before a runner has the log."""
    event = {"offset": at.output, "time": round(time.time(), 3), "type": "text", "stream": SYSTEM}
    lines = "".join(f"[jobs] {line}\n" for line in text.splitlines())
    return Piece(f"{json.dumps(event)}\n".encode(), lines.encode())


def sync(folder: JobFolder) -> None:
    for path in filter(Path.exists, _files(folder)):
        sync_path(path)


def _files(folder: JobFolder) -> tuple[Path, Path]:
    return folder.events, folder.output


def _read(path: Path, start: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(_MOST)
    except FileNotFoundError:
        return b""


def offset_of(line: bytes) -> int:
    """Negative for a line that a crash tore."""
    try:
        return int(json.loads(line)["offset"])
    except (ValueError, LookupError, TypeError):
        return -1
