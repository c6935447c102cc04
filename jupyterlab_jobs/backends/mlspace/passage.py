"""How a job's files, output and results pass between this machine and its nodes."""

from __future__ import annotations

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.backends.mlspace.brief import BRIEF, Brief
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote.base import Charge
from jupyterlab_jobs.backends.remote.script import find_python
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.job import Job, Outcome

if TYPE_CHECKING:
    from jupyterlab_jobs.backends.mlspace.backend import MlSpaceBackend


@dataclass(frozen=True)
class Sight:
    seen: Observation | None = None  # once its runner has started
    outcome: Outcome | None = None  # once its output and results are home
    has_news: bool = False


class Passage(ABC):
    """Each step bears repeating."""

    longest_pause: float  # between two looks
    hint: str  # for a job that never started

    def __init__(self, backend: MlSpaceBackend) -> None:
        self._backend = backend

    @abstractmethod
    def check(self) -> Check:
        """It blocks."""

    @abstractmethod
    async def send(
        self, charge: Charge, tag: str, order: Order, sizes: dict[str, int]
    ) -> dict[str, Any]:
        """Returns the fields of ML Space's request that start the job."""

    @abstractmethod
    async def look(self, charge: Charge, tag: str, *, is_last: bool) -> Sight:
        """Brings home what is new, and passes on a request to stop."""

    @abstractmethod
    def tidy(self, job: Job, tag: str) -> None:
        """Afterwards a stray copy of the job finds nothing to run. It blocks."""

    @abstractmethod
    def erase(self, deleted: list[Remains]) -> list[str]:
        """As the backend's does. It blocks."""

    def _brief(self, job: Job, tag: str) -> Brief:
        settings = self._backend.settings
        return Brief(settings.far_dir, job.id, tag, job.workers, settings.keep, settings.setup)

    def _start_script(self, code: str | None) -> bytes:
        """With no `code`, ours is beside the script."""
        here = '"${0%/*}"'
        absent = "The image has no Python 3.10 or newer on PATH. Choose another."
        return (
            f"{find_python([self._backend.settings.python, 'python'])}\n"
            f'exec "${{python:?{absent}}}" {shlex.quote(code) if code else here} '
            f"{__package__}.node {here}/{BRIEF}\n"
        ).encode()
