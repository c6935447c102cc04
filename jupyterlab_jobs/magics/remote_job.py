"""`%%remote_job`: submits the cell, or attaches to an identical job, and waits for it."""

from __future__ import annotations

import traceback
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from types import FunctionType

from jupyterlab_jobs.actions.dedup import find_identical_job, is_version_of_cell
from jupyterlab_jobs.actions.load import LoadOptions
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.cell_names import read_cell
from jupyterlab_jobs.capture.draft import Draft
from jupyterlab_jobs.capture.work.cell import CellWork
from jupyterlab_jobs.magics.caller_scope import CallerScope
from jupyterlab_jobs.magics.follow import wait_in_cell
from jupyterlab_jobs.magics.output import JobCard, detached_error, rebuild_exception
from jupyterlab_jobs.magics.session import KernelSession, notebook_path, warn
from jupyterlab_jobs.magics.stale_variables import UnreturnedVariables
from jupyterlab_jobs.model.errors import InputError, JobsError
from jupyterlab_jobs.model.job import Job, ResolvedPlacement, Status, new_id
from jupyterlab_jobs.model.results import CellError
from jupyterlab_jobs.model.schedule import Schedule
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.text.tables import schedule_summary
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.state import Sent
from jupyterlab_jobs.state.analysis.hints import facts_about


@dataclass(frozen=True)
class _NotebookCell(CellWork):
    """A cell that also sees its caller's variables, and is checked against earlier jobs."""

    _: KW_ONLY
    scope: CallerScope
    unreturned: UnreturnedVariables

    def capture(self, target: ResolvedPlacement, store: BlobStore) -> Draft:
        with self.scope.exposed():
            draft = super().capture(target, store)
            if draft.sent and (self.scope.shadowing or self.unreturned):
                self._check_inputs(draft.sent)
        return draft

    def _check_inputs(self, sent: Sent) -> None:
        """Refuse a cell that would get another value than the one it means."""
        options, names = self.options, self.names
        facts = [
            facts_about(each.__code__)
            for each in sent.tracker.table.objects
            if type(each) is FunctionType and each.__globals__ is self.session.namespace
        ]
        self.scope.check_shadowing({name for each in facts for name in (*each.reads, *each.writes)})
        assigned = {*names.writes, *(name for each in facts for name in each.writes)}
        indirect = {name for each in facts for name in each.reads} - assigned
        reads = {*names.reads, *indirect}.difference(options.send, options.skip)
        if not options.dry_run:
            self.unreturned.check_job_inputs(reads.difference(names.maybe), self.source)
        warn(*self.unreturned.warnings(reads, self.source))


def run_remote_cell(session: KernelSession, source: str, options: Options) -> None:
    cell, submitter = _read(session, source, options), session.submitter
    draft = submitter.capture(cell)
    if not options.dry_run:
        _warn_of_machine_variables(session, draft.environment.machine_specific)
    may_attach = not (options.dry_run or options.cron or options.new)
    if may_attach and (job := _find_job_to_attach(session, draft.spec, cell.scope)):
        submitter.notify_all(job.notices, known=draft.target.notices)
        _track_and_wait(session, job, cell, draft)
        return
    job_id = new_id()
    try:
        outcome = submitter.dispatch(draft, job_id)
    except KeyboardInterrupt:
        with suppress(JobsError):  # If the job was created after all, the user must be told.
            raise detached_error(session.client.get(job_id)) from None
        raise
    if isinstance(outcome, Job):
        _track_and_wait(session, outcome, cell, draft)
    else:
        print(schedule_summary(outcome) if isinstance(outcome, Schedule) else outcome)


def _read(session: KernelSession, source: str, options: Options) -> _NotebookCell:
    shell = session.shell
    if not source.strip():
        raise InputError("The cell is empty. Put the code to run below the %%remote_job line.")
    try:
        names = read_cell(source, shell)
    except SyntaxError as error:
        lines = "".join(traceback.format_exception_only(error)).splitlines()
        raise rebuild_exception(CellError(type(error).__name__, str(error), lines)) from None
    return _NotebookCell(
        options,
        source,
        names,
        session.loader.session,
        notebook_path(shell),
        session.request.get("metadata", {}).get("cellId"),
        shell.displayhook.prompt_count,
        scope=CallerScope.of_caller(shell.user_ns, source, names, [*options.send, *options.sweep]),
        unreturned=session.pending_results.unreturned,
    )


def _track_and_wait(session: KernelSession, job: Job, cell: _NotebookCell, draft: Draft) -> None:
    """Remember the job, and wait for it unless it is detached."""
    options, sent_by_lineage = cell.options, session.loader.sent
    session.spec_of(job, draft.spec)
    session.jobs_of_this_execution.add(job.id)
    if job.trials:
        session.pending_results.add(job, [options.into or "sweep"])
    elif draft.sent:
        sent_by_lineage[job.lineage] = draft.sent
        session.pending_results.add(job, cell.names.writes, draft.spec.cell)
    try:
        if not options.detaches:
            wait_in_cell(session, job, LoadOptions(waited=True, quiet=options.quiet), cell.scope)
            return
        if not options.quiet:
            JobCard(session, job, detached=True).show()
        session.submitter.wait_until_submitted(job)
    finally:
        # Results that were not loaded may be pulled later, so watch what was sent for changes. It
        # is out of the loader meanwhile, or a second interrupt could leave it there unwatched.
        if sent := sent_by_lineage.pop(job.lineage, None):
            with cell.scope.exposed():
                sent.watch()
            sent_by_lineage[job.lineage] = sent


def _warn_of_machine_variables(session: KernelSession, names: list[str]) -> None:
    if fresh := sorted(set(names) - session.warned_variables):
        session.warned_variables.update(fresh)
        warn(
            f"Your change to {', '.join(fresh)} does not travel, since it describes this machine. "
            f"To set it in the job, add --env {fresh[0]}=VALUE."
        )


def _find_job_to_attach(session: KernelSession, spec: JobSpec, scope: CallerScope) -> Job | None:
    """Return a live job that is identical to `spec`, or warn of earlier versions of the cell.

    Jobs of the present execution do not count: a loop or a function means to start several.
    """
    started = session.jobs_of_this_execution
    live = [
        (job, session.spec_of(job))
        for job in session.own_jobs(active=True)
        if job.kind == "cell" and job.status is not Status.STOPPING and job.id not in started
    ]
    if identical := find_identical_job(session.client.home, spec, live):
        warn(
            f"Job {identical.id} already runs this cell on the same inputs, so it is attached "
            "to. --new starts another."
        )
        return identical

    def is_earlier_version(other: JobSpec) -> bool:
        is_same_code = spec.cell and other.cell and spec.cell.source == other.cell.source
        is_another_call = scope.has_variables and is_same_code
        return is_version_of_cell(spec, other) and not is_another_call

    earlier = [job for job, other in live if not started and is_earlier_version(other)]
    for job in earlier[:3]:
        warn(
            f"Job {job.label} is still {job.status.value} with this cell's earlier code or "
            f"inputs. `%job kill {job.id}` stops it."
        )
    return None
