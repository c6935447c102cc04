"""Finds the files that strings name."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from jupyterlab_jobs.capture.files import Files

_UPWARDS = re.compile(r"(\.\.?/)*\.\./?")
_SUFFIX = re.compile(r"\.\w{1,10}(\.\w{1,4})?")
_LONGEST_PATH = 1024
# A pattern from f"{seconds}s" must not send every folder whose name ends in s.
_PATH_LIKE_PATTERN = re.compile(r"\.\w{1,10}$|\w{4}|\w/|/\w\w")
_BARE_LS = re.compile(
    r"(^|[!%;&|(])\s*(ls(\s+-\w+)*(\s+\.)?\s*($|[;&|)>])|find\s+\.\s)", re.MULTILINE
)
# Files that a reader opens beside the one it is given.
_COMPANIONS = ("-wal", "-journal", ".data", ".idx", ".index", ".bai", ".fai", ".tbi", ".aux.xml")
_SHAPEFILE = (".dbf", ".shx", ".prj", ".cpg")


def upward_folders(files: Files, strings: Collection[str]) -> list[Path]:
    """Folders such as `..`, which are never sent whole, but other strings may be joined to."""
    return [files.absolute(text) for text in strings if _UPWARDS.fullmatch(text)]


def add_named(
    files: Files, strings: Collection[str], why: str, bases: Collection[Path] = ()
) -> list[Path]:
    """Choose what `strings` name in the job's folder or in `bases`. Returns the paths named."""
    usable = {text for text in strings if text and len(text) < _LONGEST_PATH and "\0" not in text}
    files.in_place.update(
        Path(text).expanduser()
        for text in usable
        if re.match(r"~?/(?!(proc|sys|dev)/)\w", text) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
    )
    named = []
    for base in (files.folder, *bases, *upward_folders(files, usable)):
        for path, pattern in _candidates(files, base, usable):
            if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
                files.add_folder_of(path)
            elif not files.folder.is_relative_to(path.resolve()):
                files.add(path, f"matched by {pattern!r}, {why}" if pattern else why)
                named.append(path)
    if files.is_remote:  # Paths into the job's folder are led to their copies there.
        for path in sorted(files.in_place.intersection(map(Path, usable))):
            if files.folder in path.parents and not path.is_relative_to(sys.prefix):
                files.add(path, why)
                named.append(path)
    for path in named:
        for companion in filter(os.path.isfile, _companions(path)):
            files.add(companion, f"read along with {path.name}")
    return named


def warn_of_listing(files: Files, script: str) -> None:
    """For shell commands. What Python code lists, the job itself notices."""
    is_whole = files.folder in files.mounts or any(
        item.path == files.folder for item in files.items
    )
    if _BARE_LS.search(script) and not is_whole:
        files.notices.append(
            "The job lists its own folder, where it sees only what was sent. "
            "To send all of it, add --input ."
        )


def _companions(path: Path) -> list[Path]:
    shapes = map(path.with_suffix, _SHAPEFILE) if path.suffix == ".shp" else ()
    return [*shapes, *(Path(f"{path}{ending}") for ending in _COMPANIONS)]


def _candidates(files: Files, base: Path, strings: Collection[str]) -> Iterator[tuple[Path, str]]:
    """Paths, each with the pattern that matched it, if one did."""
    try:
        names = {path.name for path in base.iterdir()}
    except OSError:
        return
    folded = {name.casefold() for name in names}
    for text in sorted(strings):
        first = text.removeprefix("./").partition("/")[0]
        # A Mac finds a file by a name in another case.
        if first == ".." or (first.casefold() in folded and os.path.lexists(base / first)):
            yield files.absolute(base / text), ""
        elif text.startswith("/") and text[1:].partition("/")[0] in names and "." in strings:
            yield files.absolute(base / text[1:]), ""  # "." + "/data.csv"
        if glob.has_magic(text) and not text.startswith("/") and _PATH_LIKE_PATTERN.search(text):
            yield from ((path, text) for path in files.matching(f"{glob.escape(str(base))}/{text}"))
        if _SUFFIX.fullmatch(text):  # "train" + ".csv"
            stems = (name.removesuffix(text) for name in names if name.endswith(text))
            yield from ((base / f"{stem}{text}", "") for stem in stems if stem in strings)
