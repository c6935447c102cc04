"""The files that go with a job: chosen, checked against the limits, and frozen."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, Tree, put_file, put_tree
from jupyterlab_jobs.capture.ignore import Ignored
from jupyterlab_jobs.capture.options import Options
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.units import counted, format_size

AUTOMATIC_BYTES = 1 << 30
AUTOMATIC_FILES = 100_000
_MOST_WATCHED = 1000


@dataclass
class Item:
    """One reason to send something: a file, a folder or a module."""

    path: Path
    why: str
    is_module: bool = False
    asked_for: bool = False
    files: dict[Path, int] = field(default_factory=dict)  # with their sizes

    @property
    def size(self) -> int:
        return sum(self.files.values())


class Files:
    def __init__(self, folder: Path, options: Options, shared_paths: list[str], home: Path) -> None:
        self.folder = folder
        self.items: list[Item] = []
        self.links: dict[Path, str] = {}
        self.in_place: set[Path] = set()
        self.left_out: set[Path] = set()
        self.notices: list[str] = []
        self._shared = [Path(path).resolve() for path in shared_paths]
        self._ignored = Ignored(home)
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._added: set[Path] = set()
        for mount in options.mount:
            self._mount(mount)
        for pattern in options.input:
            self._input(pattern)
        self.outputs = [
            str(self.absolute(_local(pattern, "--output"))) for pattern in options.output
        ]
        for pattern, path in zip(options.output, map(Path, self.outputs), strict=True):
            self._folders.add(path if pattern.endswith("/") else literal_parent(path))

    def absolute(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.folder / path).replace("//", "/"))

    def shown(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def add(
        self, path: Path, why: str, *, is_module: bool = False, asked_for: bool = False
    ) -> list[Path]:
        """Returns the files that were not already chosen."""
        if path in self._added or self._is_linked(path):
            return []
        self._added.add(path)
        is_folder = path.is_dir()
        listed = self._ignored.is_listed(path, is_folder=is_folder)
        if not asked_for and (listed or self._is_in_clutter(path, is_folder)):
            self.left_out.add(path)
            if listed:
                self.notices.append(
                    f"{self.shown(path)} is {why}, but .jobsignore leaves it out. "
                    f"To send it anyway, add --input {self.shown(path)}."
                )
            return []
        item = Item(path, why, is_module, asked_for)
        for file, size in self._walk(item, path, frozenset(), use_list=not listed):
            item.files[file] = size
            self._files.add(file)
            if len(item.files) > AUTOMATIC_FILES and not asked_for:
                break
        if item.files:
            self.items.append(item)
        return list(item.files)

    def add_folder_of(self, path: Path) -> None:
        """The job may be about to write `path`, so the folder that it lies in must be there."""
        parent = literal_parent(path)
        if parent != self.folder and os.path.isdir(parent) and not self._is_linked(parent):  # noqa: PTH112
            if self._is_shared(parent) and not self.folder.is_relative_to(parent):
                self.links[parent] = str(parent.resolve())
            else:
                self._folders.add(parent)

    def versions_in_place(self) -> dict[str, int]:
        """The times of the files that are not frozen, so that the job can say if one changed."""
        return {
            str(path): path.stat().st_mtime_ns
            for path in sorted(self.in_place)[:_MOST_WATCHED]
            if path.is_file()
        }

    def freeze(self, store: BlobStore) -> str | None:
        self._check_limits()
        tree: Tree = {
            str(path): Entry(Kind.FOLDER) for path in self._folders if not self._is_linked(path)
        }
        for path in self._files:
            try:
                if not self._is_linked(path):
                    tree[str(path)] = put_file(store, path)
            except (PermissionError, FileNotFoundError) as error:
                self.notices.append(f"{self.shown(path)} could not be read: {error.strerror}.")
        for path, target in self.links.items():
            if not any(parent in self.links for parent in path.parents):
                tree[str(path)] = Entry(Kind.LINK, target=target)
        return put_tree(store, tree)

    def _walk(
        self, item: Item, path: Path, above: frozenset[int], *, use_list: bool
    ) -> Iterator[tuple[Path, int]]:
        """Follows links, since their targets will not be there, but not round a loop."""
        if path in self.links or path in self._files:
            return
        try:
            status = path.stat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if path != item.path and self._leaves_out(path, is_folder, use_list):
                return
            if (
                not item.is_module
                and self._is_shared(path)
                and not self.folder.is_relative_to(path)
            ):
                self.links[path] = str(path.resolve())
                return
            children = sorted(path.iterdir()) if is_folder and status.st_ino not in above else []
        except OSError as error:
            self.notices.append(f"{self.shown(path)} could not be read: {error.strerror}.")
            return
        if stat.S_ISREG(status.st_mode):
            yield path, status.st_size
        elif is_folder:
            self._folders.add(path)
        for child in children:
            yield from self._walk(item, child, above | {status.st_ino}, use_list=use_list)

    def _leaves_out(self, path: Path, is_folder: bool, use_list: bool) -> bool:
        listed = use_list and self._ignored.is_listed(path, is_folder=is_folder)
        if leave := listed or self._ignored.is_clutter(path, is_folder=is_folder):
            self.left_out.add(path)
        return leave

    def _is_in_clutter(self, path: Path, is_folder: bool) -> bool:
        """A file that is named outright is wanted wherever it lies."""
        return is_folder and self._ignored.is_clutter(path, is_folder=True)

    def _is_linked(self, path: Path) -> bool:
        return bool(self.links) and any(place in self.links for place in (path, *path.parents))

    def _is_shared(self, path: Path) -> bool:
        return bool(self._shared) and any(map(path.resolve().is_relative_to, self._shared))

    def _mount(self, text: str) -> None:
        here, _, there = (text, "", "") if self.absolute(text).exists() else text.partition("=")
        path = self.absolute(_local(here, "--mount"))
        target = self.absolute(_local(there, "--mount")) if there else path
        if target != path and Path(here).expanduser().is_absolute():
            raise InputError(
                f"--mount {text}: an absolute path means the same in the job as here, so it cannot "
                f"lead elsewhere. Use a relative one, as in --mount {path.name}={there}."
            )
        if not target.exists():
            raise InputError(f"--mount {text}: {target} does not exist.")
        self.links[path] = str(target)

    def _input(self, pattern: str) -> None:
        path = self.absolute(expanded := _local(pattern, "--input"))
        matches = [path] if path.exists() else self.matching(expanded)
        if not matches:
            raise InputError(f"--input {pattern}: nothing in {self.folder} matches it.")
        for match in matches:
            self.add(match, "--input", asked_for=True)

    def matching(self, pattern: str) -> list[Path]:
        found = glob.glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
        return sorted(map(self.absolute, found))

    def _check_limits(self) -> None:
        found = sorted(
            (item for item in self.items if not item.asked_for), key=lambda item: -item.size
        )
        size, count = sum(item.size for item in found), sum(len(item.files) for item in found)
        if size <= AUTOMATIC_BYTES and count <= AUTOMATIC_FILES:
            return
        largest = "".join(
            f"\n  {self.shown(item.path)}: {format_size(item.size)} in "
            f"{counted(len(item.files), 'file')}, {item.why}"
            for item in found[:5]
        )
        name = self.shown(found[0].path)
        raise InputError(
            f"The files found for this job pass the limit for sending unasked, which is "
            f"{format_size(AUTOMATIC_BYTES)} or {AUTOMATIC_FILES:,} files. The largest:{largest}\n"
            f"Use --mount {name} to link it without a copy, --input {name} to copy it anyway, or "
            "list it in .jobsignore."
        )


def literal_parent(path: Path) -> Path:
    """The nearest folder above `path` that holds no wildcard."""
    return next(
        parent for parent in path.parents if not glob.has_magic(str(parent)) or parent.is_dir()
    )


def _local(path: str, option: str) -> str:
    if not path or "://" in path:
        raise InputError(f"{option} takes a path on this machine, not {path!r}.")
    return os.path.expanduser(path)  # noqa: PTH111
