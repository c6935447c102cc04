"""`%%remote_job`: capture the cell, submit it or join its twin, and wait."""

from __future__ import annotations

import traceback
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from types import FunctionType

from jupyterlab_jobs.capture.analysis.cell_names import read_cell
from jupyterlab_jobs.capture.draft import Draft
from jupyterlab_jobs.capture.work.cell import CellInNotebook, capture_cell, notebook_path
from jupyterlab_jobs.magics.card import Card
from jupyterlab_jobs.magics.errors import as_raised
from jupyterlab_jobs.magics.loading import Pull
from jupyterlab_jobs.magics.scope import Scope
from jupyterlab_jobs.magics.session import Session, warn
from jupyterlab_jobs.magics.waiting import detached, wait_in_cell
from jupyterlab_jobs.model.errors import InputError, JobsError
from jupyterlab_jobs.model.job import Job, Status, new_id
from jupyterlab_jobs.model.results import CellError
from jupyterlab_jobs.model.spec import Cell, JobSpec, Libraries
from jupyterlab_jobs.model.text.tables import schedule_summary
from jupyterlab_jobs.options.definitions import Options
from jupyterlab_jobs.service_client.download import roll_back_unfinished
from jupyterlab_jobs.service_client.progress import store_with_progress
from jupyterlab_jobs.service_client.unsent import has_stale_files
from jupyterlab_jobs.state import Sent
from jupyterlab_jobs.state.analysis.hints import facts_about

_ALIKE = 0.5


def run_remote_cell(session: Session, source: str, options: Options) -> None:
    client, cell = session.client, _read(session, source)
    scope = Scope.of_caller(
        session.shell.user_ns, source, cell.names, [*options.send, *options.sweep]
    )
    roll_back_unfinished(client.home, warn)
    grant = client.grant(options.query)
    with (
        scope.lent(),
        store_with_progress(
            client.home.blobs, "Sending", quiet=options.quiet, dry=options.dry_run
        ) as store,
    ):
        captured = capture_cell(session.shell, cell, options, grant, store)
        _check_inputs(session, cell, options, scope, captured.sent)
    draft = captured.draft
    warn(*grant.notices, *captured.warnings)
    if options.dry_run:
        print(draft.preview())
        return
    _name_variables_left_behind(session, draft.environment.left_behind)
    if options.cron:
        _schedule(session, draft, options, options.cron)
        return
    job = None if options.new else _live_twin(session, draft.spec, scope)
    job_id = job.id if job else new_id()
    try:
        job = job or client.submit(draft.spec, draft.environment.private, job_id)
    except KeyboardInterrupt:
        with suppress(JobsError):  # If the job got through, the user must hear of it.
            raise detached(client.get(job_id)) from None
        raise
    warn(*(notice for notice in job.notices if notice not in grant.notices))
    session.spec_of(job, draft.spec)
    session.met_in_this_run.add(job.id)
    if job.trials:
        session.unpulled.add(job, [options.into or "sweep"])
    else:
        session.sent[job.lineage] = captured.sent
        session.unpulled.add(job, cell.names.writes, draft.spec.cell)
    try:
        if not options.detaches:
            wait_in_cell(session, job, Pull(waited=True, quiet=options.quiet), scope)
            return
        if not options.quiet:
            Card(session, job, detached=True).show()
        warn(*client.see_off(job))
    finally:
        # Out of the session until it is watched, so that a second interrupt spoils nothing.
        if sent := session.sent.pop(job.lineage, None):
            with scope.lent():
                sent.watch()
            session.sent[job.lineage] = sent


def _schedule(session: Session, draft: Draft, options: Options, cron: str) -> None:
    spec, private = draft.spec, draft.environment.private
    likeness = partial(_likeness_to_scheduled, spec, is_named=bool(options.name))
    schedule = session.client.schedule(spec, private, cron, options.zone, likeness)
    warn(*schedule.update_notices)
    print(schedule_summary(schedule))


def _likeness_to_scheduled(spec: JobSpec, other: JobSpec, *, is_named: bool) -> float:
    """Stricter than `_is_same_cell`, since what it takes for the same is replaced."""
    assert spec.cell
    assert other.cell
    has_ids = spec.cell.cell_id and other.cell.cell_id
    if has_ids and spec.cell.cell_id == other.cell.cell_id:
        return 2
    if spec.name != other.name:
        return 0
    if is_named:
        return 1
    likeness = _likeness(spec.cell, other.cell)
    if has_ids:  # An old notebook's cells get new ids each time that it is opened.
        return likeness == 1 and spec.env == other.env
    return likeness if likeness >= _ALIKE else 0


def _read(session: Session, source: str) -> CellInNotebook:
    shell = session.shell
    if not source.strip():
        raise InputError("The cell is empty. Put the code to run below the %%remote_job line.")
    try:
        names = read_cell(source, shell)
    except SyntaxError as error:
        lines = "".join(traceback.format_exception_only(error)).splitlines()
        raise as_raised(CellError(type(error).__name__, str(error), lines)) from None
    cell_id = session.request.get("metadata", {}).get("cellId")
    return CellInNotebook(
        source, names, notebook_path(shell), cell_id, shell.displayhook.prompt_count
    )


def _check_inputs(
    session: Session, cell: CellInNotebook, options: Options, scope: Scope, sent: Sent
) -> None:
    """Refuse a cell that would get another value than the one it means."""
    withheld, names = session.unpulled.withheld, cell.names
    if not (scope.hiding or withheld):
        return
    facts = [
        facts_about(each.__code__)
        for each in sent.tracker.table.objects
        if type(each) is FunctionType and each.__globals__ is session.shell.user_ns
    ]
    scope.refuse_if_hidden({name for each in facts for name in (*each.reads, *each.writes)})
    assigned = {*names.writes, *(name for each in facts for name in each.writes)}
    indirect = {name for each in facts for name in each.reads} - assigned
    reads = {*names.reads, *indirect}.difference(options.send, options.skip)
    if not options.dry_run:
        withheld.refuse(reads.difference(names.maybe), cell.source)
    warn(*withheld.warnings(reads, cell.source))


def _name_variables_left_behind(session: Session, names: list[str]) -> None:
    if fresh := sorted(set(names) - session.named_as_left_behind):
        session.named_as_left_behind.update(fresh)
        warn(
            f"Your change to {', '.join(fresh)} does not travel, since it describes this machine. "
            f"To set it in the job, add --env {fresh[0]}=VALUE."
        )


def _live_twin(session: Session, spec: JobSpec, scope: Scope) -> Job | None:
    """The live job that would do just the same. Warns of those from an earlier form of the cell.

    A loop or a function means to start several jobs, so its own are neither.
    """
    earlier, met = [], session.met_in_this_run
    for job in session.own_jobs(active=True):
        if job.kind != "cell" or job.status is Status.STOPPING or job.id in met:
            continue
        other = session.spec_of(job)
        if _essence(other) == _essence(spec) and not has_stale_files(session.client.home, job):
            warn(
                f"Job {job.id} already runs this cell on the same inputs, so it is attached "
                "to. --new starts another."
            )
            return job
        is_another_call = scope.has_variables and _source(other) == _source(spec)
        if _is_same_cell(spec, other) and not (is_another_call or met):
            earlier.append(job)
    for job in earlier[:3]:
        warn(
            f"Job {job.label} is still {job.status.value} with this cell's earlier code or "
            f"inputs. `%job kill {job.id}` stops it."
        )
    return None


def _source(spec: JobSpec) -> str | None:
    return spec.cell.source if spec.cell else None


def _essence(spec: JobSpec) -> JobSpec:
    assert spec.cell
    cell = replace(spec.cell, state="", send=[], skip=[], execution_count=0, cell_id=None)
    cell = replace(cell, libraries=Libraries())
    return replace(
        spec, cell=cell, detached=False, inputs=[], mounts=[], carried=None, carried_seen=None
    )


def _is_same_cell(spec: JobSpec, other: JobSpec) -> bool:
    assert spec.cell
    assert other.cell
    if spec.cell.cell_id and other.cell.cell_id:
        return spec.cell.cell_id == other.cell.cell_id or spec.cell.source == other.cell.source
    # Not every front end says which cell it runs.
    return spec.name == other.name or _likeness(spec.cell, other.cell) >= _ALIKE


def _likeness(cell: Cell, other: Cell) -> float:
    return SequenceMatcher(None, cell.source.split(), other.source.split()).ratio()
