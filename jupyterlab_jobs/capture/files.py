"""The files that go with a job: chosen, checked against the limits, and frozen."""

from __future__ import annotations

import glob
import os
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, Tree, put_file, put_tree
from jupyterlab_jobs.capture.ignore import Ignored
from jupyterlab_jobs.capture.options import Options
from jupyterlab_jobs.capture.urls import split_urls
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Grant
from jupyterlab_jobs.model.limits import INPUT_FILES
from jupyterlab_jobs.model.spec import folder_for
from jupyterlab_jobs.model.units import counted, format_size, listed

AUTOMATIC_BYTES = 1 << 30
AUTOMATIC_FILES = 100_000
_MOST_WATCHED = 1000
_MOST_LINKS = 40
_ON_EVERY_MACHINE = re.compile(r"/(tmp|(usr|bin|etc)(/.*)?)")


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
    def __init__(self, folder: Path, options: Options, grant: Grant, home: Path) -> None:
        self.folder = folder
        self.is_remote = grant.is_remote
        self.items: list[Item] = []
        self.mounts: dict[Path, str] = {}
        self.in_place: set[Path] = set()
        self.left_out: set[Path] = set()
        self.notices: list[str] = []
        # Results of an earlier run. If they were sent, they could pass for this one's.
        self.withheld: set[Path] = set()
        self._shared = [Path(path).resolve() for path in grant.shared_paths]
        self._ignored = Ignored(home)
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._links: dict[Path, str] = {}
        self._walked: set[Path] = set()
        inputs, self.downloads = split_urls("--input", options.input)
        outputs, self.uploads = split_urls("--output", options.output)
        # What S3 gives is not to be mixed with what lies here under the same name.
        self._fetched = {
            self.absolute(each.path) for each in self.downloads if not glob.has_magic(each.url)
        } - {folder, *folder.parents}
        for mount in options.mount:
            self._mount(mount)
        for pattern in inputs:
            self._input(pattern)
        self.outputs = [_local(pattern, "--output") for pattern in outputs]
        for pattern in self.outputs:
            if not pattern.startswith("/"):
                self._folders.add(self._follow(self.absolute(folder_for(pattern))))

    def absolute(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.folder / path).replace("//", "/"))

    def shown(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def add(
        self, path: Path, why: str, *, is_module: bool = False, asked_for: bool = False
    ) -> None:
        if self._is_mounted(path) or (self._is_withheld(path) and not (asked_for or is_module)):
            return
        is_folder = path.is_dir()
        is_listed = self._ignored.is_listed(path, is_folder=is_folder)
        # A file that is named outright is wanted wherever it lies.
        is_clutter = is_folder and self._ignored.is_clutter(path, is_folder=True)
        if not asked_for and (is_listed or is_clutter):
            if is_listed and path not in self.left_out and not self._has(path):
                self.notices.append(
                    f"{self.shown(path)} is {why}, but .jobsignore leaves it out. "
                    f"To send it anyway, add --input {self.shown(path)}."
                )
            self.left_out.add(path)
            return
        item = Item(path, why, is_module, asked_for)
        for file, size in self._walk(item, path, self._follow(path), use_list=not is_listed):
            item.files[file] = size
            self._files.add(file)
            if len(item.files) > AUTOMATIC_FILES and not asked_for:
                break
        if item.files:
            self.items.append(item)

    def chosen_in(self, path: Path) -> list[Path]:
        real = path.resolve()
        if not real.is_dir():
            return [real] if real in self._files else []
        return [file for file in self._files if file.is_relative_to(real)]

    def add_folder_of(self, path: Path) -> None:
        """The job may be about to write `path`, so the folder that it lies in must be there."""
        parent = Path(folder_for(str(path)))
        if parent != self.folder and os.path.isdir(parent):  # noqa: PTH112
            real = self._follow(parent)
            if not self._mounts_if_shared(real):
                self._folders.add(real)

    def versions_in_place(self) -> dict[str, int]:
        """The times of the files that are not frozen, so that the job can say if one changed."""
        return {
            str(path): path.stat().st_mtime_ns
            for path in sorted(self.in_place)[:_MOST_WATCHED]
            if path.is_file() and not self.is_remote
        }

    def warn_of_absolute_paths(self, code: str) -> None:
        """On another machine. A path in a variable is led to its copy; one in `code` is not."""
        names = sorted(
            str(path)
            for path in self.in_place
            if (str(path) in code or not (path == self.folder or self._is_relocated(path)))
            and not any(map(path.resolve().is_relative_to, self._shared))
            and not self._is_mounted(path)
            and not any(map(path.is_relative_to, self.mounts.values()))
            and not path.is_relative_to(sys.prefix)
            and not _ON_EVERY_MACHINE.fullmatch(str(path))
        )
        if names:
            self.notices.append(
                f"The job runs on another machine, where {listed(names, 3)} may be missing or "
                f"differ. A relative path is sent. If it is there already, add --mount {names[0]}."
            )

    def freeze(self, store: BlobStore) -> str | None:
        self._check_limits()
        tree: Tree = {
            str(path): Entry(Kind.FOLDER) for path in self._folders if not self._is_mounted(path)
        }
        for path, target in self._links.items():
            if not self._is_mounted(path):
                tree[str(path)] = Entry(Kind.LINK, target=target)
        for path in self._files:
            try:
                if not self._is_mounted(path):
                    tree[str(path)] = put_file(store, path)
            except (PermissionError, FileNotFoundError) as error:
                self.notices.append(f"{self.shown(path)} could not be read: {error.strerror}.")
        for path, target in self.mounts.items():
            if not self._is_mounted(path.parent):
                tree[str(path)] = Entry(Kind.MOUNT, target=target)
        return put_tree(store, tree)

    def _walk(
        self, item: Item, named: Path, real: Path, *, use_list: bool
    ) -> Iterator[tuple[Path, int]]:
        """`named` is the path as the user would write it, and `real` is where its links lead."""
        if self._has(real) or self._is_mounted(real):
            return
        if named in self.withheld and not (item.asked_for or item.is_module):
            return
        if not item.is_module and self._mounts_if_shared(real):
            return
        try:
            status = real.stat()
            children = sorted(real.iterdir()) if stat.S_ISDIR(status.st_mode) else []
        except OSError as error:
            self.notices.append(f"{self.shown(named)} could not be read: {error.strerror}.")
            return
        if stat.S_ISREG(status.st_mode):
            yield real, status.st_size
        elif stat.S_ISDIR(status.st_mode):
            self._folders.add(real)
            self._walked.add(real)
        for child in children:
            if not self._leaves_out(named / child.name, child.is_dir(), use_list):
                target = self._follow(child) if child.is_symlink() else child
                if target == child or not self.folder.is_relative_to(target):
                    yield from self._walk(item, named / child.name, target, use_list=use_list)

    def _follow(self, path: Path) -> Path:
        """Where `path` leads. Each link on the way travels as a link, so the job can change it."""
        for _ in range(_MOST_LINKS):
            steps = (*reversed(path.parents), path)
            link = next((step for step in steps if step in self.mounts or step.is_symlink()), None)
            if link is None or link in self.mounts:
                break
            self._links[link] = str(link.readlink())
            path = self.absolute(link.parent / link.readlink() / path.relative_to(link))
        return path

    def _is_relocated(self, path: Path) -> bool:
        return path.is_relative_to(self.folder) and self._has(path.resolve())

    def _has(self, path: Path) -> bool:
        return path in self._files or path in self._walked

    def _leaves_out(self, path: Path, is_folder: bool, use_list: bool) -> bool:
        is_listed = use_list and self._ignored.is_listed(path, is_folder=is_folder)
        if leave := is_listed or self._ignored.is_clutter(path, is_folder=is_folder):
            self.left_out.add(path)
        return leave

    def _is_mounted(self, path: Path) -> bool:
        return bool(self.mounts or self._fetched) and any(
            place in self.mounts or place in self._fetched for place in (path, *path.parents)
        )

    def _is_withheld(self, path: Path) -> bool:
        return not self.withheld.isdisjoint((path, *path.parents))

    def _mounts_if_shared(self, real: Path) -> bool:
        is_shared = any(map(real.is_relative_to, self._shared)) and not self.folder.is_relative_to(
            real
        )
        if is_shared:
            self.mounts[real] = str(real)
        return is_shared

    def _mount(self, text: str) -> None:
        here, _, there = (text, "", "") if self.absolute(text).exists() else text.partition("=")
        path = self.absolute(_local(here, "--mount"))
        target = self.absolute(_local(there, "--mount")) if there else path
        if self.is_remote and there.startswith("~"):  # the home of the account over there
            target = Path(there)
        if target != path and Path(here).expanduser().is_absolute():
            raise InputError(
                f"--mount {text}: an absolute path means the same in the job as here, so it cannot "
                f"lead elsewhere. Use a relative one, as in --mount {path.name}={there}."
            )
        if not (self.is_remote or target.exists()):
            raise InputError(f"--mount {text}: {target} does not exist.")
        self.mounts[self._follow(path.parent) / path.name] = str(target)

    def _input(self, pattern: str) -> None:
        path = self.absolute(expanded := _local(pattern, "--input"))
        matches = [path] if path.exists() else self.matching(expanded)
        if not matches:
            raise InputError(f"--input {pattern}: nothing in {self.folder} matches it.")
        for match in matches:
            self.add(match, "--input", asked_for=True)
        if expanded.startswith(
            "/"
        ):  # The copy serves only code that reaches it by a relative path.
            self.in_place.update(matches)

    def matching(self, pattern: str) -> list[Path]:
        found = glob.glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
        return sorted(map(self.absolute, found))

    def _check_limits(self) -> None:
        if len(self._files) > INPUT_FILES:
            most = max(self.items, key=lambda item: len(item.files))
            raise InputError(
                f"A job takes at most {INPUT_FILES:,} files, and {self.shown(most.path)} alone has "
                f"{len(most.files):,}. Link it with --mount, or pack it into one archive."
            )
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


def _local(path: str, option: str) -> str:
    if not path or "://" in path:
        raise InputError(f"{option} takes a path on this machine, not {path!r}.")
    return os.path.expanduser(path)  # noqa: PTH111
