"""Copies a job's output and events between machines. The sizes of the copy are the cursor."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.model.events import SYSTEM
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.util.disk import sync_path

_MAX_PIECE_BYTES = 1 << 20
_UNFLUSHED_SECONDS = 300  # Zeros that a crashed node left will never be filled in.


class LogPosition(NamedTuple):
    """A cursor: the sizes of `events.jsonl` and `output.log`."""

    events: int = 0
    output: int = 0

    def after(self, piece: LogPiece) -> LogPosition:
        return LogPosition(self.events + len(piece.events), self.output + len(piece.output))


class LogPiece(NamedTuple):
    """Consecutive bytes of both files."""

    events: bytes = b""
    output: bytes = b""

    @classmethod
    def split(cls, joined: bytes, events_size: int) -> LogPiece:
        return cls(joined[:events_size], joined[events_size:])

    @property
    def size(self) -> int:
        return len(self.events) + len(self.output)


def read_piece(folder: JobFolder, at: LogPosition) -> LogPiece:
    """Return the next events and output, such that neither runs ahead of the other."""
    # An event is written before the bytes that follow it, so all of these are described.
    output = _read(folder.output, at.output)
    end, lines, size = at.output + len(output), [], 0
    try:
        with folder.events.open("rb") as file:
            file.seek(at.events)
            while (line := file.readline()).endswith(b"\n"):
                offset = _offset_of(line)
                if offset > end:
                    break
                if size >= _MAX_PIECE_BYTES and offset >= 0:
                    end = max(offset, at.output)
                    break
                lines.append(line)
                size += len(line)
    except FileNotFoundError:
        return LogPiece()
    return LogPiece(b"".join(lines), output[: end - at.output])


def log_position(folder: JobFolder) -> LogPosition:
    return LogPosition(*(path.stat().st_size if path.exists() else 0 for path in _files(folder)))


def append_piece(folder: JobFolder, at: LogPosition, piece: LogPiece) -> None:
    """Append what the copy lacks of a piece that begins `at`. A repeated piece does no harm."""
    for path, start, size, data in zip(
        _files(folder), at, log_position(folder), piece, strict=True
    ):
        if start <= size < start + len(data):
            with path.open("ab") as file:
                file.write(data[size - start :])


def system_lines(at: LogPosition, text: str) -> LogPiece:
    """Return lines of the service's own, for the time before a runner writes the log."""
    event = {"offset": at.output, "time": round(time.time(), 3), "type": "text", "stream": SYSTEM}
    lines = "".join(f"[jobs] {line}\n" for line in text.splitlines())
    return LogPiece(f"{json.dumps(event)}\n".encode(), lines.encode())


def sync_log(folder: JobFolder) -> None:
    for path in filter(Path.exists, _files(folder)):
        sync_path(path)


def _files(folder: JobFolder) -> tuple[Path, Path]:
    return folder.events, folder.output


def _read(path: Path, start: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(_MAX_PIECE_BYTES)
    except FileNotFoundError:
        return b""


def _offset_of(line: bytes) -> int:
    """Return an event's offset in the output, or -1 for a line that a crash cut off."""
    try:
        return int(json.loads(line)["offset"])
    except (ValueError, LookupError, TypeError):
        return -1


class FlushedReader:
    """Reads a log that another node writes, where NFS may show zeros for bytes not yet flushed.

    Events never hold a NUL. The runner announces those that the job really printed, in an event
    with `zeros`: the length of the bytes that follow, and how many of them are NUL.
    """

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._stuck: tuple[LogPosition, float] | None = None  # where, and since when

    def read(self, at: LogPosition, *, has_ended: bool) -> LogPiece:
        """Return the next piece, up to any zeros that may yet be replaced."""
        piece = read_piece(self._folder, at)
        if (flushed := _flushed_part(piece, at)).size or not piece.size:
            return flushed
        self._drop_page_cache()
        if not self._stuck or self._stuck[0] != at:
            self._stuck = (at, time.monotonic())
        is_final = has_ended or time.monotonic() - self._stuck[1] > _UNFLUSHED_SECONDS
        return read_piece(self._folder, at) if is_final else flushed

    def _drop_page_cache(self) -> None:
        """Drop the cached pages, or this machine would go on showing the zeros in them."""
        if sys.platform == "linux":
            for path in (self._folder.events, self._folder.output):
                with suppress(OSError), path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _flushed_part(piece: LogPiece, at: LogPosition) -> LogPiece:
    events, output = piece
    if not (0 in events or 0 in output or b'"zeros"' in events):
        return piece
    lines, checked = list[bytes](), 0
    for line in events.splitlines(keepends=True):
        if 0 in line:
            return LogPiece(b"".join(lines), output[:checked])
        offset = _offset_of(line) - at.output  # It is negative if bytes were flushed before it.
        start = max(checked, offset)
        if output.find(0, checked, start) >= 0:
            break
        size, zeros = _announced_zeros(line)
        end = max(start, offset + size)
        if end > len(output) or output.count(0, start, end) != zeros:
            return LogPiece(b"".join(lines), output[:start])
        lines.append(line)
        checked = end
    zero = output.find(0, checked)
    return LogPiece(b"".join(lines), output if zero < 0 else output[:zero])


def _announced_zeros(line: bytes) -> tuple[int, int]:
    with suppress(ValueError, LookupError, TypeError):
        size, zeros = json.loads(line)["zeros"]
        return size, zeros
    return 0, 0
