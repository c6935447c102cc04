"""Asks the scheduler about all jobs in one call, and ever less often while nothing is due."""

from __future__ import annotations

import math
import threading
import time
from typing import Any, NamedTuple

from jupyterlab_jobs.backends.schedulers.base import EngineState, Scheduler
from jupyterlab_jobs.model.errors import JobsError


class Answer(NamedTuple):
    """`state` is None for a job that the engine does not know."""

    state: EngineState | None
    asked_at: float


class Statuses:
    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self._scheduler = scheduler
        self._answers: dict[str, Answer | None] = {}
        self._unknown: set[str] = set()
        self._asking = threading.Lock()
        self._answered_at = -math.inf
        self._hurried_at = time.monotonic()
        self.trouble: str | None = None

    def of(self, engine_id: str) -> Answer | None:
        """The latest answer, if there has been one. Never waits for the scheduler."""
        if engine_id not in self._answers:
            self._answers[engine_id] = None
            self.hurry()
        shortest, longest = self._scheduler.pauses
        pause = min(longest, max(shortest, self._answered_at - self._hurried_at))
        if time.monotonic() >= self._answered_at + pause and self._asking.acquire(blocking=False):
            threading.Thread(target=self._ask, daemon=True).start()
        return self._answers[engine_id]

    def hurry(self) -> None:
        self._hurried_at = time.monotonic()

    def forget(self, engine_id: str) -> None:
        self._answers.pop(engine_id, None)

    def _ask(self) -> None:
        try:
            ids, asked_at = list(self._answers), time.monotonic()
            states = self._scheduler.states(ids)
            # A job is given up for being unknown, so one empty answer is not enough.
            unknown = set(ids) - states.keys()
            doubted, self._unknown = unknown - self._unknown, unknown
            for engine_id in filter(self._answers.__contains__, set(ids) - doubted):
                self._answers[engine_id] = Answer(states.get(engine_id), asked_at)
            self.trouble = None
        except (JobsError, OSError) as error:
            self.trouble = str(error)
        finally:
            self._answered_at = time.monotonic()
            self._asking.release()
