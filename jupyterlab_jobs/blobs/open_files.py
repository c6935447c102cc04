"""Reads files that this process may have open, without dropping its locks on them.

Closing any descriptor of a file drops all the process's POSIX locks on it, such as those of an
SQLite or DuckDB connection. So an open file is read through the descriptor that it already has.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path


class OpenFiles:
    """The files that this process had open when this object was first used."""

    def modes(self, status: os.stat_result) -> dict[int, int]:
        """Return the file's open descriptors, each with O_RDONLY, O_WRONLY or O_RDWR."""
        found = {}
        for descriptor in self._descriptors.get((status.st_dev, status.st_ino), ()):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), status):  # It may have been reused.
                    found[descriptor] = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        return found

    def pieces(self, path: Path, size: int) -> Iterator[bytes]:
        """Yield a file's content in pieces of `size` bytes. The last may be shorter."""
        status, at = path.stat(), 0
        for descriptor, mode in self.modes(status).items():
            with suppress(OSError):  # Another thread may close it at any time.
                while mode != os.O_WRONLY:
                    data = os.pread(descriptor, size, at)
                    if not os.path.samestat(os.fstat(descriptor), status):
                        break
                    if data:
                        yield data
                    if len(data) < size:
                        return
                    at += size
        with path.open("rb") as file:
            if at:
                file.seek(at)
            # Allocating a whole piece would cost more than reading a small file.
            asked = size if at else min(status.st_size + 1, size)
            if len(first := file.read(asked)) < asked:
                yield from filter(None, [first])
                return
            yield first + file.read(size - asked)
            yield from iter(lambda: file.read(size), b"")

    @cached_property
    def _descriptors(self) -> dict[tuple[int, int], list[int]]:
        found: dict[tuple[int, int], list[int]] = {}
        with suppress(OSError):  # A container may have no /proc.
            for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
                with suppress(OSError):
                    status = os.fstat(descriptor)
                    found.setdefault((status.st_dev, status.st_ino), []).append(descriptor)
        return found
