"""Decides which files are not sent to a job unless the user names them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.text.files import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

REASON_IGNORED = ".jobsignore lists it"
REASON_SECRET = "it looks secret"

_TOOL_FOLDERS = re.compile(r"\.(git|hg|svn|tox|nox)|__pycache__")
_PACKAGE_METADATA = (".egg-info", ".dist-info")
_CACHES = re.compile(r"\.(ipynb_checkpoints|cache|\w+_cache|DS_Store)|node_modules")


def is_hidden_from_jobs(path: str, *, is_folder: bool) -> bool:
    """Whether a remote job never sees a path: version control, environments and metadata."""
    return path.endswith(_PACKAGE_METADATA) or _is_tool_folder(path, is_folder=is_folder)


def _is_tool_folder(path: str, *, is_folder: bool) -> bool:
    if _TOOL_FOLDERS.fullmatch(path.rpartition("/")[2]):
        return True
    markers = ("pyvenv.cfg", "conda-meta")
    return is_folder and any(os.path.exists(f"{path}/{marker}") for marker in markers)


def is_clutter(path: str, *, is_folder: bool) -> bool:
    """Whether a path is left out of a sent folder: version control, environments and caches."""
    is_cache = _CACHES.fullmatch(path.rpartition("/")[2])
    return bool(is_cache) or _is_tool_folder(path, is_folder=is_folder)


class IgnoreRules:
    """The rules of `.jobsignore` files."""

    def __init__(self) -> None:
        self._rules: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {}

    def is_listed(self, path: Path, *, is_folder: bool) -> bool:
        """Whether a `.jobsignore` above it lists a path. As in Git, the nearest one decides."""
        for folder, rules in self._rules_in(path.parent):
            verdict = rules.check_file(f"{path.relative_to(folder)}{'/' * is_folder}").include
            if verdict is not None:
                return verdict
        return False

    def _rules_in(self, folder: Path) -> list[tuple[Path, GitIgnoreSpec]]:
        if folder not in self._rules:
            above = self._rules_in(folder.parent) if folder != folder.parent else []
            file = folder / ".jobsignore"
            try:
                own = [_read_rules(file)] if file.is_file() else []
            except PermissionError:
                own = []
            except ValueError as error:
                raise InputError(f"{file} holds a pattern that is not valid: {error}") from None
            self._rules[folder] = [(folder, rules) for rules in own] + above
        return self._rules[folder]


def _read_rules(file: Path) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # A runner on another machine lacks it, and reads none.

    return GitIgnoreSpec.from_lines(read_text(file).splitlines())
