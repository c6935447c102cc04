"""The files that go with a job: chosen, checked against the limits, and frozen."""

from __future__ import annotations

import glob
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, Tree, put_file, put_tree
from jupyterlab_jobs.capture.inputs.s3 import split_urls
from jupyterlab_jobs.folders.checkpoints import is_output_folder, older_checkpoints
from jupyterlab_jobs.folders.databases import JOURNALS, database_of
from jupyterlab_jobs.folders.ignore import REASON_IGNORED, REASON_SECRET, IgnoreRules, is_clutter
from jupyterlab_jobs.folders.listing import MAX_SYMLINKS, entry_of
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.limits import INPUT_FILES
from jupyterlab_jobs.model.spec import UnsentFiles, folder_of_output
from jupyterlab_jobs.model.text.units import format_count, format_list, format_size
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.secrets.patterns import is_secret_file
from jupyterlab_jobs.util.host import IS_LINUX

AUTOMATIC_BYTES = 1 << 30
AUTOMATIC_FILES = 100_000
_SMALL_OUTPUT = 1 << 20
_MOST_WATCHED = 1000
_ON_EVERY_MACHINE = re.compile(r"/(tmp|(usr|bin|etc)(/.*)?)")
# These gain rights, which a filtered process cannot, or have another process start their work.
_ESCAPES = (
    r"""(?m)(^|[!;&|("'`]|(?<!\w)(-c|then|do)\s)\s*(/[\w/]*/)?"""
    r"""(sudo|doas|fusermount3?|apptainer|singularity|podman|docker|srun|pbsdsh)([\s"']|$)"""
)
_RESUMES = r"(?i)resume|ckpt|checkpoint"
_CLUTTER = "it is a cache, an environment or version control"
_OUTPUT = "it is earlier output, and is fetched if the job opens it"
_TOO_LARGE = "it is too large to send unasked, so the job fetches what it opens"


@dataclass
class Item:
    """One reason to send something: a file, a folder or a module."""

    path: Path
    why: str
    is_module: bool = False
    asked_for: bool = False
    files: dict[Path, int] = field(default_factory=dict)  # with their sizes
    folders: set[Path] = field(default_factory=set)
    left_out: dict[Path, str] = field(default_factory=dict)  # with the reasons
    is_output: bool = False
    largest: float = float("inf")  # of the files in it that go

    @property
    def size(self) -> int:
        return sum(self.files.values())


class Files:
    """What is chosen here is frozen. The job fetches any other file when it opens it."""

    def __init__(
        self, folder: Path, options: Options, grant: ResolvedPlacement, home: Path, code: str = ""
    ) -> None:
        self.folder = folder
        self.is_remote = grant.is_remote
        self.items: list[Item] = []
        self.mounts: dict[Path, str] = {}
        self.in_place: set[Path] = set()
        self.searched: set[Path] = set()
        self.left_out: dict[Path, str] = {}  # with the reasons
        self.notices: list[str] = []
        # Results of an earlier run. If the job saw them, they could pass for this one's.
        self.withheld: set[Path] = set()
        self._escapes = False
        self.note_code(code)
        is_alone = not (options.team or options.image)
        self._fetches = is_alone and (grant.relays_requests if grant.is_remote else IS_LINUX)
        # Nobody may be here to answer by the time that it runs.
        self._is_unattended = grant.is_remote and bool(options.detaches or options.cron)
        self._resumes = grant.is_remote and bool(re.search(_RESUMES, code))
        self._shared = [Path(path).resolve() for path in grant.shared_paths]
        self._ignored = IgnoreRules()
        self._home = home
        self._files: set[Path] = set()
        self._folders: set[Path] = set()
        self._links: dict[Path, str] = {}
        self._added: set[Path] = set()
        self._whole: set[Path] = set()
        self._room = (AUTOMATIC_BYTES, AUTOMATIC_FILES)
        inputs, self.downloads = split_urls("--input", options.input)
        outputs, self.uploads = split_urls("--output", options.output)
        # What S3 gives is not to be mixed with what lies here under the same name.
        self._fetched = {
            self.absolute(each.path) for each in self.downloads if not glob.has_magic(each.url)
        } - {folder, *folder.parents}
        self._named_outright = {self.absolute(os.path.expanduser(each)) for each in inputs}  # noqa: PTH111
        for mount in options.mount:
            self._mount(mount)
        for pattern in inputs:
            self._input(pattern)
        self.outputs = [_local(pattern, "--output") for pattern in outputs]
        for pattern in self.outputs:
            if not pattern.startswith("/"):
                self._folders.add(self._follow(self.absolute(folder_of_output(pattern))))

    @property
    def can_fetch(self) -> bool:
        return self._fetches and not self._escapes

    @property
    def _may_rely_on_fetching(self) -> bool:
        return self.can_fetch and not self._is_unattended

    def note_code(self, code: str) -> None:
        self._escapes = self._escapes or bool(re.search(_ESCAPES, code))

    @property
    def unsent(self) -> UnsentFiles:
        tops = [path for path in self._whole if path.parent not in self._whole]
        real = {path.resolve() for path in self.searched} - {self.folder}
        searched = [path for path in real if not self._is_mounted(path)]
        places = (tops, self.withheld - self._files, searched, self._shared)
        whole, withheld, looked_in, shared = (sorted(map(str, paths)) for paths in places)
        return UnsentFiles(whole, withheld, looked_in, shared, self._escapes)

    def absolute(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.folder / path).replace("//", "/"))

    def shown(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def add(
        self, path: Path, why: str, *, is_module: bool = False, asked_for: bool = False
    ) -> None:
        if self._is_mounted(path) or (self._is_withheld(path) and not (asked_for or is_module)):
            return
        if path in self._added and not asked_for:
            return
        self._added.add(path)
        is_folder = path.is_dir()
        is_listed = self._ignored.is_listed(path, is_folder=is_folder)
        # A file that is named outright is wanted wherever it lies.
        if not asked_for and (is_listed or (is_folder and self._is_clutter(path, is_folder=True))):
            if not self._has(path):
                self._leave_out(path, REASON_IGNORED if is_listed else _CLUTTER, why)
            return
        is_output = is_folder and not (asked_for or is_module) and is_output_folder(path)
        item = Item(path, why, is_module, asked_for, is_output=is_output)
        if is_output and self._may_rely_on_fetching and not self._resumes:
            item.largest = _SMALL_OUTPUT
        fits = self._gather(item, use_list=not is_listed)
        if is_output and not fits:
            item = Item(path, why, is_output=True, largest=_SMALL_OUTPUT)
            fits = self._gather(item, use_list=not is_listed)
        if fits:
            self._take(item)
        elif is_output or (self._may_rely_on_fetching and not is_module):
            self._leave_out(path, _TOO_LARGE, why)
        else:
            raise self._too_much(item)

    def chosen_in(self, path: Path) -> list[Path]:
        real = path.resolve()
        if not real.is_dir():
            return [real] if real in self._files else []
        return [file for file in self._files if file.is_relative_to(real)]

    def add_folder_of(self, path: Path) -> None:
        """The job may be about to write `path`, so the folder that it lies in must be there."""
        parent = Path(folder_of_output(str(path)))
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
                f"The job runs on another machine, where {format_list(names, 3)} may be missing or "
                f"differ. A relative path is sent. If it is there already, add --mount {names[0]}."
            )

    def freeze(self, store: BlobStore) -> str | None:
        if len(self._files) > INPUT_FILES:
            most = max(self.items, key=lambda item: len(item.files))
            raise InputError(
                f"A job takes at most {INPUT_FILES:,} files, and {self.shown(most.path)} alone has "
                f"{len(most.files):,}. Link it with --mount, or pack it into one archive."
            )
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

    def _gather(self, item: Item, *, use_list: bool) -> bool:
        """False as soon as it is more than may go unasked."""
        room, places = self._room
        for file, size in self._walk(item, item.path, self._follow(item.path), use_list=use_list):
            room, item.files[file] = room - size, size
            if (room < 0 or len(item.files) > places) and not item.asked_for:
                return False
        return True

    def _take(self, item: Item) -> None:
        self._files.update(item.files)
        self._folders |= item.folders
        # A link that is left out is missing where it lies, and so is what it leads to.
        holders = {at for path in item.left_out for at in (path.parent, path.resolve().parent)}
        partial = {each for at in map(Path.resolve, holders) for each in (at, *at.parents)}
        self._whole |= (
            item.folders - partial - {above for at in self.mounts for above in at.parents}
        )
        for path in (*item.files, *item.folders) if self.left_out else ():
            self.left_out.pop(path, None)
        for path, reason in item.left_out.items():
            self._leave_out(path, reason, item.why if path == item.path else None)
        if item.files:
            self.items.append(item)
        if not item.asked_for:
            self._room = (self._room[0] - item.size, self._room[1] - len(item.files))

    def _leave_out(self, path: Path, reason: str, why: str | None) -> None:
        """`why` is given if the job names this very path, and may well need it."""
        if why and path not in self.left_out and (self.is_remote or not self.can_fetch):
            name = self.shown(path)
            self.notices.append(f"{name} is {why}, but {reason}. To send it, add --input {name}.")
        self.left_out[path] = reason

    def _walk(
        self, item: Item, named: Path, real: Path, *, use_list: bool
    ) -> Iterator[tuple[Path, int]]:
        """`named` is the path as the user would write it, and `real` is where its links lead."""
        if self._has(real) or real in item.folders or self._is_mounted(real):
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
        if stat.S_ISDIR(status.st_mode):
            item.folders.add(real)
            yield from self._walk_folder(item, named, children, use_list=use_list)
        elif status.st_size > item.largest:
            item.left_out[named] = _OUTPUT
        elif named not in self._named_outright and is_secret_file(real):
            item.left_out[named] = REASON_SECRET
        elif stat.S_ISREG(status.st_mode):
            yield real, status.st_size
            if real.parent not in item.folders:  # or the walk of that folder meets them
                yield from _sizes(Path(f"{real}{ending}") for ending in JOURNALS)

    def _walk_folder(
        self, item: Item, named: Path, children: list[Path], *, use_list: bool
    ) -> Iterator[tuple[Path, int]]:
        older = older_checkpoints(children) if item.is_output else set()
        for child in children:
            path, is_folder = named / child.name, child.is_dir()
            if database := _database_beside(child):
                if database in item.files or database in self._files:
                    yield from _sizes([child])
                else:
                    item.left_out[path] = item.left_out.get(named / database.name, _OUTPUT)
            elif child in older:
                item.left_out[path] = _OUTPUT
            elif use_list and self._ignored.is_listed(path, is_folder=is_folder):
                item.left_out[path] = REASON_IGNORED
            elif self._is_clutter(path, is_folder=is_folder):
                item.left_out |= {} if child.name == "__pycache__" else {path: _CLUTTER}
            else:
                target = self._follow(child) if child.is_symlink() else child
                if target == child or not self.folder.is_relative_to(target):
                    yield from self._walk(item, path, target, use_list=use_list)

    def _follow(self, path: Path) -> Path:
        """Where `path` leads. Each link on the way travels as a link, so the job can change it."""
        for _ in range(MAX_SYMLINKS):
            steps = (*reversed(path.parents), path)
            link = next((step for step in steps if step in self.mounts or step.is_symlink()), None)
            if link is None or link in self.mounts:
                break
            self._links[link] = str(link.readlink())
            path = self.absolute(link.parent / link.readlink() / path.relative_to(link))
        return path

    def _is_relocated(self, path: Path) -> bool:
        real = path.resolve()
        return real in self._files or (path.is_relative_to(self.folder) and real in self._folders)

    def _has(self, path: Path) -> bool:
        return path in self._files or path in self._whole

    def _is_clutter(self, path: Path, *, is_folder: bool) -> bool:
        return path == self._home or is_clutter(str(path), is_folder=is_folder)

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

    def _too_much(self, item: Item) -> InputError:
        found = [item, *(each for each in self.items if not each.asked_for)]
        found.sort(key=lambda each: -each.size)
        largest = "".join(
            f"\n  {self.shown(each.path)}: {'at least ' * (each is item)}{format_size(each.size)} "
            f"in {format_count(len(each.files), 'file')}, {each.why}"
            for each in found[:5]
        )
        name = self.shown(found[0].path)
        return InputError(
            f"The files found for this job pass the limit for sending unasked, which is "
            f"{format_size(AUTOMATIC_BYTES)} or {AUTOMATIC_FILES:,} files, and it cannot rely "
            f"on fetching them as it runs. The largest:{largest}\nUse --mount {name} to link it "
            f"without a copy, --input {name} to copy it anyway, or list it in .jobsignore."
        )


def _database_beside(journal: Path) -> Path | None:
    """The two go together or not at all, since either alone reads as a database of another time."""
    if journal.name.endswith(JOURNALS):
        database = Path(database_of(str(journal)))
        if all(each.is_file() and not each.is_symlink() for each in (journal, database)):
            return database
    return None


def _sizes(paths: Iterable[Path]) -> Iterator[tuple[Path, int]]:
    """Of those that are files."""
    entries = ((path, entry_of(str(path))) for path in paths)
    return ((path, entry.size) for path, entry in entries if entry and entry.kind is Kind.FILE)


def _local(path: str, option: str) -> str:
    if not path or "://" in path:
        raise InputError(f"{option} takes a path on this machine, not {path!r}.")
    return os.path.expanduser(path)  # noqa: PTH111
