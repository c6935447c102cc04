"""A job's working folder. It mirrors the submitter's absolute paths, so `../data` still works."""

from __future__ import annotations

import glob
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, Tree, put_file, read_tree, write_file
from jupyterlab_jobs.model.disk import replacing
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import JobSpec, folder_for

_NEVER_RETURNED = {"__pycache__"}


class Workspace:
    def __init__(self, root: Path, spec: JobSpec, store: BlobStore, scratch: Path) -> None:
        self.root = root
        self._spec = spec
        self._store = store
        self.folder = self.inside(spec.folder)
        self.notices: list[str] = []
        self.saved_whole = True
        self._as_built: dict[Path, tuple[int, ...]] = {}
        self._set_aside: dict[str, list[int]] = {}
        self._begun = scratch / "begun.json"

    def inside(self, path: str) -> Path:
        return self.root / os.path.normpath(path).lstrip("/")

    def build(self) -> None:
        inputs = read_tree(self._store, self._spec.files)
        for name, entry in inputs.items():
            path = self.inside(name)
            if entry.kind is Kind.FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            elif entry.kind is Kind.FILE:
                write_file(self._store, entry, path)
                self._as_built[path] = _identity(path.stat())
        # Links come last, so that nothing above is written through one.
        for name, entry in inputs.items():
            if entry.target:
                self.inside(name).parent.mkdir(parents=True, exist_ok=True)
                self.inside(name).symlink_to(self._link_target(entry))
        self.folder.mkdir(parents=True, exist_ok=True)
        for pattern in (*self._spec.outputs, *(upload.path for upload in self._spec.uploads)):
            (self.folder / folder_for(pattern)).mkdir(parents=True, exist_ok=True)

    def set_aside(self, paths: Iterable[Path]) -> None:
        """These are in S3 as they are now, so they come back only if they change."""
        self._set_aside |= {f"/{p.relative_to(self.root)}": _version(p.lstat()) for p in paths}

    def begin(self) -> None:
        """From here on, what differs from the inputs is the job's doing."""
        with replacing(self._begun) as file:
            file.write(json.dumps(self._set_aside).encode())

    @property
    def has_begun(self) -> bool:
        # A node's scratch folder is out of reach of whoever tidies up after a dead runner.
        return self._begun.exists() and self.root.exists()

    def outside(self) -> list[Path]:
        """What the job reads that is not in its folder."""
        inputs = read_tree(self._store, self._spec.files).values()
        mounts = [Path(entry.target).expanduser() for entry in inputs if entry.kind is Kind.MOUNT]
        return [*mounts, *map(Path, self._spec.in_place)]

    def _link_target(self, entry: Entry) -> Path | str:
        if entry.kind is Kind.LINK:
            return self.inside(entry.target) if entry.target.startswith("/") else entry.target
        if not (target := Path(entry.target).expanduser()).exists():
            raise InputError(f"{target} is to be mounted, but does not exist where the job runs.")
        return target

    def changed_in_place(self) -> list[str]:
        """The inputs that were not frozen, and are no longer as they were at submission."""
        return [
            name
            for name, mtime_ns in self._spec.in_place.items()
            if not Path(name).exists() or Path(name).stat().st_mtime_ns != mtime_ns
        ]

    def refresh(self) -> None:
        """NFS tells of what another node did to a file only once the file is opened."""
        for path in self._as_built:
            with suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def take(self, changes: Tree, whose: str) -> None:
        """Add what a worker did in a folder of its own. Where two differ, both are kept."""
        inputs = read_tree(self._store, self._spec.files) if changes else {}
        for name, entry in changes.items():
            path = self.inside(name)
            ours = self._change(path, inputs.get(name)) if os.path.lexists(path) else None
            if entry.kind is Kind.DELETED:
                if not (ours or path.is_dir()):
                    path.unlink(missing_ok=True)
                continue
            if ours and (ours.kind, ours.ref, ours.target) == (entry.kind, entry.ref, entry.target):
                continue
            if ours:
                path = path.with_name(f"{path.stem}.{whose}{path.suffix}")
                self.notices.append(
                    f"Several workers wrote {Path(name).name}. See {path.name} too."
                )
            if entry.kind is Kind.FILE:
                write_file(self._store, entry, path)
            elif entry.kind is Kind.FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            else:
                path.unlink(missing_ok=True)
                path.symlink_to(self._link_target(entry))

    def changes(self, *, of_all: bool = True) -> Tree:
        """Store what the job wrote, and note what it deleted. One worker's are not `of_all`."""
        inputs = read_tree(self._store, self._spec.files)
        with suppress(OSError, ValueError):
            self._set_aside = self._set_aside or json.loads(self._begun.read_bytes())
        made_by_us = {
            str(folder)
            for name in (*inputs, *self._set_aside, f"{self._spec.folder}/-")
            for folder in Path(name).parents
        }
        changed: Tree = {}
        for path in self._walk(self.root):
            name = f"/{path.relative_to(self.root)}"
            try:
                if name in self._set_aside and self._set_aside[name] == _version(path.lstat()):
                    continue
                entry = self._change(path, inputs.get(name))
                if entry and not (entry.kind is Kind.FOLDER and name in made_by_us):
                    changed[name] = entry
            except OSError as error:
                self._could_not_save(path, error)
        for name, entry in inputs.items():
            if entry.kind is not Kind.MOUNT and not os.path.lexists(self.inside(name)):
                changed[name] = Entry(Kind.DELETED)
        self.notices += [
            f"The output {pattern} was not written."
            for pattern in self._spec.outputs
            if of_all
            and not (self.folder / pattern).exists()
            and not glob.glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
        ]
        return changed

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _change(self, path: Path, before: Entry | None) -> Entry | None:
        status = path.lstat()
        if stat.S_ISREG(status.st_mode):
            if before and self._is_untouched(path, status, before):
                return None
            entry = put_file(self._store, path)
            return (
                None if before and (before.ref, before.mode) == (entry.ref, entry.mode) else entry
            )
        if stat.S_ISLNK(status.st_mode):
            if before and before.kind is Kind.MOUNT:
                return None
            entry = Entry(Kind.LINK, target=str(path.readlink()).removeprefix(str(self.root)))
        elif stat.S_ISDIR(status.st_mode):
            entry = Entry(Kind.FOLDER)
        else:
            return None  # a socket or a pipe
        return None if entry == before else entry

    def _is_untouched(self, path: Path, status: os.stat_result, before: Entry) -> bool:
        # After a crash only the time tells. A copy that the crash cut short is not the job's work.
        identity = _identity(status)
        return (
            status.st_mtime_ns == before.mtime_ns and self._as_built.get(path, identity) == identity
        )

    def _walk(self, top: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self._could_not_save(Path(error.filename), error)

        for folder, folders, files in os.walk(top, onerror=unreadable):
            folders[:] = [name for name in folders if name not in _NEVER_RETURNED]
            yield from (Path(folder, name) for name in (*folders, *files))

    def _could_not_save(self, path: Path, error: OSError) -> None:
        self.saved_whole = False
        self.notices.append(f"Could not save {path} ({error.strerror}). It is kept there.")


def _version(status: os.stat_result) -> list[int]:
    return [status.st_mtime_ns, status.st_size]


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Differs if another file of the same age was moved or copied into this one's place."""
    return (status.st_ino, status.st_ctime_ns, status.st_size, status.st_mode)
