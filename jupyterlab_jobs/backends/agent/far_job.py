"""One job as the far side sees it: its folder first, and the scheduler for what that cannot say."""

from __future__ import annotations

import math
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jupyterlab_jobs import environments
from jupyterlab_jobs.backends.agent import handing_in
from jupyterlab_jobs.backends.agent.statuses import Statuses
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import endings
from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.backends.schedulers.base import EngineState, Phase, Scheduler
from jupyterlab_jobs.model.disk import exists_now
from jupyterlab_jobs.model.errors import StorageError, UnreachableError
from jupyterlab_jobs.model.job import Outcome, Reason, Status
from jupyterlab_jobs.model.layout import STALE_SECONDS, JobFolder, Launch, Started
from jupyterlab_jobs.model.records import find_record, read_record, write_record
from jupyterlab_jobs.model.spec import JobSpec, Kill

_FORCE_SECONDS = 10  # for the runner to act on a forced kill, before the engine is asked to
_VERDICT_SECONDS = 180  # for an engine to say why it ended a job


class FarJob:
    def __init__(self, folder: JobFolder, scheduler: Scheduler[Any], statuses: Statuses) -> None:
        self.folder = folder
        self.engine_id: str | None = None
        self._scheduler = scheduler
        self._statuses = statuses
        self._turn = threading.Lock()
        self._first_seen: dict[object, float] = {}
        self._next_try = -math.inf
        self._trouble: str | None = None
        self._is_cancelled = False
        self._outcome: Outcome | None = None

    def stop(self, request: Kill) -> None:
        write_record(self.folder.stop, request, sync=True)
        self._next_try = -math.inf

    def look(self) -> Observation:
        """Also takes whatever step is due: handing in, cancelling, saving what a dead job left."""
        with self._turn:
            if not exists_now(self.folder.launch):
                raise StorageError(f"Its folder, {self.folder.root}, is gone.")
            started = find_record(Started, self.folder.started)
            try:
                seen = self._look(started)
            except UnreachableError as error:
                self._trouble, self._next_try = str(error), self._after_a_pause()
                seen = self._waiting(None, started)
            return replace(seen, engine_id=self.engine_id, started=seen.started or self._ran(seen))

    def _ran(self, seen: Observation) -> Started | None:
        return find_record(Started, self.folder.started) if seen.outcome else None

    def _look(self, started: Started | None) -> Observation:
        self.engine_id = self.engine_id or handing_in.engine_id(self.folder)
        if not (self.engine_id or self.folder.outcome.exists()):
            self._prepare()
            self.engine_id = handing_in.engine_id(self.folder)
        recorded = find_record(Outcome, self.folder.outcome)
        state = None
        if recorded and not (self.engine_id and endings.may_be_engines_doing(recorded)):
            self._outcome = recorded
        elif self.engine_id and not self._outcome:
            state = self._engine_state(self.engine_id)
            self._cancel_if_due(self.engine_id, state, started)
            self._outcome = self._ending(state, recorded)
        if self._outcome:
            return Observation(self._outcome.status, outcome=self._outcome)
        return self._waiting(state, started)

    def _waiting(self, state: EngineState | None, started: Started | None) -> Observation:
        if started or self.folder.building.exists() or (state and state.phase is Phase.RUNNING):
            return Observation.under_way(self.folder, started)
        if trouble := self._trouble or self._statuses.trouble:
            return Observation(Status.QUEUED, Reason.UNREACHABLE, trouble)
        if state and state.phase is Phase.WAITING and state.message:
            return Observation(Status.QUEUED, Reason.RESOURCES, state.message, state.position)
        return Observation(Status.QUEUED)

    def _prepare(self) -> None:
        beat = handing_in.heartbeat(self.folder)
        with suppress(FileNotFoundError):
            self._trouble = beat.read_text() or None
            # By our own clock, since the file server's may differ.
            if self._since(beat.stat().st_mtime_ns) < 5 * handing_in.BEAT_SECONDS:
                return
        if time.monotonic() < self._next_try:
            return
        self._trouble = None
        if self._builds_first() and not self.folder.stop.exists():
            self._start_builder()
        else:
            handing_in.hand_in(self._scheduler, self.folder)

    def _builds_first(self) -> bool:
        return self._scheduler.settings.builds_first and environments.needs_building(
            read_record(JobSpec, self.folder.spec), read_record(Launch, self.folder.launch).site
        )

    def _start_builder(self) -> None:
        handing_in.heartbeat(self.folder).write_text("")
        with self.folder.runner_log.open("ab") as log:
            builder = subprocess.Popen(
                our_command("backends.agent", "hand-in", self.folder.root),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=builder.wait, daemon=True).start()

    def _engine_state(self, engine_id: str) -> EngineState | None:
        if not (answer := self._statuses.of(engine_id)):
            return None
        if answer.state:
            return answer.state
        # The engine has forgotten it. A runner that still beats is alive all the same.
        with suppress(FileNotFoundError):
            is_beating = time.time() - self.folder.started.stat().st_mtime < STALE_SECONDS
            if is_beating and not self.folder.outcome.exists():
                return EngineState(Phase.RUNNING)
        said = self._scheduler.verdict_in(endings.last_words(self.folder))
        return said or EngineState(Phase.ENDED)

    def _cancel_if_due(
        self, engine_id: str, state: EngineState | None, started: Started | None
    ) -> None:
        """A runner that has started stops by itself, and saves what it has."""
        stop = find_record(Kill, self.folder.stop)
        is_overdue = stop and (not started or (stop.force and self._since(stop) > _FORCE_SECONDS))
        is_due = is_overdue or (state and state.phase is Phase.NEVER)
        if is_due and not self._is_cancelled and time.monotonic() >= self._next_try:
            self._scheduler.cancel(engine_id)
            self._is_cancelled, self._trouble = True, None
            self._statuses.hurry()

    def _ending(self, state: EngineState | None, recorded: Outcome | None) -> Outcome | None:
        if state and state.phase is Phase.NEVER and self._is_cancelled:
            refusal = Outcome.failed(Reason.SETUP_FAILED, state.message or "")
            write_record(self.folder.outcome, refusal, sync=True)
            return refusal
        if not (state and state.phase is Phase.ENDED):
            if recorded and "recorded" not in self._first_seen:
                self._statuses.hurry()
            return recorded if recorded and self._since("recorded") > _VERDICT_SECONDS else None
        exists_now(self.folder.outcome)  # The runner may have written it since we looked.
        outcome = find_record(Outcome, self.folder.outcome) or endings.without_record(self.folder)
        if outcome.results and not endings.may_be_engines_doing(outcome):
            return outcome
        if self.folder.stop.exists():
            return replace(Outcome.killed(outcome.exit_code), results=outcome.results)
        return endings.with_verdict(outcome, state.reason, state.message)

    def _since(self, what: object) -> float:
        """How long ago we first saw something."""
        return time.monotonic() - self._first_seen.setdefault(what, time.monotonic())

    def _after_a_pause(self) -> float:
        return time.monotonic() + self._scheduler.pauses[1]
