"""Tells a folder from all others, whatever it is called by now."""

from __future__ import annotations

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

_FS_IOC_GETVERSION = 0x80087601


def folder_id(folder: Path) -> str:
    """Empty if there is no such folder."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (OSError, ValueError):
        return ""
    try:
        status = os.fstat(descriptor)
        # A deleted folder's inode number is soon given to another, but with a new generation.
        with suppress(OSError):
            if sys.platform == "linux":
                generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
                return f"{status.st_ino}-{generation.hex()}"
        return f"{status.st_ino}-{getattr(status, 'st_birthtime', status.st_dev)}"
    finally:
        os.close(descriptor)
