"""Reads the journal of a job on another node, where NFS may show zeros for bytes not yet flushed.

Events never hold a NUL. The runner announces those that the job really printed, in an event with
`zeros`: the length of the bytes that follow, and how many of them are NUL.
"""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress

from jupyterlab_jobs.backends.remote.journal import Piece, Sizes, offset_of, read_piece
from jupyterlab_jobs.storage.layout import JobFolder

_PATIENCE_SECONDS = 300  # Zeros that a crashed node left will never be filled in.


class FlushedReader:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._stuck: tuple[Sizes, float] | None = None  # where, and since when

    def read(self, at: Sizes, *, has_ended: bool) -> Piece:
        """The next piece, up to any zeros that may yet be replaced."""
        piece = read_piece(self._folder, at)
        if (sure := _sure_part(piece, at)).size or not piece.size:
            return sure
        self._forget_cached()
        if not self._stuck or self._stuck[0] != at:
            self._stuck = (at, time.monotonic())
        is_final = has_ended or time.monotonic() - self._stuck[1] > _PATIENCE_SECONDS
        return read_piece(self._folder, at) if is_final else sure

    def _forget_cached(self) -> None:
        """This node would otherwise go on showing the zeros that it has read."""
        if sys.platform == "linux":
            for path in (self._folder.events, self._folder.output):
                with suppress(OSError), path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sure_part(piece: Piece, at: Sizes) -> Piece:
    events, output = piece
    if not (0 in events or 0 in output or b'"zeros"' in events):
        return piece
    lines, checked = list[bytes](), 0
    for line in events.splitlines(keepends=True):
        if 0 in line:
            return Piece(b"".join(lines), output[:checked])
        offset = offset_of(line) - at.output  # It is negative if bytes were flushed before it.
        start = max(checked, offset)
        if output.find(0, checked, start) >= 0:
            break
        size, zeros = _announced(line)
        end = max(start, offset + size)
        if end > len(output) or output.count(0, start, end) != zeros:
            return Piece(b"".join(lines), output[:start])
        lines.append(line)
        checked = end
    zero = output.find(0, checked)
    return Piece(b"".join(lines), output if zero < 0 else output[:zero])


def _announced(line: bytes) -> tuple[int, int]:
    with suppress(ValueError, LookupError, TypeError):
        size, zeros = json.loads(line)["zeros"]
        return size, zeros
    return 0, 0
