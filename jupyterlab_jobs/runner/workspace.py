"""A job's working folder. It mirrors the submitter's absolute paths, so `../data` still works."""

from __future__ import annotations

import glob
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, Tree, put_file, read_tree, write_file
from jupyterlab_jobs.folders import git
from jupyterlab_jobs.folders.databases import JOURNALS, database_of
from jupyterlab_jobs.folders.listing import folders_of, is_mirrored
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import JobSpec, folder_of_output
from jupyterlab_jobs.runner.unsent.ledger import Ledger, starts_blank
from jupyterlab_jobs.util.disk import atomic_write, remove_tree

_NEVER_RETURNED = {"__pycache__"}
_DAY_NS = 86_400 * 10**9


class Workspace:
    def __init__(self, root: Path, spec: JobSpec, store: BlobStore, scratch: Path) -> None:
        self.root = root
        self.spec = spec
        self._store = store
        self.folder = self.inside(spec.folder)
        self.notices: list[str] = []
        self.saved_whole = True
        self.ledger = Ledger(root.with_name(f"{root.name}.jsonl"))
        self._as_built: dict[Path, tuple[int, ...]] = {}
        self._set_aside: dict[str, list[int]] = {}
        self._begun = scratch / "begun.json"
        self._oldest_ns: int | None = None

    def inside(self, path: str) -> Path:
        return self.root / os.path.normpath(path).lstrip("/")

    @cached_property
    def laid(self) -> Tree:
        """What it is built from: the inputs, and what the last attempt left."""
        tree = self._inputs | self._carried
        return {name: tree[name] for name in sorted(tree) if tree[name].kind is not Kind.DELETED}

    @cached_property
    def _inputs(self) -> Tree:
        return read_tree(self._store, self.spec.files)

    @cached_property
    def _carried(self) -> Tree:
        return read_tree(self._store, self.spec.carried)

    @property
    def runs_in_place(self) -> bool:
        """Whether the job's own folder is a link to the real one."""
        folder = Path(self.spec.folder)
        entries = (self._inputs.get(str(each)) for each in (folder, *folder.parents))
        return any(entry and entry.kind is Kind.MOUNT for entry in entries)

    def build(self, *, is_intercepted: bool, may_be_purged: bool) -> None:
        if may_be_purged and not is_intercepted:  # Nothing could tell a purge from the job's doing.
            self._oldest_ns = time.time_ns() - _DAY_NS
        self.root.mkdir(parents=True, exist_ok=True)
        self.ledger.begin(sees_removals=is_intercepted and not self.runs_in_place)
        if gone := self._carried.keys() - self.laid.keys():
            self.ledger.note_removed(gone)
        for name, entry in self.laid.items():
            path = self.inside(name)
            if entry.kind is Kind.FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            elif entry.kind is Kind.FILE:
                write_file(
                    self._store, replace(entry, mtime_ns=self.time_for(entry.mtime_ns)), path
                )
                self.note_built(name)
        # Links come last, so that nothing above is written through one.
        for name, entry in self.laid.items():
            if entry.target:
                self.inside(name).parent.mkdir(parents=True, exist_ok=True)
                self.inside(name).symlink_to(self._link_target(entry))
        for folder in (self.spec.folder, *self.spec.unsent.searched):
            self.inside(folder).mkdir(parents=True, exist_ok=True)
        for pattern in (*self.spec.outputs, *(upload.path for upload in self.spec.uploads)):
            (self.folder / folder_of_output(pattern)).mkdir(parents=True, exist_ok=True)

    def note_built(self, name: str) -> None:
        """This file has its content, and the job has not yet started."""
        path = self.inside(name)
        self._as_built[path] = _identity(path.stat())

    def time_for(self, mtime_ns: int) -> int:
        """The time of a copy. Sites purge by age, so old files may pass for recent, in order."""
        if self._oldest_ns is None or mtime_ns >= self._oldest_ns:
            return mtime_ns
        return self._oldest_ns - (self._oldest_ns - mtime_ns) // 10_000

    def set_aside(self, paths: Iterable[Path]) -> None:
        """These are in S3 as they are now, so they come back only if they change."""
        self._set_aside |= {f"/{p.relative_to(self.root)}": _version(p.lstat()) for p in paths}

    def begin(self) -> None:
        """From here on, what differs from the inputs is the job's doing."""
        with atomic_write(self._begun) as file:
            file.write(json.dumps(self._set_aside).encode())

    @property
    def has_begun(self) -> bool:
        # A node's scratch folder is out of reach of whoever tidies up after a dead runner.
        return self._begun.exists() and self.root.exists()

    def outside(self) -> list[Path]:
        """What the job reads that is not in its folder."""
        inputs = (self._inputs | self.ledger.shown).values()
        mounts = [Path(entry.target).expanduser() for entry in inputs if entry.kind is Kind.MOUNT]
        return [*mounts, *map(Path, self.spec.in_place)]

    def _link_target(self, entry: Entry) -> Path | str:
        if entry.kind is Kind.LINK:
            return self.inside(entry.target) if is_mirrored(entry.target) else entry.target
        if not (target := Path(entry.target).expanduser()).exists():
            raise InputError(f"{target} is to be mounted, but does not exist where the job runs.")
        return target

    def changed_in_place(self) -> list[str]:
        """The inputs that were not frozen, and are no longer as they were at submission."""
        return [
            name
            for name, mtime_ns in self.spec.in_place.items()
            if not Path(name).exists() or Path(name).stat().st_mtime_ns != mtime_ns
        ]

    def refresh(self) -> None:
        """NFS tells of what another node did to a file only once the file is opened."""
        for path in self._as_built:
            with suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def take(self, changes: Tree, whose: str) -> None:
        """Add what a worker did in a folder of its own. Where two differ, both are kept."""
        for name, entry in changes.items():
            path = self.inside(name)
            ours = self._change(name, path) if os.path.lexists(path) else None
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

    def changes(self) -> Tree:
        """Store what the job wrote, and note what it deleted."""
        with suppress(OSError, ValueError):
            self._set_aside = self._set_aside or json.loads(self._begun.read_bytes())
        ours = (self.spec.folder, *self.spec.unsent.searched)
        made_by_us = folders_of((*self._inputs, *self._set_aside)) | folders_of(ours) | {*ours}
        changed: Tree = {}
        kept: set[str] = set()  # the originals of stubs that were moved
        for name, path in self._walk():
            try:
                status = os.lstat(path)
                if self._set_aside.get(name) == _version(status):
                    continue
                if original := self._original_of(name, path, status):
                    kept |= {original, *folders_of([original])} if original != name else set()
                    continue
                # The results of an attempt hold the work of those before it.
                entry = self._change(name, Path(path)) or self._carried.get(name)
                if entry and not (entry.kind is Kind.FOLDER and name in made_by_us):
                    changed[name] = entry
            except OSError as error:
                self._could_not_save(Path(path), error)
        deleted = dict.fromkeys(set(self._deleted()) - kept, Entry(Kind.DELETED))
        return changed | self._databases_of(changed) | deleted

    def remove_stubs(self) -> None:
        """Once the job has ended, so that nothing else that reads its folder takes their zeros."""
        found = ((self._original_of(name, p, os.lstat(p)), p) for name, p in self._walk())
        stubs = [(original, path) for original, path in found if original]
        for _, path in stubs:
            os.unlink(path)  # noqa: PTH108
        self.ledger.note_withdrawn({original for original, _ in stubs})

    def seen(self, changes: Tree) -> Tree:
        """The submitter's unsent files that `changes` bear on, as the job found them."""
        names = {*changes, *folders_of(changes)}
        for name in map(database_of, changes):
            names.update(name + ending for ending in ("", *JOURNALS))
        found = {name: self.ledger.shown[name] for name in names if self.ledger.was_seen(name)}
        return read_tree(self._store, self.spec.carried_seen) | found

    def note_missing_outputs(self, changes: Tree) -> None:
        def is_written(pattern: str) -> bool:
            matches = glob.glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
            paths = [self.folder / match for match in (pattern, *matches)]
            names = (os.path.normpath(Path(self.spec.folder, each)) for each in (pattern, *matches))
            return any(
                path.exists()
                and (name in changes or name not in self.ledger.shown or path.is_dir())
                for name, path in zip(names, paths, strict=True)
            )

        missing = [pattern for pattern in self.spec.outputs if not is_written(pattern)]
        self.notices += [f"The output {pattern} was not written." for pattern in missing]

    def keep_uploaded(self) -> None:
        """Count what was uploaded among the changes after all, for the attempt that follows."""
        self._set_aside = {}

    def remove(self) -> None:
        remove_tree(self.root)
        self.ledger.path.unlink(missing_ok=True)

    def _databases_of(self, changed: Tree) -> Tree:
        """Those of which only the journal has changed. It is of no use alone, as in a sweep."""
        found: Tree = {}
        for name in {database_of(name) for name, e in changed.items() if e.size} - changed.keys():
            with suppress(OSError):
                status = (path := self.inside(name)).lstat()
                if stat.S_ISREG(status.st_mode) and not self._original_of(name, path, status):
                    found[name] = put_file(self._store, path)
        return found

    def _deleted(self) -> Iterator[str]:
        """Where the job's own removals are known, what vanished in another way is not one."""
        ledger = self.ledger
        before = self._inputs | ledger.shown | self._carried
        for name in before.keys() & ledger.removed if ledger.sees_removals else before:
            if before[name].kind is not Kind.MOUNT and not os.path.lexists(self.inside(name)):
                yield name

    def _original_of(self, name: str, path: str | Path, status: os.stat_result) -> str | None:
        """If this is a stub. A job that is not intercepted may have moved it, or added to it."""
        ledger = self.ledger
        if ledger.is_stub(name, path, status):
            return name
        if ledger.sees_removals or not stat.S_ISREG(status.st_mode):
            return None
        if (stub := ledger.stubs.get(name)) and starts_blank(path, stub[0]):
            return name
        original = self._stubs_by_version.get((status.st_size, status.st_mtime_ns))
        return original if original in ledger.stubs and starts_blank(path, status.st_size) else None

    @cached_property
    def _stubs_by_version(self) -> dict[tuple[int, int], str]:
        return {version: name for name, version in self.ledger.stubs.items()}

    def _change(self, name: str, path: Path) -> Entry | None:
        """Against what we put there."""
        status, before = path.lstat(), self.laid.get(name) or self.ledger.shown.get(name)
        if stat.S_ISREG(status.st_mode):
            if before and self._is_untouched(name, path, status, before):
                return None
            entry = put_file(self._store, path)
            if before and self._has_same_content(name, before, entry):
                return None
            return replace(
                entry, is_new_file=bool(before) and self._is_replaced(name, path, status)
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

    def _is_untouched(self, name: str, path: Path, status: os.stat_result, before: Entry) -> bool:
        if name in self.ledger.stubs:
            return bool(self._original_of(name, path, status))
        if path in self._as_built:
            return self._as_built[path] == _identity(status)
        # A fetched file, or any after a crash. A copy that was cut short is not the job's work.
        version = (self.time_for(before.mtime_ns), before.size, before.mode & 0o777)
        is_alike = (status.st_mtime_ns, status.st_size, status.st_mode & 0o777) == version
        return is_alike and not self.ledger.was_written(name)

    def _has_same_content(self, name: str, before: Entry, after: Entry) -> bool:
        if name.endswith(git.INDEX) and before.ref:
            old, new = (git.staged(self._store.read(each.ref)) for each in (before, after))
            return old == new
        return (before.ref, before.mode) == (after.ref, after.mode)

    def _is_replaced(self, name: str, path: Path, status: os.stat_result) -> bool:
        """By another file, as `sed -i` does, and not written into."""
        inode = self._as_built.get(path, [status.st_ino])[0]
        return name in self.ledger.removed or inode != status.st_ino

    def _walk(self) -> Iterator[tuple[str, str]]:
        """Each path as the submitter has it, and as it is here."""

        def unreadable(error: OSError) -> None:
            if error.filename.removeprefix(str(self.root)) not in self.ledger.unlisted:
                self._could_not_save(Path(error.filename), error)

        for folder, folders, files in os.walk(self.root, onerror=unreadable):
            folders[:] = [name for name in folders if name not in _NEVER_RETURNED]
            there = folder.removeprefix(str(self.root))
            yield from ((f"{there}/{name}", f"{folder}/{name}") for name in (*folders, *files))

    def _could_not_save(self, path: Path, error: OSError) -> None:
        self.saved_whole = False
        self.notices.append(f"Could not save {path} ({error.strerror}). It is kept there.")


def _version(status: os.stat_result) -> list[int]:
    return [status.st_mtime_ns, status.st_size]


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Differs if another file of the same age was moved or copied into this one's place."""
    return (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_mode)
