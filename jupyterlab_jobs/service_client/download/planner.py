"""Decides what becomes of each path. Only a version that the job saw is replaced or deleted."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.returns import ABSENT, Step
from jupyterlab_jobs.blobs.trees import Entry, Kind
from jupyterlab_jobs.model.errors import StorageError, is_disk_full
from jupyterlab_jobs.service_client.download.changes import Request
from jupyterlab_jobs.service_client.download.databases import Database, databases_in
from jupyterlab_jobs.service_client.download.inference import MovedFolders, looks_whole
from jupyterlab_jobs.service_client.download.local_files import LocalFiles
from jupyterlab_jobs.service_client.download.other_names import OtherNames
from jupyterlab_jobs.service_client.download.plan import Case, Plan

_FOLDER = Entry(Kind.FOLDER)


class Planner:
    def __init__(self, store: BlobStore, here: LocalFiles, request: Request, scratch: Path) -> None:
        self._store = store
        self._here = here
        self._request = request
        self._scratch = scratch
        self._plan = Plan()
        self._places: dict[Path, Path] = {}  # of folders, which may have to go beside a file
        self._new_folders: set[Path] = set()
        self._gone: set[Path] = set()
        self._dealt_with: set[Path] = set()  # files that have their step
        self._moved_folders = MovedFolders(request)
        self._names = OtherNames(here, request)

    def plan(self) -> Plan:
        changes = {Path(name): entry for name, entry in sorted(self._request.changes.items())}
        for source, target in self._request.moves:
            self._move(Path(source), Path(target))
        for database in databases_in(self._store, self._here, self._request, self._scratch):
            for path in database.paths:
                changes.pop(path, None)
            with self._sparing_the_others(database.path):
                self._database(database)
        for path, entry in reversed(changes.items()):  # What a folder holds comes before it.
            if entry.kind is Kind.DELETED:
                with self._sparing_the_others(path):
                    self._delete(path)
        for path, entry in changes.items():
            with self._sparing_the_others(path):
                if entry.kind is Kind.FOLDER:
                    self._folder(path)
                    self._plan.settled.append(str(path))
                elif entry.kind is not Kind.DELETED and path not in self._dealt_with:
                    self._write(path, entry)
        return self._plan

    @contextmanager
    def _sparing_the_others(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, StorageError, sqlite3.Error) as error:
            if is_disk_full(error):
                raise
            self._plan.fail(path, error)

    def _delete(self, path: Path) -> None:
        self._plan.settled.append(str(path))
        here = ABSENT if self._is_behind_a_link(path) else self._entry(path)
        if here.kind is Kind.DELETED:
            return
        if respelled := self._names.respelled(path):
            if respelled.name != path.name:
                self._plan.steps.append(Step(str(respelled), moved_from=str(path)))
            return
        if here.kind is Kind.FOLDER:
            self._move_what_is_left(path)
            self._remove_bytecode(path)
            may_go = self._is_emptied(path)
        else:
            is_open = self._here.is_open_elsewhere(path, for_writing=True)
            may_go = self._is_as_seen(path) and not is_open
        new_names = (n for n in self._names.renamed_to(path) if n not in self._dealt_with)
        if may_go and (new := next(new_names, None)):  # A copy would lose its hard links.
            self._rename(path, new)
            self._plan.settled.append(str(new))
            self._dealt_with.add(new)
        elif may_go:
            self._remove(path)
        elif not any(kept.is_relative_to(path) for kept in self._plan.cases[Case.KEPT][-1:]):
            self._plan.cases[Case.KEPT].append(path)

    def _remove(self, path: Path) -> None:
        if not os.access(path.parent, os.W_OK):
            raise StorageError("its folder cannot be written")
        self._step(path, ABSENT)
        self._gone.add(path)
        named = self._plan.cases[Case.DELETED]
        while named and named[-1].parent == path:  # A folder stands for all that it held.
            named.pop()
        named.append(path)
        if self._names.link_count(path) > 1:
            self._plan.cases[Case.UNLINKED].append(path)

    def _remove_bytecode(self, folder: Path) -> None:
        """No job is shown it, and it alone must not keep a folder that Python would import."""
        cache = folder / "__pycache__"
        is_all = {cache} == set(folder.iterdir()) - self._gone
        if is_all and not self._request.is_reverse and self._entry(cache).kind is Kind.FOLDER:
            files = list(cache.iterdir())
            if all(file.suffix == ".pyc" for file in files):
                for path in (*files, cache):
                    self._remove(path)

    def _move_what_is_left(self, folder: Path) -> None:
        left = [path for path in folder.iterdir() if str(path) not in self._request.changes]
        if left and not self._request.is_reverse and (new := self._moved_folders.new_name(folder)):
            for path in left:
                self._move(path, new / path.name)

    def _move(self, source: Path, target: Path) -> None:
        is_taken = str(target) in self._request.changes or self._here.status(target)
        if self._here.status(source) and not is_taken:
            self._rename(source, target)
            self._plan.cases[Case.MOVED].append(target)
        elif self._request.is_reverse and self._here.status(source):
            self._plan.cases[Case.KEPT].append(source)

    def _rename(self, source: Path, target: Path) -> None:
        place = self._folder(target.parent) / target.name
        self._plan.steps.append(Step(str(place), moved_from=str(source)))
        self._gone.add(source)

    def _folder(self, path: Path) -> Path:
        """Where a folder will be. It is made if need be, as are its parents."""
        if path == path.parent or path in self._places:
            return self._places.get(path, path)
        wanted = self._request.changes.get(str(path))
        if wanted and wanted.kind is Kind.LINK:  # No walk of a folder gives that.
            raise StorageError("it lies behind a link that the job made")
        place = self._folder(path.parent) / path.name
        kind = self._entry(place).kind
        must_be_made = kind is Kind.DELETED
        if kind not in (Kind.DELETED, Kind.FOLDER):
            must_be_made = bool(wanted) and self._is_as_seen(place)
            if not (must_be_made or place.is_dir()):
                place = self._beside(place, {"": _FOLDER}, self._conflict(place))
                must_be_made = not self._here.status(place)
        if must_be_made:
            self._step(place, wanted if wanted and wanted.kind is Kind.FOLDER else _FOLDER)
            self._new_folders.add(place)
        self._places[path] = place
        return place

    def _write(self, path: Path, entry: Entry) -> None:
        place = self._folder(path.parent) / path.name
        here = self._entry(place)
        if here.kind is Kind.DELETED:
            self._step(place, entry)
        elif self._here.holds(place, entry):
            if here.mode != entry.mode != self._request.seen.get(str(path), entry).mode:
                self._step(place, entry)
        elif case := self._obstacle(place, entry):
            self._write_beside(place, {"": entry}, case)
            return
        else:
            self._step(place, entry)
            self._note_replaced(place, is_as_seen=self._may_replace(place))
            self._relink(place, entry)
        self._plan.settled.append(str(path))

    def _obstacle(self, path: Path, entry: Entry) -> Case | None:
        here, request = self._entry(path), self._request
        if here.kind in (Kind.FOLDER, Kind.MOUNT):
            was_seen = here.kind is Kind.FOLDER and self._is_as_seen(path)
            return None if was_seen and self._is_emptied(path) else self._conflict(path)
        if not (request.force or self._may_replace(path)):
            return self._conflict(path)
        if self._here.is_open_elsewhere(path, for_writing=True):
            return Case.OPEN
        is_doubtful = request.may_be_cut_off and not request.force and entry.kind is Kind.FILE
        if is_doubtful and entry.size < here.size and not looks_whole(self._store, entry):
            return Case.CUT_OFF
        return None

    def _relink(self, path: Path, entry: Entry) -> None:
        """A file that was written into changes under all its names."""
        self._dealt_with.add(path)
        if entry.kind is not Kind.FILE or entry.is_new_file:
            return
        names = [
            name for name in self._names.following(path, entry) if name not in self._dealt_with
        ]
        if len(names) + 1 < self._names.link_count(path):
            self._plan.cases[Case.UNLINKED].append(path)
        self._dealt_with.update(names)
        self._plan.settled += map(str, names)
        self._plan.steps += [
            Step(str(n), self._entry(n), entry, linked_to=str(path)) for n in names
        ]

    def _database(self, database: Database) -> None:
        """Its files are replaced, deleted or put beside all together."""
        path = database.path
        if database.is_wanted_as_it_was:
            self._plan.settled += map(str, database.paths)
            return
        is_as_seen = database.is_as_seen or (bool(database.wanted) and self._is_old_output(path))
        if not database.wanted:
            if is_as_seen and not database.is_open:
                for member in filter(self._here.status, database.paths):
                    self._remove(member)
            else:
                self._plan.cases[Case.KEPT].append(path)
        elif not (is_as_seen or self._request.force):
            self._write_beside(path, database.to_write, self._conflict(path))
            return
        elif (steps := database.steps(self._folder(path.parent) / path.name)) is None:
            self._write_beside(path, database.to_write, Case.OPEN)
            return
        else:
            self._plan.steps += steps
            if self._here.status(path):
                self._note_replaced(path, is_as_seen=is_as_seen)
        self._plan.settled += map(str, database.paths)

    def _write_beside(self, path: Path, parts: dict[str, Entry], case: Case) -> None:
        """`parts` are a file and its journals, by what they add to its name."""
        place = self._beside(path, parts, case)
        for suffix, entry in parts.items():
            if not self._here.status(member := Path(f"{place}{suffix}")):
                self._step(member, entry)

    def _beside(self, path: Path, parts: dict[str, Entry], case: Case) -> Path:
        """A name next to `path` that is free, or already holds these."""
        mark = self._request.mark
        marks = chain([mark], (f"{mark}-{number}" for number in count(2)))
        place = next(
            name
            for name in (path.with_name(f"{path.stem}.{each}{path.suffix}") for each in marks)
            if all(
                self._here.holds(Path(f"{name}{suffix}"), version)
                or not self._here.status(Path(f"{name}{suffix}"))
                for suffix, version in parts.items()
            )
        )
        self._plan.cases[case].append(place)
        return place

    def _step(self, path: Path, after: Entry) -> None:
        before = self._entry(path)
        if after.ref and before.kind is Kind.FILE and self._here.holds(path, after):
            before = replace(before, ref=after.ref)  # So only the mode is changed.
        self._plan.steps.append(Step(str(path), before, after))

    def _note_replaced(self, path: Path, *, is_as_seen: bool) -> None:
        if not is_as_seen:
            self._plan.cases[Case.FORCED].append(path)
        elif self._request.may_be_cut_off:
            self._plan.cases[Case.REPLACED].append(path)

    def _entry(self, path: Path) -> Entry:
        return ABSENT if path.parent in self._new_folders else self._here.entry(path)

    def _conflict(self, path: Path) -> Case:
        return Case.CHANGED if self._request.versions_seen(path) else Case.UNSEEN

    def _is_as_seen(self, path: Path) -> bool:
        return any(self._here.holds(path, each) for each in self._request.versions_seen(path))

    def _may_replace(self, path: Path) -> bool:
        return self._is_as_seen(path) or self._is_old_output(path)

    def _is_old_output(self, path: Path) -> bool:
        status = self._here.status(path)
        is_old = status and status.st_mtime < self._request.since
        return bool(is_old) and self._request.is_output(path)

    def _is_emptied(self, folder: Path) -> bool:
        return self._gone.issuperset(folder.iterdir())

    def _is_behind_a_link(self, path: Path) -> bool:
        """Where a folder was expected, so what the path leads to is another file altogether."""
        return any(
            str(folder) in self._request.changes and self._here.entry(folder).kind is Kind.LINK
            for folder in path.parents
        )
