"""Brings back the files that a job wrote. No version of a file is ever lost by it."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, read_tree, write_file
from jupyterlab_jobs.model.errors import NotFoundError, StorageError
from jupyterlab_jobs.model.job import Job, timestamp
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.units import listed

_MOST_NAMED = 5


@dataclass
class Returned:
    written: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def return_files(
    store: BlobStore,
    job: Job,
    spec: JobSpec,
    results: Results,
    *,
    into: Path | None = None,
    force: bool = False,
    only: str | None = None,
) -> Returned:
    """Into the places that they have in the job's folder, or `into` another folder."""
    landing = _Landing(store, job, spec, into, force)
    changes = read_tree(store, results.files)
    if only is not None:
        if (wanted := os.path.normpath(Path(spec.folder, only))) not in changes:
            raise NotFoundError(f"Job {job.id} wrote no file {only!r}.")
        changes = {wanted: changes[wanted]}
    deleted = [name for name, entry in changes.items() if entry.kind is Kind.DELETED]
    # Files go before their folders, and both before what may take their place.
    for name in (
        *reversed(deleted),
        *(name for name in changes if changes[name].kind is not Kind.DELETED),
    ):
        try:
            landing.apply(name, changes[name])
        except (OSError, StorageError) as error:
            landing.report.errors.append(f"Could not bring back {name}: {error}")
    landing.report.notices += [*landing.summary(), *results.notices]
    return landing.report


class _Landing:
    def __init__(
        self, store: BlobStore, job: Job, spec: JobSpec, into: Path | None, force: bool
    ) -> None:
        self._store = store
        self._job = job
        self._folder = Path(spec.folder)
        self._into = into
        self._home = into or self._folder
        self._force = force
        self._sent = read_tree(store, spec.files)
        self._digests = BlobStore(store.root, dry=True)
        self._kept_apart: list[Path] = []
        self._displaced: list[Path] = []
        self._links: set[Path] = set()
        self._went_outside = False
        self.report = Returned()

    def apply(self, name: str, entry: Entry) -> None:
        path = self._destination(Path(name))
        if not self._links.isdisjoint(path.parents):  # No walk of a folder gives that.
            raise StorageError("it lies behind a link that the job made")
        if entry.kind is Kind.LINK:
            self._links.add(path)
        # What was sent says something only of the place that it was sent from.
        sent = self._sent.get(name) if path == Path(name) else None
        is_as_sent = bool(sent and self._holds(path, sent))
        if self._is_live_database(path):
            self._spare_database(path, entry)
        elif entry.kind is Kind.DELETED:
            self._delete(path, is_as_sent)
        elif entry.kind is Kind.FOLDER:
            if is_as_sent and sent and sent.kind is not Kind.FOLDER:
                path.unlink()
            path.mkdir(parents=True, exist_ok=True)
        elif not self._holds(path, entry):
            self._place(self._make_room(path, entry, sent, is_as_sent), entry)
        elif sent and sent.mode != entry.mode and entry.kind is Kind.FILE:
            path.chmod(entry.mode & 0o777)

    def summary(self) -> list[str]:
        lines = []
        if self._kept_apart:
            lines.append(
                "These changed both here and in the job. Yours are untouched, and the job's are "
                f"beside them: {self._listed(self._kept_apart)}."
            )
        if self._displaced:
            lines.append(
                f"The job wrote {self._listed(self._displaced)} without seeing what was here. "
                f"The older versions are in {self._aside('before').name}."
            )
        if self._went_outside:
            lines.append(
                f"What the job wrote outside its folder is in {self._aside('outside').name}."
            )
        return lines

    def _destination(self, path: Path) -> Path:
        """A file may land only in the job's folder, or in one that was sent with it."""
        if path.is_relative_to(self._folder):
            return self._home / path.relative_to(self._folder)
        if not self._into and any(str(place) in self._sent for place in (path, *path.parents)):
            return path
        self._went_outside = True
        return self._aside("outside") / path.relative_to("/")

    def _make_room(self, path: Path, entry: Entry, sent: Entry | None, is_as_sent: bool) -> Path:
        """Where the job's version goes, once whatever is at `path` is safe."""
        if not os.path.lexists(path) or (is_as_sent and sent and sent.kind is not Kind.FOLDER):
            return path
        changed_here = bool(sent) or path.lstat().st_mtime > timestamp(self._job.created_at)
        if changed_here and not self._force and not is_as_sent:
            return self._beside(path, entry)
        inside = path.is_relative_to(self._home)
        kept = self._aside("before") / path.relative_to(self._home if inside else "/")
        kept.parent.mkdir(parents=True, exist_ok=True)
        names = (kept.with_name(f"{kept.name}.{number}") for number in count(2))
        shutil.move(path, next(name for name in chain([kept], names) if not os.path.lexists(name)))
        self._displaced.append(path)
        return path

    def _place(self, path: Path, entry: Entry) -> None:
        if entry.kind is Kind.LINK:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(entry.target)
        elif path.is_file() and str(path) in self._open_files:
            # A new file of that name would leave the notebook's handle on the old one.
            whole = path.with_name(f".{path.name}.{self._job.id}")
            write_file(self._store, entry, whole)
            with whole.open("rb") as source, path.open("r+b") as target:
                shutil.copyfileobj(source, target)
                target.truncate()
            whole.unlink()
        else:
            write_file(self._store, entry, path)
        self.report.written.append(path)

    def _delete(self, path: Path, is_as_sent: bool) -> None:
        if is_as_sent and path.is_dir() and not path.is_symlink():
            with suppress(OSError):  # It holds files that the job never saw.
                path.rmdir()
        elif is_as_sent:
            path.unlink()
        elif os.path.lexists(path) and not self._into:
            notice = f"The job deleted {self._listed([path])}, but it changed here, so it is kept."
            self.report.notices.append(notice)

    def _is_live_database(self, path: Path) -> bool:
        """Part of an SQLite database that we hold open with a write-ahead log."""
        log = f"{str(path).removesuffix('-wal').removesuffix('-shm')}-wal"
        return os.path.exists(log) and log in self._open_files  # noqa: PTH110

    def _spare_database(self, path: Path, entry: Entry) -> None:
        if entry.kind is Kind.FILE and not path.name.endswith("-shm"):
            self._place(copy := self._beside(path, entry), entry)
            self._kept_apart.pop()
            self.report.notices.append(
                f"{self._listed([path])} is open here, and replacing it would corrupt it. The "
                f"job's version is {copy.name}. Close the connection before a job uses it."
            )

    def _beside(self, path: Path, entry: Entry) -> Path:
        """A name next to `path` that is free, or already holds the job's version."""
        marks = chain([self._job.id], (f"{self._job.id}-{number}" for number in count(2)))
        names = (path.with_name(f"{path.stem}.job-{mark}{path.suffix}") for mark in marks)
        other = next(
            name for name in names if not os.path.lexists(name) or self._holds(name, entry)
        )
        self._kept_apart.append(other)
        return other

    def _holds(self, path: Path, entry: Entry) -> bool:
        if path.is_symlink():
            return entry.kind is Kind.LINK and str(path.readlink()) == entry.target
        if entry.kind is Kind.FOLDER:
            return path.is_dir()
        is_alike = entry.kind is Kind.FILE and path.is_file() and path.stat().st_size == entry.size
        return is_alike and self._digests.put_file(path, like=entry.ref) == entry.ref

    @cached_property
    def _open_files(self) -> set[str]:
        import psutil

        return {file.path for file in psutil.Process().open_files()}

    def _aside(self, what: str) -> Path:
        return self._home / f"job-{self._job.id}-{what}"

    def _listed(self, paths: list[Path]) -> str:
        return listed([os.path.relpath(path, self._home) for path in paths], _MOST_NAMED)
