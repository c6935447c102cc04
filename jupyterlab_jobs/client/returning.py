"""Brings back the files that a job wrote. No version of a file is ever lost by it."""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, read_tree, write_file
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job, timestamp
from jupyterlab_jobs.model.results import Results
from jupyterlab_jobs.model.spec import JobSpec

_NOT_THERE = re.compile(
    r"no such file|not ?found|not exist|cannot (open|access|find)|no module named", re.IGNORECASE
)
_WORD = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'":,]+)""")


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
) -> Returned:
    """Into the places that they have in the job's folder, or `into` another folder."""
    landing = _Landing(store, job, spec, into, force)
    changes = read_tree(store, results.files)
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
    landing.report.notices += results.notices
    return landing.report


def missing_file_hints(store: BlobStore, spec: JobSpec, complaint: str) -> list[str]:
    """For paths that a failed job complains of, and that are here but were not sent."""
    if not _NOT_THERE.search(complaint):
        return []
    sent, hints = read_tree(store, spec.files), []
    for words in _WORD.findall(complaint[-10_000:]):
        word = "".join(words).rpartition(f"/work{spec.folder}/")[2]
        for name in (word, f"{word}.py") if "No module named" in complaint else (word,):
            path = os.path.normpath(Path(spec.folder, name))
            is_own = not name.startswith("/") and not Path(spec.folder).is_relative_to(path)
            if is_own and path not in sent and os.path.lexists(path):
                hints.append(f"{name} is here, but was not sent. Add --input {shlex.quote(name)}.")
    return list(dict.fromkeys(hints))[:3]


class _Landing:
    def __init__(
        self, store: BlobStore, job: Job, spec: JobSpec, into: Path | None, force: bool
    ) -> None:
        self._store = store
        self._job = job
        self._folder = Path(spec.folder)
        self._into = into
        self._force = force
        self._sent = read_tree(store, spec.files)
        self._digests = BlobStore(store.root, dry=True)
        self.report = Returned()

    def apply(self, name: str, entry: Entry) -> None:
        path = self._destination(Path(name))
        # What was sent says something only of the place that it was sent from.
        sent = self._sent.get(name) if path == Path(name) else None
        if entry.kind is Kind.DELETED:
            self._delete(path, sent)
        elif entry.kind is Kind.FOLDER:
            if sent and sent.kind is Kind.FILE:
                self._delete(path, sent)
            path.mkdir(parents=True, exist_ok=True)
        elif entry.kind is Kind.LINK:
            self._link(path, entry)
        elif not self._holds(path, entry):
            self._write(path, entry, sent)
        elif sent and sent.mode != entry.mode:
            path.chmod(entry.mode & 0o777)

    def _destination(self, path: Path) -> Path:
        """A file may land only in the job's folder, or in one that was sent with it."""
        home = self._into or self._folder
        if path.is_relative_to(self._folder):
            return home / path.relative_to(self._folder)
        if not self._into and any(str(place) in self._sent for place in (path, *path.parents)):
            return path
        aside = home / f"job-{self._job.id}-outside"
        notice = f"What the job wrote outside its folder is in {aside}."
        if notice not in self.report.notices:
            self.report.notices.append(notice)
        return aside / path.relative_to("/")

    def _write(self, path: Path, entry: Entry, sent: Entry | None) -> None:
        if os.path.lexists(path) and not (sent and self._holds(path, sent)):
            changed_here = bool(sent) or path.lstat().st_mtime > timestamp(self._job.created_at)
            if path.is_dir() or (changed_here and not self._force):
                path = self._beside(path, "job", entry)
            else:
                kept = path.rename(self._beside(path, "before"))
                self.report.notices.append(
                    f"The job wrote {self._shown(path)} without seeing the version that was here, "
                    f"which is kept as {self._shown(kept)}."
                )
        write_file(self._store, entry, path.resolve() if sent else path)
        self.report.written.append(path)

    def _link(self, path: Path, entry: Entry) -> None:
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(entry.target)
        elif not path.is_symlink() or path.readlink() != Path(entry.target):
            path.rename(kept := self._beside(path, "before"))
            path.symlink_to(entry.target)
            self.report.notices.append(
                f"The job made {self._shown(path)} a link. "
                f"What was there is kept as {self._shown(kept)}."
            )

    def _delete(self, path: Path, sent: Entry | None) -> None:
        if not sent or not path.exists():
            return
        if sent.kind is Kind.FOLDER:
            with suppress(OSError):  # It holds files that the job never saw.
                path.rmdir()
        elif self._holds(path, sent):
            path.unlink()
        else:
            notice = f"The job deleted {self._shown(path)}, but it changed here, so it is kept."
            self.report.notices.append(notice)

    def _beside(self, path: Path, tag: str, entry: Entry | None = None) -> Path:
        """A free name next to `path`, or with `entry`, one that already holds the job's version."""
        for number in count(1):
            mark = f"{tag}-{self._job.id}" + (f"-{number}" if number > 1 else "")
            other = path.with_name(f"{path.stem}.{mark}{path.suffix}")
            if not os.path.lexists(other) or (entry and self._holds(other, entry)):
                break
        if entry:
            self.report.notices.append(
                f"{self._shown(path)} changed both here and in the job. Yours is untouched, and "
                f"the job's is {self._shown(other)}."
            )
        return other

    def _holds(self, path: Path, entry: Entry) -> bool:
        if not path.is_file() or path.stat().st_size != entry.size or not entry.ref:
            return False
        return self._digests.put_file(path) == entry.ref

    def _shown(self, path: Path) -> str:
        return os.path.relpath(path, self._into or self._folder)
