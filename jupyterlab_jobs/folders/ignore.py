"""Which files do not go to a job unasked, and why."""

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

_OF_THIS_MACHINE = re.compile(r"\.(git|hg|svn|tox|nox)|__pycache__")
_PACKAGE_RECORDS = (".egg-info", ".dist-info")
_CACHES = re.compile(r"\.(ipynb_checkpoints|cache|\w+_cache|DS_Store)|node_modules")


def is_hidden_from_jobs(path: str, *, is_folder: bool) -> bool:
    """Version control and environments, which libraries probe, and no other machine is shown."""
    return path.endswith(_PACKAGE_RECORDS) or _is_of_this_machine(path, is_folder=is_folder)


def _is_of_this_machine(path: str, *, is_folder: bool) -> bool:
    if _OF_THIS_MACHINE.fullmatch(path.rpartition("/")[2]):
        return True
    signs = ("pyvenv.cfg", "conda-meta")
    return is_folder and any(os.path.exists(f"{path}/{sign}") for sign in signs)


def is_clutter(path: str, *, is_folder: bool) -> bool:
    """What is left out of a folder that is sent: version control, environments and caches."""
    is_cache = _CACHES.fullmatch(path.rpartition("/")[2])
    return bool(is_cache) or _is_of_this_machine(path, is_folder=is_folder)


class IgnoreRules:
    """The rules of `.jobsignore` files."""

    def __init__(self) -> None:
        self._rules: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {}

    def is_listed(self, path: Path, *, is_folder: bool) -> bool:
        """In a `.jobsignore` of a folder above it. As with Git, the nearest one decides."""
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
