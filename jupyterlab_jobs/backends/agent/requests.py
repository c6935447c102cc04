"""A running job's requests for files that were not sent with it.

The runner writes `NAME.ask`. `NAME.taken` changes for as long as the service works on it, and
`NAME.answer` then names the stored reply. The runner deletes all three.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.util.disk import atomic_write


def unanswered(folder: JobFolder) -> list[str]:
    """From a listing, since NFS remembers for a while that a name was absent."""
    try:
        names = set(os.listdir(folder.requests))  # noqa: PTH208
    except FileNotFoundError:
        return []
    asked = (name.removesuffix(".ask") for name in names if name.endswith(".ask"))
    return sorted(name for name in asked if f"{name}.answer" not in names)


def take(folder: JobFolder, name: str) -> bytes | None:
    """Show that a request is being worked on, and return it. None if it no longer waits."""
    if name in unanswered(folder):
        with suppress(FileNotFoundError):
            request = (folder.requests / f"{name}.ask").read_bytes()
            with atomic_write(folder.requests / f"{name}.taken") as file:
                file.write(b"%d" % time.time_ns())
            return request
    return None


def answer(folder: JobFolder, name: str, ref: str) -> None:
    if name in unanswered(folder):
        with suppress(FileNotFoundError), atomic_write(folder.requests / f"{name}.answer") as file:
            file.write(ref.encode())
