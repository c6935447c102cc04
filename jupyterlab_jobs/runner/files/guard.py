"""Notices that a stub was read, where a job's calls cannot be intercepted to fill it first."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from jupyterlab_jobs.folders.listing import folders_of, is_within
from jupyterlab_jobs.runner.files.stub_log import StubLog, starts_with_zeros
from jupyterlab_jobs.util.host import IS_LINUX

_ACCESS, _MODIFY, _CLOSE_NOWRITE, _MOVED_FROM, _MOVED_TO, _DELETE = 1, 2, 0x10, 0x40, 0x80, 0x200
_READ = _ACCESS | _CLOSE_NOWRITE  # A memory-mapped file shows only the second.
_REPLACED = _MODIFY | _MOVED_TO | _DELETE
_EVENT = struct.Struct("iIII")


class StubGuard:
    """Watches this node's stubs with inotify. Without that, it makes them unreadable."""

    def __init__(self, root: str, stub_log: StubLog) -> None:
        self._root = root
        self._stub_log = stub_log
        self._stubs = set(stub_log.stubs)
        self._folders: dict[int, str] = {}
        self.descriptor: int | None = None
        if (self._stubs or stub_log.unlisted) and not (IS_LINUX and self._add_watches()):
            self.close()
            for path in (*self._stubs, *stub_log.unlisted):
                with suppress(OSError):
                    os.chmod(root + path, 0)

    def first_used(self) -> str | None:
        """Return a stub that the job has read, appended to or moved since the last call."""
        events = list(self._events())
        replaced = {path for path, mask in events if mask & _REPLACED}
        for path, mask in events:
            if mask & _MOVED_FROM:
                if any(is_within(each, path) for each in (*self._stubs, *self._stub_log.unlisted)):
                    return path
            elif path in self._stub_log.unlisted:
                return path
            elif path in self._stubs:
                self._stubs.remove(path)
                if self._was_used_unfilled(path, mask, is_replaced=path in replaced):
                    return path
        return None

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def _was_used_unfilled(self, path: str, mask: int, *, is_replaced: bool) -> bool:
        """Check the content too, since inotify misses writes from other nodes."""
        if mask & _READ and is_replaced:
            return True
        is_added_to_or_read = mask & (_READ | _MODIFY)
        size = self._stub_log.stubs[path][0]
        return bool(is_added_to_or_read) and starts_with_zeros(self._root + path, size)

    def _add_watches(self) -> bool:
        libc = ctypes.CDLL(None)
        if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            return False
        self.descriptor = descriptor
        for folder in folders_of((*self._stubs, *self._stub_log.unlisted)):
            there = os.fsencode(self._root + folder)
            number = libc.inotify_add_watch(descriptor, there, _READ | _REPLACED | _MOVED_FROM)
            if number < 0:
                return False
            self._folders[number] = folder
        return True

    def _events(self) -> Iterator[tuple[str, int]]:
        with suppress(BlockingIOError):
            while self.descriptor is not None and (data := os.read(self.descriptor, 1 << 16)):
                at = 0
                while at < len(data):
                    number, mask, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    if name := os.fsdecode(data[at - length : at].rstrip(b"\0")):
                        yield f"{self._folders[number]}/{name}", mask
                if len(data) < 1 << 15:  # A busy job would keep us here for ever.
                    return
