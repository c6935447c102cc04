"""One job from its claim to its exit record. It needs nobody once launched."""

from __future__ import annotations

import os
import shutil
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import put_tree
from jupyterlab_jobs.folders.checkpoints import carry_over_results
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.events import DATASPHERE_PROGRESS_FILE, LatestMetrics
from jupyterlab_jobs.model.job import (
    Attempt,
    Outcome,
    Reason,
    Status,
    Usage,
    iso_time,
    now,
    timestamp,
)
from jupyterlab_jobs.model.results import CellResults, Results
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.runner import gpus, outcomes
from jupyterlab_jobs.runner.claiming import claim, claim_after_requeue
from jupyterlab_jobs.runner.contact import Contact
from jupyterlab_jobs.runner.errands import JobErrands, StoppedError
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.masking import Masker
from jupyterlab_jobs.runner.meter import Meter
from jupyterlab_jobs.runner.outcomes import Ending
from jupyterlab_jobs.runner.processes import ProcessTree, node_name
from jupyterlab_jobs.runner.program import Program
from jupyterlab_jobs.runner.reports import Reports
from jupyterlab_jobs.runner.silence import Silence
from jupyterlab_jobs.runner.surroundings import Surroundings
from jupyterlab_jobs.runner.unsent.access import Access, can_intercept, lay_out
from jupyterlab_jobs.runner.watch import Watch
from jupyterlab_jobs.runner.workspace import Workspace
from jupyterlab_jobs.secrets.placeholders import reveal_secrets
from jupyterlab_jobs.storage.layout import NOTIFY_STATUS, Home, JobFolder, Launch, Started
from jupyterlab_jobs.storage.records import from_json, read_record, to_json, write_record

if TYPE_CHECKING:
    from jupyterlab_jobs.runner.transfers import Transfers

_LONGEST_PAUSE = 30
_LEAST_SECONDS = 0.001


class Run:
    """`execute`, `build` and `recover` each say whether all went well."""

    def __init__(self, folder: JobFolder, notify_pipe: int | None) -> None:
        self._folder = folder
        self._launch = read_record(Launch, folder.launch)
        self._private = read_record(Private, folder.private)
        self._spec = reveal_secrets(read_record(JobSpec, folder.spec), self._private.secrets)
        self._masker = Masker(
            self._private.secrets.values(), self._private.environment, self._launch.env
        )
        self._journal = Journal(folder, self._masker, notify_pipe, self._launch.log_sizes)
        self._contact = Contact(folder, self._journal, by_files=self._launch.is_remote)
        self._errands = JobErrands(folder, self._journal, self._contact)
        self._store = BlobStore(Home(Path(self._launch.home)).blobs)
        self._tree = ProcessTree(self._launch.job_id)
        self._started = Started(os.getpid(), now(), node_name(), attempts=self._launch.earlier)
        self._has_workers = bool(self._spec.team or self._launch.has_guests)
        self._waited = 0.0
        self._used = Usage()
        self._was_told_to_stop: Reason | None = None
        self._begin_attempt()

    def execute(self) -> bool:
        if not claim(self._folder.claim):
            if not (last := claim_after_requeue(self._folder, self._spec.max_attempts)):
                return False
            self._started = replace(self._started, attempts=last[0].attempts)
            self._used = last[1].usage
            self._workspace.ledger.load()
            self._next_attempt(last[1])
            self._folder.outcome.unlink(missing_ok=True)
        ids = self._launch.gpu_ids or (gpus.visible() if self._launch.gpus else [])
        self._started = replace(self._started, gpu_ids=ids, gpu_model=gpus.model(ids))
        self._announce()
        self._tree.adopt_orphans()
        seconds_before = self._used.seconds
        outcome = self._guarded(self._run_attempts)
        assert outcome
        held = seconds_before + time.time() - timestamp(self._started.at) - self._waited
        outcome = replace(outcome, **vars(self._latest))
        final = self._finish(replace(outcome, usage=replace(self._used, seconds=held)))
        return final.status is Status.COMPLETED

    def build(self) -> bool:
        """Prepare the job's software ahead of its run. If that fails, the job has ended."""
        if self._folder.claim.exists():
            return not self._folder.outcome.exists()
        self._errands.is_rehearsal = True
        if failure := self._guarded(lambda: self._set_up(self._prepare)):
            self._finish(failure)
        self._journal.sync()
        return not failure

    def recover(self) -> bool:
        """Tidy up after a runner that died: end its processes and keep the files they wrote."""
        if self._folder.outcome.exists():
            return True
        self._tree.kill()
        self._workspace.ledger.load()
        message = (
            "Its runner vanished: it was killed from outside (SIGKILL), or the machine restarted."
        )
        lost = (
            Outcome.killed() if self._folder.stop.exists() else Outcome.failed(Reason.LOST, message)
        )
        with suppress(JobsError, OSError):
            began = timestamp(read_record(Started, self._folder.started).at)
            lost = replace(lost, usage=Usage(max(0, self._folder.started.stat().st_mtime - began)))
        self._finish(lost)
        return True

    def _begin_attempt(self) -> None:
        folder, launch = self._folder, replace(self._launch, attempt=self._attempt)
        self._surroundings = Surroundings(folder, launch, self._spec, self._private, self._errands)
        self._workspace = Workspace(self._work_root(), self._spec, self._store, folder.scratch)
        self._transfers: Transfers | None = None
        self._access: Access | None = None
        self._cell: CellResults | None = None
        self._latest = LatestMetrics()

    @property
    def _attempt(self) -> int:
        return len(self._started.attempts) + 1

    @property
    def _time_left(self) -> float | None:
        used = self._launch.seconds_used + self._used.seconds
        return self._spec.timeout and max(self._spec.timeout - used, _LEAST_SECONDS)

    def _announce(self) -> None:
        write_record(self._folder.started, self._started, sync=self._launch.is_remote)
        self._journal.ring(NOTIFY_STATUS)

    def _run_attempts(self) -> Outcome:
        while True:
            if self._attempt > 1:
                self._journal.warn(f"Attempt {self._attempt} of {self._spec.max_attempts}.")
            outcome = self._set_up(self._prepare, self._lay_out) or self._run_program()
            if self._was_told_to_stop is Reason.LOST and outcome.is_lost_or_signalled:
                # A shutdown signals every process, and the job's may be the first to end.
                return outcomes.stopped(self._spec, Reason.LOST, outcome.exit_code)
            is_last = self._attempt >= self._spec.max_attempts or self._was_told_to_stop
            if is_last or not outcomes.is_worth_retrying(self._spec, outcome):
                return outcome
            self._errands.needs_force = False
            pause = min(_LONGEST_PAUSE, 2 ** (self._attempt - 2))
            if stopped := self._set_up(partial(self._errands.pause, pause)):
                return stopped
            self._next_attempt(outcome)
            self._announce()

    def _next_attempt(self, failed: Outcome) -> None:
        """It starts from the same inputs, and the checkpoints that the last one wrote."""
        failed = replace(failed, message=self._masker.message(failed.message))
        self._journal.warn(f"Attempt {self._attempt} failed. {failed.message}")
        earlier = [*self._started.attempts, Attempt.of(self._attempt, failed, self._journal.size)]
        self._started = replace(self._started, attempts=earlier)
        self._surroundings.remove_container()
        self._workspace.keep_uploaded()
        self._cell = None
        left = self._with_results(failed).results or failed.results
        self._spec = carry_over_results(self._spec, self._store, left)
        self._folder.saving.unlink(missing_ok=True)
        shutil.rmtree(self._folder.scratch, ignore_errors=True)
        self._workspace.remove()
        self._begin_attempt()

    def _work_root(self) -> Path:
        if scratch := os.environ.get(self._launch.scratch_variable or ""):
            return Path(scratch).resolve() / self._launch.job_id / self._folder.work.name
        return self._folder.work

    def _set_up(self, *steps: Callable[[], None]) -> Outcome | None:
        """How the job ends, if it cannot go on."""
        try:
            for step in steps:
                if self._folder.stop.exists():
                    return Outcome.killed()
                step()
        except StoppedError as stopped:
            return outcomes.stopped(self._spec, stopped.reason)
        except JobsError as error:
            return Outcome.failed(Reason.SETUP_FAILED, str(error))
        except OSError as error:
            return Outcome.failed(Reason.SETUP_FAILED, f"It could not be set up: {error}")
        return None

    def _prepare(self) -> None:
        self._folder.scratch.mkdir(mode=0o700, exist_ok=True)
        if self._errands.is_rehearsal or not self._has_workers:  # Each prepares its own node.
            self._surroundings.prepare()
        if self._spec.downloads or self._spec.uploads:
            from jupyterlab_jobs.runner.transfers import Transfers

            self._transfers = Transfers(self._spec, self._surroundings, self._folder.scratch)

    def _lay_out(self) -> None:
        is_apart = self._has_workers or self._surroundings.runtime.container
        self._access = lay_out(
            self._workspace,
            self._folder,
            self._launch,
            self._transfers,
            is_intercepted=not is_apart and can_intercept(self._spec, self._launch),
        )

    def _run_program(self) -> Outcome:
        their_file = (
            self._workspace.folder / DATASPHERE_PROGRESS_FILE if self._spec.template else None
        )
        reports = Reports(self._journal, self._attempt, self._folder.metrics, their_file)
        self._latest = reports.latest
        silence = Silence(self._spec.stall, self._folder, self._journal)
        watch = Watch(self._time_left, self._contact, reports, silence)
        self._journal.system(f"Job {self._launch.job_id} started on {self._started.node}.")
        if self._spec.carried:
            self._journal.warn("It goes on with the files that the last attempt wrote.")
        for name in self._workspace.changed_in_place():
            self._journal.warn(
                f"{name} has changed since the job was submitted, and the job reads it as it is "
                "now. Only files named by a relative path are frozen."
            )
        ending = self._lead_team(watch) if self._has_workers else self._run_alone(watch)
        self._used = self._used.plus(ending.usage)
        self._waited += ending.waited
        self._was_told_to_stop = watch.was_told_to_stop
        self._errands.needs_force = True
        if self._transfers:
            self._transfers.upload(self._workspace)
        if results := (ending.report or {}).get("results"):
            error = self._masker.json(results["error"])
            self._cell = from_json(CellResults, {**results, "error": error})
        if self._access and self._access.failure:
            return Outcome.failed(Reason.SETUP_FAILED, self._access.failure, 1)
        return outcomes.judge(self._spec, ending, self._cell)

    def _run_alone(self, watch: Watch) -> Ending:
        meter = Meter(self._tree, self._started.gpu_ids, self._journal, self._attempt)
        assert self._access
        program = Program(self._spec, self._journal, self._tree, watch, meter, self._access)
        program.on_saving = self._mark_saving
        address = None
        if self._spec.serves:
            from jupyterlab_jobs.runner.ports import free_port

            host, port = socket.gethostname() if self._launch.is_batch else "127.0.0.1", free_port()
            listens_on = "0.0.0.0" if self._launch.is_batch else host
            self._surroundings.add_variables({"JUPYTER_IP": listens_on, "JUPYTER_PORT": str(port)})
            address = f"{host}:{port}"
        try:
            program.start(self._surroundings, self._workspace)
        except (JobsError, OSError, ValueError) as error:
            self._access.close()
            code = 127 if isinstance(error, FileNotFoundError) else 126
            failure = Outcome.failed(Reason.SETUP_FAILED, f"It could not be started: {error}", code)
            return Ending(code, None, None, Usage(), outcome=failure)
        if address or self._spec.timeout:
            self._announce_start(address=address)
        return program.run()

    def _lead_team(self, watch: Watch) -> Ending:
        from jupyterlab_jobs.runner.team.captain import Captain

        job = (self._spec, replace(self._launch, attempt=self._attempt), self._private)
        parts = (self._journal, self._tree, watch, self._announce_start)
        return Captain(self._folder, job, *parts).run(self._workspace)

    def _announce_start(self, **facts: Any) -> None:
        ends_at = iso_time(time.time() + left) if (left := self._time_left) else None
        self._started = replace(self._started, ends_at=ends_at, **facts)
        self._announce()

    def _guarded(self, work: Callable[[], Outcome | None]) -> Outcome | None:
        try:
            return work()
        except Exception as error:
            traceback.print_exc()
            self._tree.kill()
            return Outcome.failed(Reason.LOST, f"Its runner failed: {error!r}")

    def _finish(self, outcome: Outcome) -> Outcome:
        """Whatever happens, leave an exit record, once all that it speaks of is on disk."""
        self._surroundings.remove_container()
        for mark in (self._folder.stalled, self._folder.building, self._folder.awaiting_workers):
            mark.unlink(missing_ok=True)
        self._contact.beat_from_now_on()
        outcome = self._with_results(outcome)
        outcome = replace(outcome, message=self._masker.message(outcome.message), finished_at=now())
        self._folder.claim.write_bytes(b"")
        self._journal.system(f"Job {outcome.status.value}. {outcome.message or ''}".strip())
        self._journal.sync()
        write_record(self._folder.outcome, outcome, sync=True)
        self._journal.ring(NOTIFY_STATUS)
        shutil.rmtree(self._folder.scratch, ignore_errors=True)
        if self._workspace.saved_whole:
            self._workspace.remove()
        return outcome

    def _mark_saving(self) -> None:
        if self._launch.is_remote:
            with suppress(OSError):
                self._folder.saving.touch()

    def _with_results(self, outcome: Outcome) -> Outcome:
        if not self._workspace.has_begun:
            return outcome
        self._mark_saving()
        workspace, notices = self._workspace, self._workspace.notices
        if self._journal.failure:
            notices.append(
                f"Part of the log could not be stored: {self._journal.failure.strerror}."
            )
        try:
            workspace.note_missing_outputs(changes := workspace.changes())
            seen = put_tree(self._store, workspace.seen(changes))
            missed = self._access.unanswered if self._access else []
            results = Results(put_tree(self._store, changes), self._cell, notices, seen, missed)
            ref = self._store.put_document(to_json(results), results.refs)
            if self._launch.is_remote:
                self._store.make_portable(ref)
            self._store.sync([ref])
            outcome = replace(outcome, results=ref)
        except (JobsError, OSError) as error:
            self._workspace.saved_whole = False
            notices.append(str(error))
        if self._workspace.saved_whole:
            return outcome
        message = (
            f"Not all of its results could be saved; its files are in {self._workspace.folder}."
        )
        if outcome.status is Status.COMPLETED:
            outcome = replace(outcome, status=Status.FAILED, reason=Reason.ERROR, exit_code=1)
        return replace(outcome, message=f"{outcome.message or ''} {message} {notices[-1]}".strip())
