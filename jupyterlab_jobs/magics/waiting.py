"""A cell that waits for a job: its output streams in, and it ends as the job did."""

from __future__ import annotations

from jupyterlab_jobs.magics.card import Card
from jupyterlab_jobs.magics.cell_output import CellOutput
from jupyterlab_jobs.magics.errors import as_raised, interrupted
from jupyterlab_jobs.magics.loading import Pull, load_results
from jupyterlab_jobs.magics.scope import Scope
from jupyterlab_jobs.magics.session import Session, warn
from jupyterlab_jobs.model.errors import JobFailedError
from jupyterlab_jobs.model.job import Job, Reason, Status
from jupyterlab_jobs.model.results import CellError
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.service_client.unsent import failure_hints


def wait_in_cell(session: Session, job: Job, pull: Pull, scope: Scope | None = None) -> None:
    if job.trials:
        _wait_for_sweep(session, job, quiet=pull.quiet)
        return
    job, tracebacks = _follow(session, job, quiet=pull.quiet)
    results, spec = session.client.results(job), session.spec_of(job)
    error = results.cell.error if results.cell else None
    # The cell's own error is shown by raising it. Any others it only printed.
    warn(*("\n".join(lines) for lines in tracebacks if not error or lines != error.traceback))
    has_raised = error and job.reason is Reason.ERROR
    if job.status is Status.COMPLETED or has_raised:
        with (scope := scope or Scope({})).lent():
            scope.assign(load_results(session, job, spec, results, pull).variables)
    if job.status is Status.COMPLETED:
        return
    if error and has_raised:
        raise as_raised(error, _hints(session, spec, error))
    has_variables = results.cell and results.cell.state
    offer = (
        f" `%job pull {job.id}` loads what it had computed."
        if has_variables or results.files
        else ""
    )
    raise JobFailedError(job.summary + offer)


def detached(job: Job) -> BaseException:
    return interrupted(
        f"Detached. Job {job.id} goes on: `%job attach {job.id}` follows it again, "
        f"and `%job kill {job.id}` stops it."
    )


def _wait_for_sweep(session: Session, job: Job, *, quiet: bool) -> None:
    from jupyterlab_jobs.magics.sweeps import follow_sweep, judge_sweep, take_sweep

    card = None if quiet else Card(session, job)
    try:
        if card:
            card.show()
        job = follow_sweep(session, job, card)
    except KeyboardInterrupt:
        if card:
            card.detach()
        raise detached(job) from None
    judge_sweep(session, job, take_sweep(session, job))


def _follow(session: Session, job: Job, *, quiet: bool) -> tuple[Job, list[list[str]]]:
    while True:
        card, was_live = None if quiet else Card(session, job), not job.status.ended
        output = CellOutput(session, job.id, card)
        try:
            if card:
                card.show()
            job = session.client.follow(job.id, output.show, system=False)
        except KeyboardInterrupt:
            if card:
                card.detach()
            raise detached(job) from None
        if not (was_live and job.restarted_as):
            return job, output.errors
        warn(f"Job {job.id} was restarted as {job.restarted_as}, which this cell now waits for.")
        job = session.client.get(job.restarted_as)


def _hints(session: Session, spec: JobSpec, error: CellError) -> list[str]:
    name = error.missing_name
    if name and (stayed := session.unpulled.withheld.warnings([name], "")):
        return stayed
    if name and name in session.shell.user_ns:
        return [f"The notebook has {name!r}, but it did not travel. To send it, add --send {name}."]
    return failure_hints(spec, f"{error.ename}: {error.evalue}")
