"""Notes what a cell lists or fails to open in its folder, which holds only what was sent.

A listing that lacks files raises nothing, so the notebook checks these against its own folder.
"""

from __future__ import annotations

import glob
import os
import sys
from contextlib import suppress
from typing import Any

_MOST_PATTERNS = 1000
_EVENTS = frozenset(
    (
        "open",
        "os.listdir",
        "os.scandir",
        "os.walk",
        "glob.glob",
        "pathlib.Path.glob",
        "pathlib.Path.rglob",
    )
)


class Lookups:
    def __init__(self, work_root: str, own_code: tuple[str, ...]) -> None:
        """`own_code` holds the user's code. Libraries list folders for their own ends."""
        self._work_root = work_root
        self._own_code = own_code
        self._patterns: dict[str, None] = {}
        self._is_on = True

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS and self._is_on and len(self._patterns) < _MOST_PATTERNS:
                with suppress(TypeError, ValueError, OSError):  # a descriptor, or no working folder
                    self._note(event, arguments)

        sys.addaudithook(hook)

    def finish(self) -> list[str]:
        self._is_on = False
        return list(self._patterns)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))  # noqa: PTH100
        if not path.startswith(self._work_root):
            return
        submitted = path.removeprefix(self._work_root)
        literal = glob.escape(submitted)
        if event == "open":
            is_missed = not arguments[2] & (os.O_TRUNC | os.O_EXCL) and not os.path.lexists(path)
            # Whoever looks for packages tries each import path as an archive.
            pattern = literal if is_missed and path not in sys.path else None
        elif not self._called_by_user():
            return
        elif event == "glob.glob":
            pattern = submitted if arguments[1] else submitted.replace("**", "*")
        elif event.startswith("pathlib"):
            pattern = f"{literal}/{'**/' * event.endswith('rglob')}{arguments[1]}"
        else:
            pattern = f"{literal}/{'**' if event == 'os.walk' else '*'}"
        if pattern:
            self._patterns[pattern] = None

    def _called_by_user(self) -> bool:
        """Directly, or through the one function of the standard library that the user called."""
        frame = sys._getframe(3)
        for _ in range(3):
            if frame.f_code.co_filename.startswith(self._own_code):
                return True
            if (
                frame.f_code.co_name not in ("walk", "iterdir", "glob", "iglob", "rglob")
                or not frame.f_back
            ):
                return False
            frame = frame.f_back
        return False
