"""Adapts a cell's Python to having its file system calls intercepted by the runner."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import wraps
from importlib import machinery
from typing import Any


def adapt(work_root: str) -> None:
    _find_modules_by_name(work_root)
    for name in ("stat", "lstat"):
        _repeat_if_interrupted(name)


class _AnyName:
    def __contains__(self, _name: object) -> bool:
        return True


class _Finder(machinery.FileFinder):
    """The listing only spares the standard finder a look at names that are not in it."""

    def _fill_cache(self) -> None:
        self._path_cache = self._relaxed_path_cache = _AnyName()


def _find_modules_by_name(work_root: str) -> None:
    """To list a folder of the job would make a stub for every file in it."""
    make = _Finder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    roots = (f"{work_root}/", f"{os.path.realpath(work_root)}/")

    def hook(path: str) -> machinery.PathFinder:
        if not os.path.abspath(path).startswith(roots):  # noqa: PTH100
            raise ImportError
        return make(path)  # type: ignore[return-value]

    sys.path_hooks.insert(0, hook)  # type: ignore[arg-type]


def _repeat_if_interrupted(name: str) -> None:
    """A signal can interrupt a paused call, and `os.path.exists` would take that for absence."""
    call = getattr(os, name)

    @wraps(call)
    def repeating(*arguments: Any, **keywords: Any) -> Any:
        while True:
            with suppress(InterruptedError):
                return call(*arguments, **keywords)

    repeating.__module__ = "os"  # so that it travels by its name
    setattr(os, name, repeating)
    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if call in abilities:
            abilities.add(repeating)
