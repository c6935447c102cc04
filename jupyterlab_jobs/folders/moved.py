"""Where a job's folder is now, if it was renamed or moved since."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.util.disk import folder_id


def find_folder(old: Path, identity: str) -> Path | None:
    """The same folder if we are in it, else what has its name, else the same under another name."""
    if identity and folder_id(old) == identity:
        return old
    for folder in _around_us() if identity else ():
        if folder_id(folder) == identity:
            return folder
    if old.is_dir():
        return old
    return next((f for f in _renamings(old) if identity and folder_id(f) == identity), None)


def _around_us() -> Iterator[Path]:
    with suppress(OSError):
        yield from (Path.cwd(), *Path.cwd().parents)


def _renamings(old: Path) -> Iterator[Path]:
    """What `old` would be called if the first missing folder on the way to it has a new name."""
    missing = [step for step in (old, *old.parents) if not step.is_dir()][-1]
    with suppress(OSError):
        for other in missing.parent.iterdir():
            yield other / old.relative_to(missing)


class MovedFolder:
    """Leads paths from a folder's old name to its new one, with any parents that moved too."""

    def __init__(self, old: Path, new: Path) -> None:
        while old != new and old.name == new.name and not old.parent.exists():
            old, new = old.parent, new.parent
        self._old, self._new = str(old), str(new)

    def __call__(self, path: str) -> str:
        if self._old != self._new and f"{path}/".startswith(f"{self._old}/"):
            return os.path.normpath(self._new + path[len(self._old) :])
        return path
