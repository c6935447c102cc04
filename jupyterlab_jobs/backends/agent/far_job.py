"""One job as the far side sees it: its folder first, and the scheduler for what that cannot say."""

from __future__ import annotations

import math
import os
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from jupyterlab_jobs.backends.agent import handing_in
from jupyterlab_jobs.backends.agent.statuses import Statuses
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import endings
from jupyterlab_jobs.backends.remote.holds import is_beating
from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.backends.remote.unflushed import FlushedReader
from jupyterlab_jobs.backends.schedulers.base import EngineState, Phase, Scheduler
from jupyterlab_jobs.environments.choice import needs_building
from jupyterlab_jobs.model.errors import StorageError, UnreachableError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status
from jupyterlab_jobs.model.spec import JobSpec, Kill
from jupyterlab_jobs.storage.layout import JobFolder, Launch, Started
from jupyterlab_jobs.storage.records import find_record, read_record, write_record
from jupyterlab_jobs.util.disk import exists_now

_FORCE_SECONDS = 10  # for the runner to act on a forced kill, before the engine is asked to
_VERDICT_SECONDS = 180  # for an engine to say why it ended a job


class FarJob:
    def __init__(self, folder: JobFolder, scheduler: Scheduler[Any], statuses: Statuses) -> None:
        self.folder = folder
        self.journal = FlushedReader(folder)
        self.engine_id: str | None = None
        self.has_asked = False  # for a file that was not sent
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

    def forget(self) -> None:
        awaited = self._job.depends_on if "_job" in vars(self) else []
        for engine_id in filter(None, (self.engine_id, *awaited)):
            self._statuses.forget(engine_id)

    @cached_property
    def _job(self) -> Job:
        return read_record(Job, self.folder.record)

    def look(self) -> Observation:
        """Also takes whatever step is due: handing in, cancelling, saving what a dead job left."""
        with self._turn:
            names = _listing(self.folder)
            self.has_asked = self.folder.requests.name in names
            if self.folder.launch.name not in names:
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
        if recorded and not (self.engine_id and recorded.is_lost_or_signalled):
            self._outcome = recorded
        elif self.engine_id and not self._outcome:
            state = self._engine_state(self.engine_id, started)
            self._cancel_if_due(self.engine_id, state, started)
            self._outcome = self._ending(state, recorded)
        if self._outcome:
            return Observation(self._outcome.status, outcome=self._outcome)
        return self._waiting(state, started)

    def _waiting(self, state: EngineState | None, started: Started | None) -> Observation:
        if started and state and state.phase is Phase.WAITING:
            return Observation(
                Status.QUEUED, Reason.PREEMPTED, "It lost its node, and waits again."
            )
        if started or self.folder.building.exists() or (state and state.phase is Phase.RUNNING):
            return Observation.under_way(self.folder, started)
        if trouble := self._trouble or self._statuses.trouble:
            return Observation(Status.QUEUED, Reason.UNREACHABLE, trouble)
        if state and state.phase is Phase.WAITING and state.message:
            reason = state.reason or Reason.RESOURCES
            return Observation(Status.QUEUED, reason, state.message, state.position)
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
        return self._scheduler.settings.builds_first and needs_building(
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

    def _engine_state(self, engine_id: str, started: Started | None) -> EngineState | None:
        answer = self._statuses.of(engine_id)
        # An answer from before the start would make a running job look requeued.
        seen_at = time.monotonic() - self._since(started.at) if started else -math.inf
        if not answer or answer.asked_at < seen_at:
            return None
        is_requeued = answer.state and answer.state.phase is Phase.WAITING
        if started and is_requeued and len(started.attempts) + 1 >= self._job.max_attempts:
            return EngineState(
                Phase.NEVER, "It lost its node, with no attempt left.", Reason.PREEMPTED
            )
        if answer.state:
            return answer.state
        # The engine has forgotten it. A runner that still beats is alive all the same.
        if is_beating(self.folder):
            return EngineState(Phase.RUNNING)
        said = self._scheduler.verdict_in(endings.stderr_tail(self.folder))
        return said or EngineState(Phase.ENDED)

    def _cancel_if_due(
        self, engine_id: str, state: EngineState | None, started: Started | None
    ) -> None:
        """A runner that has started stops by itself, and saves what it has."""
        stop = find_record(Kill, self.folder.stop)
        is_queued = not started or (state and state.phase is Phase.WAITING)
        is_overdue = stop and (is_queued or (stop.force and self._since(stop) > _FORCE_SECONDS))
        is_due = is_overdue or (state and state.phase is Phase.NEVER)
        if is_due and not self._is_cancelled and time.monotonic() >= self._next_try:
            self._scheduler.cancel(engine_id)
            self._is_cancelled, self._trouble = True, None
            self._statuses.hurry()

    def _ending(self, state: EngineState | None, recorded: Outcome | None) -> Outcome | None:
        is_given_up = state and state.phase is Phase.NEVER and self._is_cancelled
        if not (state and (state.phase is Phase.ENDED or is_given_up)):
            return self._without_verdict(state, recorded)
        exists_now(self.folder.outcome)  # The runner may have written it since we looked.
        if is_given_up and not self.folder.claim.exists():
            outcome = handing_in.refusal(self._job, state.message or "")
            write_record(self.folder.outcome, outcome, sync=True)
            return outcome
        outcome = find_record(Outcome, self.folder.outcome) or endings.without_record(self.folder)
        if outcome.results and not outcome.is_lost_or_signalled:
            return outcome
        if self.folder.stop.exists():
            return outcome.with_cause(Reason.KILLED, Outcome.killed().message)
        if not self.folder.claim.exists() and self._job.depends_on:
            # PBS deletes a job whose dependency has failed, just as a user would.
            answers = list(map(self._statuses.of, self._job.depends_on))
            if not all(answers):
                return None
            if any(a and (not a.state or a.state.phase is Phase.ENDED) for a in answers):
                return handing_in.refusal(self._job, "")
        return outcome.with_cause(state.reason, state.message)

    def _without_verdict(
        self, state: EngineState | None, recorded: Outcome | None
    ) -> Outcome | None:
        if not recorded or (state and state.phase is Phase.WAITING):
            self._first_seen.pop("recorded", None)
            return None
        if "recorded" not in self._first_seen:
            self._statuses.hurry()
        return recorded if self._since("recorded") > _VERDICT_SECONDS else None

    def _since(self, what: object) -> float:
        """How long ago we first saw something."""
        return time.monotonic() - self._first_seen.setdefault(what, time.monotonic())

    def _after_a_pause(self) -> float:
        return time.monotonic() + self._scheduler.pauses[1]


def _listing(folder: JobFolder) -> list[str]:
    """This also makes NFS forget which of its names were absent."""
    try:
        return os.listdir(folder.root)  # noqa: PTH208
    except FileNotFoundError:
        return []
