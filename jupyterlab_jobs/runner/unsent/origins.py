"""Where unsent files come from: this machine's disk, or the service on the submitter's."""

from __future__ import annotations

import json
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind
from jupyterlab_jobs.folders.file_requests import GONE
from jupyterlab_jobs.folders.listing import (
    NOT_FILES,
    Children,
    Listing,
    children_of,
    decode_entries,
    entry_of,
    is_within,
    parent_of,
)
from jupyterlab_jobs.folders.moved import MovedFolder, find_folder
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import find_record
from jupyterlab_jobs.util.disk import atomic_write

_TAKEN_SECONDS = 60  # A cut link is tried again within half of this.
_LOOK_SECONDS = 5  # for a path outside the project, which is seldom there
_QUIET_SECONDS = 600  # after one of those went unanswered
_OPENED_BEFORE_BATCH = 3
_BATCH_FILES, _BATCH_BYTES = 1000, 64 << 20
_NO_RELAY = "this backend cannot fetch files"
_NO_ANSWER = "the machine that submitted the job does not answer"


class UnavailableError(Exception):
    """A file or folder is on the submitter's machine, or may be, and the job cannot have it."""

    def __init__(self, path: str, cause: str) -> None:
        self.path, self.cause = path, cause


class Origin(Protocol):
    def entry(self, path: str) -> Entry | None: ...

    def children(self, folder: str) -> Children: ...

    def has_at_most(self, folder: str, count: int) -> bool:
        """Whether it has so few entries, as far as can be told cheaply."""

    def copy(self, path: str, into: BinaryIO) -> Entry:
        """Write the file's content, and return the version that this was."""

    def is_newer(self, shown: Entry, fetched: Entry) -> bool:
        """Whether the file has changed since the job was submitted."""


class LocalOrigin:
    def __init__(self, home: Home, job_id: str, folder: str) -> None:
        self._hidden = {str(home.root), *NOT_FILES}
        self._submitted_ns = home.job(job_id).spec.stat().st_mtime_ns
        self._record = home.job(job_id).record
        self._folder = self._found = Path(folder)

    def entry(self, path: str) -> Entry | None:
        return None if path in self._hidden else entry_of(self._now(path))

    def children(self, folder: str) -> Children:
        found = children_of(self._now(folder)).items()
        return {name: entry for name, entry in found if f"{folder}/{name}" not in self._hidden}

    def has_at_most(self, folder: str, count: int) -> bool:
        with suppress(OSError), os.scandir(self._now(folder) or "/") as children:
            return not any(islice(children, max(count, 0), None))
        return True

    def copy(self, path: str, into: BinaryIO) -> Entry:
        entry, now = None, self._now(path)
        with suppress(FileNotFoundError), open(now, "rb") as source:
            entry = entry_of(now)
            shutil.copyfileobj(source, into, 1 << 20)
        if entry is None:
            raise UnavailableError(path, GONE)
        return entry

    def is_newer(self, shown: Entry, fetched: Entry) -> bool:
        return self._submitted_ns < fetched.mtime_ns <= time.time_ns()

    def _now(self, path: str) -> str:
        """The job's folder may have been renamed since."""
        if not self._found.is_dir() and (job := find_record(Job, self._record)):
            self._found = find_folder(self._folder, job.folder_id) or self._found
        return MovedFolder(self._folder, self._found)(path)


class RemoteOrigin:
    """Answers from the listing that came with the job, and asks the service for the rest."""

    def __init__(self, store: BlobStore, listing: Listing, requests: Requests | None) -> None:
        self._store = store
        self._listing = listing
        self._requests = requests
        self._fetched: Children = {}
        self._opened: Counter[str] = Counter()
        self._quiet_until = 0.0
        self.unanswered: list[str] = []  # The submitter checks these when the results come.

    def entry(self, path: str) -> Entry | None:
        folder, _, name = path.rpartition("/")
        if (children := self._listing.children(folder)) is not None:
            return children.get(name)
        if known := self._listing.outside.get(path):
            return None if known.kind is Kind.DELETED else known
        names = self._listing.names(folder)
        if names is not None and f"/{name}/" not in names:
            return None
        if names is None and not is_within(folder, self._listing.project):
            return self._look_outside(path)
        try:
            return self.children(folder).get(name)
        except UnavailableError as error:
            raise UnavailableError(path, error.cause) from None

    def children(self, folder: str) -> Children:
        if self._listing.children(folder) is None:
            self._listing.add(folder, self._ask({"list": folder}, folder))
        return self._listing.children(folder) or {}

    def has_at_most(self, folder: str, count: int) -> bool:
        children = self._listing.children(folder)
        return children is not None and len(children) <= max(count, 0)

    def copy(self, path: str, into: BinaryIO) -> Entry:
        if path not in self._fetched:
            self._fetched |= decode_entries(
                self._ask({"fetch": [path, *self._next_after(path)]}, path)
            )
        entry = self._fetched[path]
        into.writelines(self._store.pieces(entry.ref))
        return entry

    def is_newer(self, shown: Entry, fetched: Entry) -> bool:
        return (shown.size, shown.mtime_ns) != (fetched.size, fetched.mtime_ns)

    def _look_outside(self, path: str) -> Entry | None:
        if time.monotonic() >= self._quiet_until:
            try:
                return decode_entries(self._ask({"look": path}, path, _LOOK_SECONDS)).get(path)
            except UnavailableError as error:
                if error.cause not in (_NO_RELAY, _NO_ANSWER):
                    raise
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self.unanswered.append(path)
        return None

    def _next_after(self, path: str) -> list[str]:
        """A job that goes through a folder gets like files in batches, to spare round trips."""
        folder, suffix = parent_of(path), os.path.splitext(path)[1]
        self._opened[kind := f"{folder}/*{suffix}"] += 1
        if not suffix or self._opened[kind] <= _OPENED_BEFORE_BATCH:
            return []
        batch: list[str] = []
        room = _BATCH_BYTES
        for name, entry in (self._listing.children(folder) or {}).items():
            other = f"{folder}/{name}"
            is_alike = entry.kind is Kind.FILE and name.endswith(suffix) and other != path
            if is_alike and other not in self._fetched and entry.size <= room:
                batch.append(other)
                room -= entry.size
            if len(batch) == _BATCH_FILES:
                break
        return batch

    def _ask(self, request: dict[str, Any], path: str, patience: float = _TAKEN_SECONDS) -> Any:
        if not self._requests:
            raise UnavailableError(path, _NO_RELAY)
        if not (ref := self._requests.ask(json.dumps(request).encode(), patience)):
            raise UnavailableError(path, _NO_ANSWER)
        reply = json.loads(self._store.read(self._store.read_document(ref)))
        if path in reply["refused"]:
            raise UnavailableError(path, reply["refused"][path])
        return reply["entries"]


class Requests:
    """The runner's end of the relay. It writes NAME.ask, and the backend .taken, then .answer."""

    def __init__(self, folder: Path, on_wait: Callable[[], None]) -> None:
        self._folder = folder
        self._on_wait = on_wait
        self.abandoned = threading.Event()

    def ask(self, request: bytes, patience: float) -> str | None:
        """The reference of the reply, or None if nobody has worked on it for too long."""
        self._folder.mkdir(exist_ok=True)
        stem = self._folder / os.urandom(8).hex()
        asked, taken, answer = map(stem.with_suffix, (".ask", ".taken", ".answer"))
        with atomic_write(asked) as file:
            file.write(request)
        began, sign = time.monotonic(), b""
        deadline = began + patience
        try:
            while not self.abandoned.wait(min(0.25, 0.005 + (time.monotonic() - began) / 10)):
                present = os.listdir(self._folder)  # which makes NFS forget what was absent
                if answer.name in present:
                    return answer.read_text()
                if taken.name in present:
                    with suppress(OSError):  # It is being replaced.
                        if sign != (sign := taken.read_bytes()):
                            deadline = time.monotonic() + _TAKEN_SECONDS
                            self._on_wait()
                if time.monotonic() > deadline:
                    break
            return None
        finally:
            for path in (asked, taken, answer):
                path.unlink(missing_ok=True)
