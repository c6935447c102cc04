"""Reserves disk space, so that jobs can be listed, ended and deleted when the disk is full."""

from __future__ import annotations

import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import suppress

from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.util.disk import atomic_write

_BYTES = 1 << 18


def keep_reserve(home: Home) -> None:
    with suppress(OSError):
        if not home.reserve.exists() and shutil.disk_usage(home.root).free > 4 * _BYTES:
            with atomic_write(home.reserve) as file:
                file.write(os.urandom(_BYTES))  # which no file system can compress


def with_reserve(home: Home, write: Callable[[], None]) -> None:
    """Call `write`. If that fails, free the reserve and try once more."""
    try:
        write()
    except (OSError, sqlite3.OperationalError):
        if not home.reserve.exists():
            raise
        home.reserve.unlink()
        write()
