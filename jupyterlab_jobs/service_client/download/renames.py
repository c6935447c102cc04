"""Works out what a list of changes does not say: moved folders, hard links and changes of case."""

from __future__ import annotations

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from jupyterlab_jobs.blobs.returns import ABSENT
from jupyterlab_jobs.blobs.trees import Entry, Kind
from jupyterlab_jobs.service_client.download.changes import ChangeRequest
from jupyterlab_jobs.service_client.download.local_files import Inode, LocalFiles

_SAMPLE = 20


class FolderMoves:
    """Recognises a deleted folder and a new one as a move."""

    def __init__(self, request: ChangeRequest) -> None:
        self._request = request

    def new_name(self, folder: Path) -> Path | None:
        """Return the one new folder that holds most of a deleted folder's files, if any."""
        changes, seen, prefix = self._request.changes, self._request.seen, f"{folder}/"
        if changes.get(str(folder)) != ABSENT:
            return None
        files = (n for n, e in seen.items() if n.startswith(prefix) and e.kind is Kind.FILE)
        if not (sample := list(islice(files, _SAMPLE))):
            parent = self.new_name(folder.parent)
            return parent and parent / folder.name
        votes = Counter(
            new.removesuffix(rest)
            for name in sample
            for new in self._written[Path(name).name, seen[name].size]
            if new.endswith(rest := name.removeprefix(str(folder)))
            and not _differ(seen[name].ref, changes[new].ref)
        )
        found = [
            name
            for name, number in votes.items()
            if 2 * number >= len(sample) and changes.get(name, ABSENT).kind is Kind.FOLDER
        ]
        return Path(found[0]) if len(found) == 1 else None

    @cached_property
    def _written(self) -> dict[tuple[str, int], list[str]]:
        found = defaultdict(list)
        for name, entry in self._request.changes.items():
            if entry.kind is Kind.FILE:
                found[name.rpartition("/")[2], entry.size].append(name)
        return found


def _differ(ref: str, other: str) -> bool:
    """Whether two references are known to differ. They may be empty, or of different hashes."""
    return ref != other and ref.partition("-")[0] == other.partition("-")[0]


class FileAliases:
    """Finds the other names of a local file: its hard links, and its name in another case."""

    def __init__(self, local_files: LocalFiles, request: ChangeRequest) -> None:
        self._local_files = local_files
        self._request = request

    def link_count(self, path: Path) -> int:
        status = self._local_files.status(path)
        return status.st_nlink if status and self._local_files.inode(path) else 1

    def linked_names(self, path: Path, entry: Entry) -> list[Path]:
        """Return the hard links that must change too when `entry` is written into `path`."""
        request, inode = self._request, self._local_files.inode(path)
        if request.is_reverse:
            return [
                name
                for name in map(Path, dict.fromkeys(request.hard_links.get(str(path), ())))
                if self._local_files.matches_any(name, [entry, *request.versions_seen(name)])
            ]
        names = self._hard_links[inode] if inode and self.link_count(path) > 1 else []
        return [name for name in names if request.changes.get(str(name), entry).ref == entry.ref]

    def renamed_to(self, path: Path) -> Iterator[Path]:
        """For a deleted file with hard links, yield the new files with its content and time."""
        if self.link_count(path) > 1 and not self._request.is_reverse:
            old = self._local_files.entry(path)
            for new, entry in self._written_by_version[old.size, old.mtime_ns]:
                if not self._local_files.status(new) and self._local_files.matches(path, entry):
                    yield new

    def case_variant(self, path: Path) -> Path | None:
        """Return the name that the job wrote, if it is `path` on a case-insensitive disk."""
        other = self._written_in_any_case.get(str(path).casefold())
        ours, theirs = self._local_files.status(path), other and self._local_files.status(other)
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
