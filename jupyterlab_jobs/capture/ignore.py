"""What automatic shipping leaves out."""

from __future__ import annotations

import re
from pathlib import Path

from pathspec import GitIgnoreSpec

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.text import read_text

_CLUTTER = re.compile(
    r"\.(git|hg|svn|tox|nox|ipynb_checkpoints|cache|\w+_cache|DS_Store)|__pycache__|node_modules"
)


class Ignored:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._rules: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {}

    def is_clutter(self, path: Path, *, is_folder: bool) -> bool:
        """Version control, caches, virtual environments, and our own store."""
        if _CLUTTER.fullmatch(path.name) or path == self._home:
            return True
        return is_folder and any((path / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))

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
                own = (
                    [GitIgnoreSpec.from_lines(read_text(file).splitlines())]
                    if file.is_file()
                    else []
                )
            except PermissionError:
                own = []
            except ValueError as error:
                raise InputError(f"{file} holds a pattern that is not valid: {error}") from None
            self._rules[folder] = [(folder, rules) for rules in own] + above
        return self._rules[folder]
