"""ML Space code expects the notebook's files in the job, at the same paths."""

from __future__ import annotations

import os
import re
from pathlib import Path

from jupyterlab_jobs.capture.analysis.source import shell_words
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.python_api.notices import warn

_AN_IMAGES_OWN = re.compile(r"/|/(tmp|var)|/(s?bin|dev|etc|lib\w*|opt|proc|run|sys|usr)(/.*)?")


class Places:
    """What both sides see is linked into the job. The rest of the current folder is sent."""

    def __init__(self, grant: ResolvedPlacement, checkpoints: str | None) -> None:
        self._grant = grant
        self._folder = Path.cwd()
        self._shared = [Path(path).resolve() for path in grant.shared_paths]
        # A mount is also what lets a container see a path.
        self.mounts: list[str] = []
        self.show(*map(str, (self._folder, *self._shared)))
        self.checkpoints = self._checkpoints(checkpoints) if checkpoints else None

    def script(self, given: str) -> str:
        path = self._absolute(given)
        if self._is_shared(path) and not path.is_file():
            raise InputError(
                f"The script {path} does not exist. If it is a command with arguments, "
                'add type="binary".'
            )
        if self._is_shared(path):
            self.show(str(path.parent))
            return str(path)
        if path.is_file():
            return os.path.join(".", os.path.relpath(path))  # noqa: PTH118 - Path drops the dot
        if not given.startswith("/"):
            raise InputError(f"The script {path} does not exist.")
        return given  # It may be on the far side alone.

    def value(self, text: str) -> str:
        """A path into the current folder, as the job can reach it."""
        self.show(text)
        return self._relative(text) if text.startswith("/") else text

    def line(self, text: str) -> str:
        """A shell line. Once it changes its folder, a relative path would lead astray."""
        self.show(*sorted(shell_words(text)))
        return text if re.search(r"(^|[\s;&|('\"])(cd|pushd)\s", text) else self._relative(text)

    def show(self, *texts: str) -> None:
        """Link the shared places that these name. For one yet to be made, the folder above it."""
        for path in (self._absolute(text) for text in texts if text.startswith("/")):
            there = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 - Path.exists raises for a name that is too long
            is_wanted = there == self._folder or not _AN_IMAGES_OWN.fullmatch(str(there))
            if (
                is_wanted
                and self._is_shared(there)
                and not any(map(there.is_relative_to, self.mounts))
            ):
                self.mounts.append(str(there))

    def _relative(self, text: str) -> str:
        if self._is_shared(self._folder):
            return text
        end = r"(?![^/\s'\";&|)])"
        kept = f"(?!{re.escape(self.checkpoints)}{end})" if self.checkpoints else ""
        return re.sub(rf"(?<![^\s='\"<>]){kept}{re.escape(str(self._folder))}{end}", ".", text)

    def _checkpoints(self, given: str) -> str:
        path, backend = self._absolute(given), self._grant.backend
        if self._is_shared(path):
            try:
                path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"checkpoints_dir {path}: {error.strerror}.") from None
            self.show(str(path))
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
        return not self._grant.is_remote or any(map(path.resolve().is_relative_to, self._shared))
