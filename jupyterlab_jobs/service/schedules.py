"""Cron schedules, which submit a job each time that they are due."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from jupyterlab_jobs.model.errors import InputError, JobsError, NotFoundError
from jupyterlab_jobs.model.job import ID_PATTERN, iso_time, new_id, timestamp
from jupyterlab_jobs.model.schedule import Schedule, ScheduleRequest
from jupyterlab_jobs.model.spec import JobSpec, Private, Submission
from jupyterlab_jobs.model.text.times import cron_times, zone_named
from jupyterlab_jobs.service.jobs.live import LiveJobs
from jupyterlab_jobs.service.jobs.manager import JobManager
from jupyterlab_jobs.service.updates import Updates
from jupyterlab_jobs.service.webhook import Webhook
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import read_record, write_record
from jupyterlab_jobs.util.retry import wait_for_event

_PREVIEWED_RUNS = 3
_MAX_MISSED_RUNS = 10_000
# Timers stop while a laptop sleeps, so the clock is read at least this often.
_RECHECK_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredSchedule:
    """A schedule's file, with all that is needed to submit its job."""

    schedule: Schedule
    spec: JobSpec
    private: Private


class Schedules:
    """Stores the schedules of a home, and runs them."""

    def __init__(
        self, home: Home, live: LiveJobs, jobs: JobManager, webhook: Webhook, updates: Updates
    ) -> None:
        self._folder = home.schedules
        self._live = live
        self._jobs = jobs
        self._webhook = webhook
        self._updates = updates
        self.clock: Callable[[], float] = time.time
        self._wake = asyncio.Event()
        self._stored: dict[str, StoredSchedule] = {}
        for path in self._folder.glob("*.json"):
            try:
                stored = read_record(StoredSchedule, path)
                self._view(stored.schedule)  # A zone that is unknown now must not stop the others.
                self._stored[path.stem] = stored
            except (JobsError, OSError) as error:
                log.warning("Skipping a schedule: %s", error)

    @property
    def active_count(self) -> int:
        return sum(not stored.schedule.paused for stored in self._stored.values())

    def all(self) -> list[Schedule]:
        found = (self._view(stored.schedule) for stored in self._stored.values())
        return sorted(found, key=lambda schedule: schedule.created_at)

    def resolve(self, text: str) -> Schedule:
        """Find a schedule by its id or name, or else by the start of its id."""
        found = [s for s in self.all() if text in (s.id, s.name)]
        found = found or [s for s in self.all() if s.id.startswith(text)]
        if found[1:]:
            raise InputError(f"Several schedules match {text!r}: {', '.join(s.id for s in found)}.")
        if not found:
            raise NotFoundError(f"No schedule is {text!r}. `jupyter jobs schedules` shows them.")
        return found[0]

    def spec(self, schedule_id: str) -> JobSpec:
        return self._stored[schedule_id].spec

    def put(self, schedule_id: str, request: ScheduleRequest) -> Schedule:
        """Create or update a schedule. An update keeps its history, and whether it is paused."""
        if not ID_PATTERN.fullmatch(schedule_id):
            raise InputError("A schedule's id is 10 lower-case letters and digits.")
        spec, now = request.spec, iso_time(self.clock())
        if spec.start_at or spec.after:
            raise InputError("--cron says when a job starts, so --at and --after cannot.")
        zone = zone_named(request.timezone)
        if next(cron_times(request.cron, zone, self.clock()), None) is None:
            raise InputError(f"{request.cron!r} would never be due.")
        labels = (spec.name, "cell" if spec.cell else "command", spec.folder, spec.notebook)
        schedule = Schedule(schedule_id, *labels, request.cron, zone.key, now, now)
        if old := self._stored.get(schedule_id):
            kept = ("created_at", "paused", "last_job", "skipped", "missed")
            schedule = replace(schedule, **{key: getattr(old.schedule, key) for key in kept})
        return self._save(StoredSchedule(schedule, spec, request.private))

    def pause(self, schedule_id: str, *, paused: bool) -> Schedule:
        """Pause or resume a schedule. Runs that were due during the pause are skipped."""
        stored = self._stored[schedule_id]
        if stored.schedule.paused == paused:
            return self._view(stored.schedule)
        schedule = replace(stored.schedule, paused=paused, settled_until=iso_time(self.clock()))
        return self._save(replace(stored, schedule=schedule))

    def delete(self, schedule_id: str) -> None:
        (self._folder / f"{schedule_id}.json").unlink(missing_ok=True)
        del self._stored[schedule_id]
        self._updates.publish("schedule", schedule_id)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            await self.start_those_due()
            runs = (timestamp(run) for schedule in self.all() for run in schedule.next_runs[:1])
            pause = min(_RECHECK_SECONDS, min(runs, default=math.inf) - self.clock())
            await wait_for_event(self._wake, max(pause, 0.05) if self._stored else None)

    async def start_those_due(self) -> None:
        for schedule_id in list(self._stored):
            try:
                await self._start_if_due(schedule_id)
            except Exception:
                log.exception("Could not run the schedule %s; trying again", schedule_id)
                await asyncio.sleep(1)

    async def _start_if_due(self, schedule_id: str) -> None:
        if not (stored := self._stored.get(schedule_id)) or stored.schedule.paused:
            return
        schedule, now = stored.schedule, self.clock()
        due = list(takewhile(now.__ge__, islice(_due_times(schedule), _MAX_MISSED_RUNS)))
        if not due:
            return
        missed = schedule.missed + len(due) - 1  # Only one of them is made up for.
        schedule = replace(schedule, settled_until=iso_time(now), missed=missed)
        # By lineage, so that a restart of the last run counts as that run.
        live = (job for job in self._live.jobs() if job.lineage == schedule.last_job)
        if last := next(live, None):
            message = f"A run was skipped, since job {last.id} was still {last.status.value}."
            schedule = replace(schedule, skipped=schedule.skipped + 1, message=message)
        else:
            # The id follows from the due time, so a crash cannot make it run twice.
            job_id = new_id(hashlib.sha256(f"{schedule_id} {due[0]}".encode()).digest())
            try:
                submission = Submission(job_id, stored.spec, stored.private)
                await self._jobs.submit(submission, schedule=schedule_id)
                schedule = replace(schedule, last_job=job_id, message=None)
            except JobsError as error:
                schedule = replace(schedule, message=f"A run could not be submitted. {error}")
                self._webhook.schedule_failed(schedule)
        if self._stored.get(schedule_id) is stored:
            self._save(replace(stored, schedule=schedule))
        elif edited := self._stored.get(schedule_id):  # It was changed during the submission.
            schedule = replace(edited.schedule, last_job=schedule.last_job)
            self._save(replace(edited, schedule=schedule))

    def _save(self, stored: StoredSchedule) -> Schedule:
        schedule = stored.schedule
        self._folder.mkdir(mode=0o700, exist_ok=True)
        write_record(self._folder / f"{schedule.id}.json", stored, sync=True)
        self._stored[schedule.id] = stored
        self._updates.publish("schedule", schedule.id)
        self._wake.set()
        return self._view(schedule)

    def _view(self, schedule: Schedule) -> Schedule:
        runs = () if schedule.paused else islice(_due_times(schedule), _PREVIEWED_RUNS)
        return replace(schedule, next_runs=list(map(iso_time, runs)))


def _due_times(schedule: Schedule) -> Iterator[float]:
    zone = zone_named(schedule.timezone)
    return cron_times(schedule.cron, zone, timestamp(schedule.settled_until))
