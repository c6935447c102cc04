"""Follows the ranks while they run, and ends them all when one fails or the job must stop."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.job import Outcome, Reason, Usage
from jupyterlab_jobs.model.results import CellResults
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.runner import outcomes
from jupyterlab_jobs.runner.contact import Stop
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.outcomes import Ending
from jupyterlab_jobs.runner.program import THREADS_LEFT
from jupyterlab_jobs.runner.team.chorus import Chorus
from jupyterlab_jobs.runner.team.fates import Fate, first_to_fail
from jupyterlab_jobs.runner.team.gathering import Member
from jupyterlab_jobs.runner.team.link import Message
from jupyterlab_jobs.runner.watch import SAVING_SECONDS, Watch
from jupyterlab_jobs.storage.records import from_json

_OVERDUE_SECONDS = 5  # for word of a killed rank's end

Members = Mapping[int, Member]


class Play:
    def __init__(
        self, spec: JobSpec, team: WorkerGroup, chorus: Chorus, journal: Journal, watch: Watch
    ) -> None:
        self._spec = spec
        self._team = team
        self._chorus = chorus
        self._journal = journal
        self._watch = watch
        self._is_elastic = team.launcher == "elastic"
        self._failure: Outcome | None = None  # that is no rank's
        self._failed_at = self._kills_at = self._saves_until = math.inf
        self._is_closed = self._is_work_over = False
        self.fates: dict[int, Fate] = {}
        self.is_stopping = False
        self.stopped_for: Reason | None = None
        self.due_at = math.inf

    def stop(self, stop: Stop) -> None:
        is_saved = 0 in self.fates and self.fates[0].report
        if self._is_closed or (self._is_work_over and (is_saved or not stop.force)):
            return
        if not self.is_stopping:
            self.stopped_for = stop.reason
        self._end_all()
        if stop.force:
            self.due_at = self._kills_at = self._saves_until = time.monotonic()

    def fail(self, outcome: Outcome) -> None:
        if not (self.is_stopping or self._is_closed):
            self._failure, self._failed_at = outcome, time.monotonic()
            self._end_all()

    def lose(self, member: Member, members: Members) -> None:
        self._write_off(member)
        team = self._team
        left = sum(members[index].is_connected for index in range(team.workers))
        if member.index >= team.workers:
            self._journal.system(f"{member} is gone.")
        elif self._is_elastic and member.index and left >= (team.min_workers or 1):
            self._journal.warn(f"{member} was lost. The job goes on with the other {left}.")
        else:
            cause = "its node failed, or it was killed from outside"
            self.fail(Outcome.failed(Reason.LOST, f"{member} was lost: {cause}."))

    def enforce(self) -> None:
        if (moment := time.monotonic()) >= self.due_at:
            self.due_at = moment + 0.1
            self._signal([f for f in self._alive if moment >= self._limit(f)], signal.SIGKILL)

    def is_over(self, members: Members) -> bool:
        if self.is_stopping:
            moment = time.monotonic() - _OVERDUE_SECONDS
            return all(moment >= self._limit(fate) for fate in self._alive)
        # These launchers are on the first worker alone, and the others only serve them.
        count = 1 if self._team.launcher in ("mpi", "spark") else self._team.workers
        leading = [members[index] for index in range(count)]
        return all(each.exit_code is not None or not each.is_connected for each in leading)

    @property
    def grace_left(self) -> float | None:
        """For what a stopped rank has started. None if the ranks ended by themselves."""
        return max(0, self._kills_at - time.monotonic()) if self.is_stopping else None

    def close(self) -> None:
        self._is_closed, self.due_at = True, math.inf
        self._watch.work_is_over()
        for fate in self._alive:
            fate.was_stopped = True

    def verdict(self) -> tuple[Outcome | None, dict[str, Any] | None]:
        """Why the job failed, if it did, and the error for its cell to raise."""
        first = None if self.stopped_for else first_to_fail(list(self.fates.values()))
        # Those who lose a peer fail a moment before word of its lost worker comes.
        is_lost = self._failure and self._failure.reason is Reason.LOST
        first = None if is_lost or (first and first.failed_at > self._failed_at) else first
        for fate in self.fates.values():
            self._chorus.end_of(fate.rank)
            shown = [e for e in fate.errors if e["ename"] != "JobStopped"]
            last = shown[-1:] if fate.error else []
            self._chorus.tracebacks(fate.rank, shown[: len(shown) - len(last)], events.STDERR)
            self._chorus.tracebacks(fate.rank, [] if fate is first else last, events.RICH)
        if not first:
            is_silent = self._spec.cell and not (0 in self.fates and self.fates[0].report)
            silent = Outcome.failed(Reason.ERROR, "It ended before the cell had finished.", 1)
            return self._failure or (silent if is_silent and not self.stopped_for else None), None
        outcome, error = self._outcome_of(first), first.error
        if self._team.ranks > 1:
            blame = f"{first} failed first."
            outcome = replace(outcome, message=f"{blame} {outcome.message}")
            error = error and {**error, "traceback": [blame, *_lines(error)]}
        if error:
            self._chorus.rich(first.rank, {"type": "error", **error})
        return outcome, error

    def hear(self, member: Member, message: Message, data: bytes) -> None:
        kind, rank = message["type"], message.get("rank", -1)
        if kind == "up":
            self._on_up(member, rank)
        elif kind == "exit":
            self._on_exit(member, message["code"], message["said"])
        elif kind == "reports":
            self._chorus.reports(rank, data)
        elif not (fate := self.fates.get(rank)) or fate.member is not member:
            return  # of an earlier round
        elif kind == "output":
            self._watch.heard()
            self._chorus.output(rank, message["stream"], data)
            if message["stream"] == events.STDERR:
                fate.complain(data)
        elif kind == "cell":
            self._on_cell(fate, message["message"])
        else:
            self._on_ended(fate, message)

    @property
    def _alive(self) -> list[Fate]:
        return [fate for fate in self.fates.values() if fate.is_alive]

    def _limit(self, fate: Fate) -> float:
        return self._saves_until if fate.is_saving else self._kills_at

    def _end_all(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self._set_limits()
            number = signal.Signals[self._spec.stop_signal]
            self._signal([fate for fate in self._alive if not fate.is_saving], number)

    def _set_limits(self) -> None:
        self.due_at = self._kills_at = time.monotonic() + self._spec.grace
        self._saves_until = time.monotonic() + SAVING_SECONDS

    def _signal(self, fates: Iterable[Fate], number: signal.Signals) -> None:
        for fate in fates:
            if number is signal.SIGKILL and not (self.is_stopping or fate.was_stopped):
                self._journal.warn(THREADS_LEFT)
            fate.was_stopped = True
            fate.member.link.send("signal", rank=fate.rank, number=int(number))

    def _write_off(self, member: Member) -> None:
        for fate in self._alive:
            if fate.member is member:
                fate.is_alive = False

    def _on_up(self, member: Member, rank: int) -> None:
        if rank in self.fates:  # torchrun has begun another round.
            if first := first_to_fail(list(self.fates.values())):
                self._chorus.tracebacks(first.rank, first.errors, events.STDERR)
                self._journal.warn(f"{first} failed. {self._outcome_of(first).message}")
            self._journal.warn("The ranks are started again.")
            self.fates.clear()
        self.fates[rank] = fate = Fate(rank, member)
        if self.is_stopping:
            self._signal([fate], signal.SIGKILL)

    def _on_cell(self, fate: Fate, message: Message) -> None:
        if message["type"] == "saving":
            fate.is_saving = True
            if message["raised"] and not fate.was_stopped:
                self._on_failure(fate)
        elif message["type"] == "done":
            fate.is_saving, fate.report = False, message
            if "setup_failed" in message:
                self._on_failure(fate)
        elif message["type"] == "error":
            fate.errors.append(message)
        else:
            self._watch.heard()
            self._chorus.rich(fate.rank, message)
        fates = self.fates.values()
        is_done = all((f.is_saving or f.report) and f.raised_at == math.inf for f in fates)
        if is_done and len(fates) == self._team.ranks and not self.is_stopping:
            self._is_work_over = True
            self._watch.work_is_over()
            self._set_limits()  # A thread that the cell left running would keep it for ever.
            self._saves_until = math.inf

    def _on_failure(self, fate: Fate) -> None:
        fate.raised_at = time.monotonic()
        if not self._is_elastic:
            self._end_all()

    def _on_ended(self, fate: Fate, message: Message) -> None:
        fate.is_alive, fate.ended_at = False, time.monotonic()
        fate.returncode, fate.memory_ran_out = message["code"], message["memory_ran_out"]
        if self._spec.cell and not (fate.report or fate.returncode):
            fate.returncode = 1
        self._chorus.end_of(fate.rank)
        has_failed = fate.failed_at < math.inf
        if has_failed and not self._is_elastic:
            self._end_all()
        # Until it is released its launcher thinks it alive, and leaves the others time to save.
        if not self.is_stopping:
            code = 0 if self._is_work_over else fate.returncode
            fate.member.link.send("release", rank=fate.rank, code=code)

    def _on_exit(self, member: Member, code: int, said: str) -> None:
        member.exit_code = code
        self._write_off(member)
        is_early = member.index and self._team.launcher == "spark"
        if code or is_early:
            message = f"{member}: its launcher exited with code {code}. {said}".strip()
            self.fail(Outcome.failed(Reason.ERROR, message, code or 1))

    def _outcome_of(self, fate: Fate) -> Outcome:
        report = fate.report or {}
        cell = from_json(CellResults, report["results"]) if "results" in report else None
        stderr = fate.stderr.decode(errors="replace")
        # The shell under a launcher gives a signal as a code.
        code = 128 - fate.returncode if 128 < fate.returncode < 160 else fate.returncode
        if fate.was_stopped and code < 0:  # It was on its way out already.
            code = 1
        ending = Ending(code, None, fate.report, Usage(), stderr, fate.memory_ran_out)
        return outcomes.judge(self._spec, ending, cell)


def _lines(error: dict[str, Any]) -> list[str]:
    return list(error["traceback"] or [f"{error['ename']}: {error['evalue']}"])
