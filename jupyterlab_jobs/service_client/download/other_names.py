"""The other names of a file here: its hard links, and its name in another case."""

from __future__ import annotations

import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from jupyterlab_jobs.blobs.trees import Entry, Kind
from jupyterlab_jobs.service_client.download.changes import Request
from jupyterlab_jobs.service_client.download.local_files import Inode, LocalFiles


class OtherNames:
    def __init__(self, here: LocalFiles, request: Request) -> None:
        self._here = here
        self._request = request

    def link_count(self, path: Path) -> int:
        status = self._here.status(path)
        return status.st_nlink if status and self._here.inode(path) else 1

    def following(self, path: Path, entry: Entry) -> list[Path]:
        """The hard links that are to change with a file, as `entry` is written into it."""
        request, inode = self._request, self._here.inode(path)
        if request.is_reverse:
            return [
                name
                for name in map(Path, dict.fromkeys(request.hard_links.get(str(path), ())))
                if any(self._here.holds(name, v) for v in (entry, *request.versions_seen(name)))
            ]
        names = self._hard_links[inode] if inode and self.link_count(path) > 1 else []
        return [name for name in names if request.changes.get(str(name), entry).ref == entry.ref]

    def renamed_to(self, path: Path) -> Iterator[Path]:
        """For a deleted file with hard links: the new files with its content and its time."""
        if self.link_count(path) > 1 and not self._request.is_reverse:
            old = self._here.entry(path)
            for new, entry in self._written_by_version[old.size, old.mtime_ns]:
                if not self._here.status(new) and self._here.holds(path, entry):
                    yield new

    def respelled(self, path: Path) -> Path | None:
        """A name that the job wrote, and that is this very file where case does not count."""
        other = self._written_in_any_case.get(str(path).casefold())
        ours, theirs = self._here.status(path), self._here.status(other) if other else None
        is_same = ours and theirs and os.path.samestat(ours, theirs)
        return other if is_same and self.link_count(path) == 1 else None

    @cached_property
    def _written_in_any_case(self) -> dict[str, Path]:
        changes = self._request.changes.items()
        return {name.casefold(): Path(name) for name, e in changes if e.kind is not Kind.DELETED}

    @cached_property
    def _written_by_version(self) -> dict[tuple[int, int], list[tuple[Path, Entry]]]:
        found = defaultdict(list)
        for name, entry in self._request.changes.items():
            if entry.kind is Kind.FILE:
                found[entry.size, entry.mtime_ns].append((Path(name), entry))
        return found

    @cached_property
    def _hard_links(self) -> dict[Inode, list[Path]]:
        found, steps = defaultdict(list), os.walk(self._request.folder)
        for path in (Path(folder, name) for folder, _, names in steps for name in names):
            with suppress(OSError):
                if (status := path.lstat()).st_nlink > 1 and stat.S_ISREG(status.st_mode):
                    found[status.st_dev, status.st_ino].append(path)
        return found
