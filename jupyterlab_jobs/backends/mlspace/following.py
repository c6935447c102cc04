"""Follows a job by its files and by its status, until both say that it has ended."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace

from jupyterlab_jobs.backends.mlspace.api import Phase, State
from jupyterlab_jobs.backends.mlspace.passage import Passage, Sight
from jupyterlab_jobs.backends.mlspace.settings import MlSpaceSettings
from jupyterlab_jobs.backends.mlspace.tracking import Tracker
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote.base import Charge
from jupyterlab_jobs.backends.remote.frames import SAVING_SECONDS
from jupyterlab_jobs.model.errors import JobsError, SignInError
from jupyterlab_jobs.model.job import Outcome, Reason, Status

_SHORTEST_PAUSE = 0.02
_FORCE_SECONDS = 10  # for the runner to act on a forced kill, before ML Space is asked to
_LEAVING_SECONDS = 5  # for the node of a killed job to tidy up


class Following:
    """It is begun anew on a kill, so a kill is as old as this is."""

    def __init__(
        self,
        charge: Charge,
        tag: str,
        passage: Passage,
        tracker: Tracker,
        settings: MlSpaceSettings,
    ) -> None:
        self._charge = charge
        self._tag = tag
        self._passage = passage
        self._tracker = tracker
        self._settings = settings
        self._sight = Sight()
        self._has_looked = False
        self._trouble: str | None = None  # with its files
        self._began = self._heard_at = time.monotonic()
        self._done_at = math.inf
        self.has_started = bool(charge.job.started_at or charge.seen.started)

    async def to_the_end(self, show: Callable[[Observation], None]) -> tuple[Outcome | None, State]:
        """The outcome is None if the job left none."""
        async with self._tracker.running(self._is_due_for_removal):
            while True:
                state = self._tracker.latest()  # first, so that an ended job's files are whole
                if not self._sight.outcome:
                    await self._look(state)
                    self._has_looked = True
                show(replace(self._observation(state), engine_id=self._tracker.name))
                if self._is_over(state):
                    return self._sight.outcome, state
                longest = min(self._passage.longest_pause, self._settings.poll)
                quiet = time.monotonic() - self._heard_at
                await asyncio.sleep(min(longest, _SHORTEST_PAUSE + quiet / 20))

    async def _look(self, state: State) -> None:
        is_last = state.phase is Phase.ENDED
        try:
            sight = await self._passage.look(self._charge, self._tag, is_last=is_last)
        except (JobsError, OSError) as error:  # A kill must get through all the same.
            self._trouble = f"Its files cannot be reached: {str(error).rstrip('.')}."
            return
        if sight != self._sight or sight.has_news:
            self._heard_at = time.monotonic()
        self._sight, self._trouble = replace(sight, seen=sight.seen or self._sight.seen), None
        self.has_started |= bool(sight.seen)
        if sight.outcome:
            self._done_at = time.monotonic()
            self._tracker.hurry()

    def _is_over(self, state: State) -> bool:
        """A node that has done its work costs money until ML Space has ended it."""
        if outcome := self._sight.outcome:
            is_leaving = state.status == "completing" and outcome.status is Status.COMPLETED
            return state.phase is Phase.ENDED or is_leaving or self._tracker.is_missing
        return state.phase is Phase.ENDED and not (self._trouble or self._sight.has_news)

    def _is_due_for_removal(self) -> bool:
        """A runner that has started stops by itself, and saves what it has."""
        stop, now, patience = self._charge.stop, time.monotonic(), self._settings.patience
        if now - self._done_at > (min(_LEAVING_SECONDS, patience) if stop else patience):
            return True
        if not stop:
            return False
        if self._has_looked and not self.has_started:
            return True
        has_heard = self._has_looked and not self._trouble
        allowed = _FORCE_SECONDS if stop.force else SAVING_SECONDS if has_heard else patience
        return now - self._began > allowed

    def _observation(self, state: State) -> Observation:
        tracker, seen = self._tracker, self._sight.seen
        if not seen and self.has_started:
            seen = Observation(Status.RUNNING)
        elif not seen and state.phase is Phase.WAITING:
            seen = Observation(Status.QUEUED, Reason.RESOURCES, "It waits in ML Space's queue.")
        elif not seen:
            seen = Observation(Status.STARTING if state.phase is Phase.RUNNING else Status.QUEUED)
        trouble = tracker.trouble or self._trouble
        if not trouble and tracker.is_missing:
            trouble = (
                f"ML Space no longer shows {state.name}, which may still be running. Look for it "
                "there. To forget it, use `jupyter jobs delete --force`."
            )
        if not trouble:
            return seen
        reason = Reason.NEEDS_SIGN_IN if isinstance(trouble, SignInError) else Reason.UNREACHABLE
        after = "Its end is not confirmed." if self._charge.stop else "This does not stop the job."
        return replace(seen, reason=reason, message=f"{trouble} {after}")
