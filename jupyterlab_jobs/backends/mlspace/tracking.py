"""Keeps asking ML Space about one job, and removes it when told to, until its status says so."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from jupyterlab_jobs.backends.mlspace.api import NOT_FOUND, Api, Phase, State
from jupyterlab_jobs.backends.mlspace.submitting import Ticket
from jupyterlab_jobs.model.errors import JobsError

_LONGEST_PAUSE = 30


class Tracker:
    """In a task of its own, so that neither the API nor the job's files can hold up the other."""

    def __init__(self, api: Api, ticket: Ticket, slowness: Callable[[], float]) -> None:
        """`slowness` stretches the pauses, since all jobs share one rate limit."""
        self.state = State(ticket.name or ticket.tag, NOT_FOUND)
        self.trouble: JobsError | None = None
        self.is_missing = False  # for longer than a new job is
        self._api = api
        self._ticket = ticket
        self._slowness = slowness
        self._names = {ticket.name} if ticket.name else set()
        self._deleted_at = -math.inf
        self._known_at = self._hurried_at = time.monotonic()
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None]

    @asynccontextmanager
    async def running(self, is_unwanted: Callable[[], bool]) -> AsyncIterator[None]:
        self._task = asyncio.create_task(self._run(is_unwanted))
        try:
            yield
        finally:
            self._task.cancel()

    @property
    def name(self) -> str | None:
        return self.state.name if self._names else None

    def latest(self) -> State:
        if self._task.done():
            self._task.result()  # A fault of our own must not pass for a job that never ends.
        return self.state

    def hurry(self) -> None:
        self._hurried_at = time.monotonic()
        self._wake.set()

    async def until_ended(self, seconds: float) -> State | None:
        """None if it has not by then."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            await self._ask(lambda: False)
            if self.state.phase is Phase.ENDED:
                return self.state
            await asyncio.sleep(self._api.session.settings.poll / 5)
        return None

    async def _run(self, is_unwanted: Callable[[], bool]) -> None:
        backoff = 0.0
        while True:
            self._wake.clear()
            poll = self._api.session.settings.poll
            try:
                await self._ask(is_unwanted)
                self.trouble, backoff = None, 0
            except JobsError as error:
                self.trouble, backoff = error, min(_LONGEST_PAUSE, backoff * 2 or poll)
            pause = min(poll, max(1, (time.monotonic() - self._hurried_at) / 10))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), max(backoff, pause * self._slowness()))

    async def _ask(self, is_unwanted: Callable[[], bool]) -> None:
        api, ticket, patience = self._api, self._ticket, self._api.session.settings.patience
        await api.expect(ticket.workspace)
        if len(self._names) < ticket.tries:  # An earlier try may yet turn up.
            self._names.update(await api.find(ticket.tag, ticket.made_at))
        states = [await api.state(name) for name in sorted(self._names)]
        last = self.state
        self.state = max(states, key=lambda s: (s.phase, s.name == last.name), default=last)
        if self.state.phase is not Phase.UNKNOWN:
            self._known_at = time.monotonic()
        self.is_missing = time.monotonic() - self._known_at > patience
        # A twin that starts finds the job's seats taken and ends, but it need not get that far.
        doomed = [s for s in states if s != self.state and s.phase is Phase.WAITING]
        if is_unwanted() and time.monotonic() - self._deleted_at > patience / 8:
            doomed = [each for each in states if each.phase is not Phase.ENDED]
        for each in doomed:
            await api.delete(each.name)
        if doomed:
            self._deleted_at = self._hurried_at = time.monotonic()
