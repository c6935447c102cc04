"""Writing files so that a reader, or a crash, sees the old content or the new, never a mix."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, *, sync: bool = False, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` if the block ends without an error."""
    draft = path.with_name(f".{os.urandom(6).hex()}.part")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if sync:
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_tree(top: Path) -> None:
    """As much of it as can be removed, including folders that a job made read-only."""
    shutil.rmtree(top, ignore_errors=True)
    if top.is_symlink() or not top.exists():
        return
    with suppress(OSError):
        top.chmod(0o700)
    for parent, names, _ in os.walk(top):
        for folder in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(top, ignore_errors=True)


def exists_now(path: Path) -> bool:
    """NFS remembers for up to a minute that a name was absent, unless its folder is listed."""
    try:
        return path.name in os.listdir(path.parent)  # noqa: PTH208
    except FileNotFoundError:
        return False
