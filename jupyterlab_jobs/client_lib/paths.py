"""Gives a job the notebook's files at the same paths, as code written for ML Space expects."""

from __future__ import annotations

import os
import re
from pathlib import Path

from jupyterlab_jobs.capture.analysis.source import shell_words
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.python_api.client import warn

_SYSTEM_FOLDERS = re.compile(r"/|/(tmp|var)|/(s?bin|dev|etc|lib\w*|opt|proc|run|sys|usr)(/.*)?")


class JobPaths:
    """Mounts what the job's machine shares with ours, and has the rest of the folder sent."""

    def __init__(self, target: ResolvedPlacement, checkpoints: str | None) -> None:
        self._target = target
        self._folder = Path.cwd()
        self._shared = [Path(path).resolve() for path in target.shared_paths]
        # A mount is also what lets a container see a path.
        self.mounts: list[str] = []
        self.mount_shared(*map(str, (self._folder, *self._shared)))
        self.checkpoints = self._checkpoints(checkpoints) if checkpoints else None

    def script(self, given: str) -> str:
        """Return the path by which the job reaches its script."""
        path = self._absolute(given)
        if self._is_shared(path) and not path.is_file():
            raise InputError(
                f"The script {path} does not exist. If it is a command with arguments, "
                'add type="binary".'
            )
        if self._is_shared(path):
            self.mount_shared(str(path.parent))
            return str(path)
        if path.is_file():
            return os.path.join(".", os.path.relpath(path))  # noqa: PTH118 - Path drops the dot
        if not given.startswith("/"):
            raise InputError(f"The script {path} does not exist.")
        return given  # It may exist only on the remote machine.

    def value(self, text: str) -> str:
        """Return a flag's value, with a path into the current folder made relative."""
        self.mount_shared(text)
        return self._relative(text) if text.startswith("/") else text

    def line(self, text: str) -> str:
        """Return a shell line with paths into this folder made relative, unless it runs `cd`."""
        self.mount_shared(*sorted(shell_words(text)))
        return text if re.search(r"(^|[\s;&|('\"])(cd|pushd)\s", text) else self._relative(text)

    def mount_shared(self, *texts: str) -> None:
        """Mount the shared paths that `texts` name, or the nearest existing folder above each."""
        for path in (self._absolute(text) for text in texts if text.startswith("/")):
            there = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 - Path.exists raises for a name that is too long
            is_wanted = there == self._folder or not _SYSTEM_FOLDERS.fullmatch(str(there))
            is_mounted = any(map(there.is_relative_to, self.mounts))
            if is_wanted and self._is_shared(there) and not is_mounted:
                self.mounts.append(str(there))

    def _relative(self, text: str) -> str:
        if self._is_shared(self._folder):
            return text
        end = r"(?![^/\s'\";&|)])"
        kept = f"(?!{re.escape(self.checkpoints)}{end})" if self.checkpoints else ""
        return re.sub(rf"(?<![^\s='\"<>]){kept}{re.escape(str(self._folder))}{end}", ".", text)

    def _checkpoints(self, given: str) -> str:
        path, backend = self._absolute(given), self._target.backend
        if self._is_shared(path):
            try:
                path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"checkpoints_dir {path}: {error.strerror}.") from None
            self.mount_shared(str(path))
        elif not given.startswith("/"):
            raise InputError(
                f"checkpoints_dir={given!r} would be emptied at each retry on {backend}. Give an "
                "absolute path there, or write to the folder in JUPYTERLAB_JOBS_CHECKPOINTS."
            )
        else:
            warn(f"checkpoints_dir is {path} on {backend}. What is written there stays there.")
        return str(path)

    def _absolute(self, text: str) -> Path:
        return Path(os.path.normpath(self._folder / os.path.expanduser(text)))  # noqa: PTH111

    def _is_shared(self, path: Path) -> bool:
        return not self._target.is_remote or any(map(path.resolve().is_relative_to, self._shared))
