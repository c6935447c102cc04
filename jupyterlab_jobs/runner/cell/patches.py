"""Adapts Python and tqdm to running inside a job."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from functools import wraps
from importlib import machinery
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def adapt_to_interception(work_root: str) -> None:
    """Adapt this Python to having its file system calls intercepted by the runner."""
    _find_modules_by_name(work_root)
    for name in ("stat", "lstat"):
        _retry_if_interrupted(name)


class _AnyName:
    def __contains__(self, _name: object) -> bool:
        return True


class _Finder(machinery.FileFinder):
    """A module finder that looks for each name directly, in place of listing its folder."""

    def _fill_cache(self) -> None:
        self._path_cache = self._relaxed_path_cache = _AnyName()


def _find_modules_by_name(work_root: str) -> None:
    """Keep imports from listing the job's folders, which would create a stub for every file."""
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


def _retry_if_interrupted(name: str) -> None:
    """Retry an `os` call on EINTR, which `os.path.exists` would take for a missing file."""
    call = getattr(os, name)

    @wraps(call)
    def retrying(*arguments: Any, **keywords: Any) -> Any:
        while True:
            with suppress(InterruptedError):
                return call(*arguments, **keywords)

    retrying.__module__ = "os"  # so that it is pickled by name
    setattr(os, name, retrying)
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if call in supported:
            supported.add(retrying)


class _TextBars:
    """An import hook that replaces `tqdm.notebook`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "tqdm.notebook" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        text_bar: Any = importlib.import_module("tqdm.std").tqdm

        def start(self: Any, *args: Any, display: bool = True, **kwargs: Any) -> None:
            text_bar.__init__(self, *args, **kwargs)

        def trange(*args: int, **kwargs: Any) -> Any:
            return bar(range(*args), **kwargs)

        # Named as the real ones are, so that they are pickled by those names.
        bar = type("tqdm_notebook", (text_bar,), {"__module__": module.__name__, "__init__": start})
        trange.__module__, trange.__qualname__ = module.__name__, "trange"
        vars(module).update(tqdm=bar, tqdm_notebook=bar, trange=trange, tnrange=trange)
        vars(module).update(IProgress=None, WARN_NOIPYW="")


def use_text_progress_bars() -> None:
    """Make `tqdm.notebook` draw text bars, which update in a job where widgets cannot."""
    sys.meta_path.insert(0, _TextBars())
