"""`work.jsonl`, the record of the unsent files in a working folder. It outlives a dead runner."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyterlab_jobs.blobs.trees import Entry, Tree
from jupyterlab_jobs.folders.listing import decode_entries, encode_entries

_PROBE_BYTES = 4096


class StubLog:
    """A write-ahead log of stubs, so that none is ever mistaken for the job's work.

    A stub has the size, mode and time of the file that it stands for, but none of its content.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shown: Tree = {}  # the files that were made visible, as the submitter has them
        self.stubs: dict[str, tuple[int, int]] = {}  # with their sizes and times
        self.filling: set[str] = set()
        self.removed: set[str] = set()  # by the job
        self.overwritten: set[str] = set()  # by the job
        self.newer: set[str] = set()  # changed after the submission, before being shown
        self.unlisted: set[str] = set()  # folders that wrongly appear empty
        self.sees_removals = False

    def load(self) -> None:
        with suppress(FileNotFoundError, ValueError):  # A crash may cut the last line.
            for line in self.path.read_bytes().splitlines():
                self._apply(*json.loads(line))

    def begin(self, *, sees_removals: bool) -> None:
        self.path.unlink(missing_ok=True)
        self._write("begin", sees_removals)

    def note_shown(self, entries: Tree, stubs: dict[str, tuple[int, int]]) -> None:
        self._write("shown", [encode_entries(entries), stubs])

    def note_filling(self, path: str) -> None:
        self._write("filling", path)

    def note_filled(self, path: str, entry: Entry) -> None:
        self._write("filled", encode_entries({path: entry}))

    def note_removed(self, paths: Iterable[str]) -> None:
        self._write("removed", list(paths))

    def note_overwritten(self, path: str) -> None:
        self._write("overwritten", [path])

    def note_newer(self, paths: list[str]) -> None:
        self._write("newer", paths)

    def note_withdrawn(self, paths: Iterable[str]) -> None:
        """Record that stubs were removed, so that they count as never shown."""
        self._write("withdrawn", list(paths))

    def note_unlisted(self, folders: list[str]) -> None:
        self._write("unlisted", folders)

    def is_stub(self, path: str, there: str | Path, status: os.stat_result) -> bool:
        """Whether a file is still a stub: the job has not overwritten or replaced it."""
        if path in self.filling:
            return True
        if self.stubs.get(path) != (status.st_size, status.st_mtime_ns):
            return False
        # Files from one archive often share a size and a time, which `mv` and `cp -p` keep.
        is_doubtful = (status.st_blocks or self.was_written(path)) and os.access(there, os.R_OK)
        return not is_doubtful or starts_with_zeros(there, status.st_size)

    def was_written(self, path: str) -> bool:
        """Whether the job was seen to truncate or replace a file, or to try to."""
        return path in self.overwritten or path in self.removed

    def was_seen(self, path: str) -> bool:
        """Whether the job saw this version. One made after submission counts only if read."""
        return path in self.shown and not (path in self.newer and path in self.stubs)

    def _write(self, step: str, facts: Any) -> None:
        with self.path.open("ab") as file:
            file.write(json.dumps([step, facts]).encode() + b"\n")
        self._apply(step, facts)

    def _apply(self, step: str, facts: Any) -> None:
        if step == "begin":
            self.sees_removals = facts
        elif step == "shown":
            self.shown |= decode_entries(facts[0])
            self.stubs |= {path: (size, time) for path, (size, time) in facts[1].items()}
        elif step == "filling":
            self.filling.add(facts)
        elif step == "filled":
            self.shown |= decode_entries(facts)
            for path in facts:
                self.filling.discard(path)
                self.stubs.pop(path, None)
        elif step == "withdrawn":
            for path in facts:
                del self.shown[path], self.stubs[path]
                self.filling.discard(path)
        else:
            getattr(self, step).update(facts)


def starts_with_zeros(path: str | Path, size: int) -> bool:
    """Whether a file begins like a stub of `size` bytes, which it may have grown from."""
    wanted = min(size, _PROBE_BYTES)
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_size >= size and file.read(wanted) == bytes(wanted)
    except OSError:
        return False
