"""Imports from the job's folders without listing them, which would make a stub for every file."""

from __future__ import annotations

import os
import sys
from importlib import machinery


class _AnyName:
    def __contains__(self, _name: object) -> bool:
        return True


class _Finder(machinery.FileFinder):
    """The listing only spares the standard finder a look at names that are not in it."""

    def _fill_cache(self) -> None:
        self._path_cache = self._relaxed_path_cache = _AnyName()


def find_modules_by_name(work_root: str) -> None:
    if sys.platform != "linux":  # Elsewhere the listing is what tells `util` from `Util`.
        return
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
