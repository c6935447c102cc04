"""Finds a job's folder after it was renamed or moved."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.util.disk import folder_id


def find_folder(old: Path, identity: str) -> Path | None:
    """Return where the folder with the `folder_id` `identity` is now.

    It tries the current folder and its parents, then any folder at `old`, then renamed siblings.
    """
    if identity and folder_id(old) == identity:
        return old
    for folder in _cwd_and_parents() if identity else ():
        if folder_id(folder) == identity:
            return folder
    if old.is_dir():
        return old
    return next(
        (f for f in _renamed_candidates(old) if identity and folder_id(f) == identity), None
    )


def _cwd_and_parents() -> Iterator[Path]:
    with suppress(OSError):
        yield from (Path.cwd(), *Path.cwd().parents)


def _renamed_candidates(old: Path) -> Iterator[Path]:
    """Yield the paths that `old` could have if its first missing ancestor was renamed."""
    missing = [step for step in (old, *old.parents) if not step.is_dir()][-1]
    with suppress(OSError):
        for other in missing.parent.iterdir():
            yield other / old.relative_to(missing)


class MovedFolder:
    """Maps paths from a folder's old location to its new one, with parents that moved too."""

    def __init__(self, old: Path, new: Path) -> None:
        while old != new and old.name == new.name and not old.parent.exists():
            old, new = old.parent, new.parent
        self._old, self._new = str(old), str(new)

    def __call__(self, path: str) -> str:
        if self._old != self._new and f"{path}/".startswith(f"{self._old}/"):
            return os.path.normpath(self._new + path[len(self._old) :])
        return path
