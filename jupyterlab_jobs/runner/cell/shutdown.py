"""Ends a cell's process, without Python's slow teardown where that has nothing to do."""

from __future__ import annotations

import atexit
import ctypes
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from jupyterlab_jobs.util.host import IS_LINUX


class Shutdown:
    """Make it before any of the user's objects exist, so that it knows our own open files."""

    def __init__(self) -> None:
        self._resources = _open_resources()

    def exit(self, code: int) -> NoReturn:
        """Only the teardown joins threads and flushes open files, so any of those get it."""
        if IS_LINUX and _open_resources() <= self._resources:
            atexit._run_exitfuncs()
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # The cell may have closed or replaced it.
                    stream.flush()
            ctypes.PyDLL(None).exit(code)  # Unlike os._exit, it flushes C's and Fortran's output.
        sys.exit(code)


def _open_resources() -> set[str]:
    """This process's threads, and its descriptors with what each leads to."""
    if not IS_LINUX:
        return set()
    resources = {thread.name for thread in Path("/proc/self/task").iterdir()}
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            resources.add(f"{descriptor.name} {descriptor.readlink()}")
    return resources
