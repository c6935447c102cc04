"""Puts a job's results into the notebook: files, then the process's state, then variables."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import invalidate_caches
from pathlib import Path

from jupyterlab_jobs import state
from jupyterlab_jobs.capture.inputs.environment import environment_at_start
from jupyterlab_jobs.magics.session import Session, warn
from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.model.job import Job, Status
from jupyterlab_jobs.model.results import CellResults, Results
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.sweep import GRID_VARIABLE
from jupyterlab_jobs.service_client.download import Delivery, Returned, return_files
from jupyterlab_jobs.service_client.progress import store_with_progress


@dataclass
class Loaded:
    files: list[Path] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Pull:
    waited: bool = False  # nothing has run in this kernel since the job's inputs were read
    force: bool = False
    names: list[str] | None = None
    quiet: bool = False
    again: bool = False  # files that came back before, and are missing now


def load_results(session: Session, job: Job, spec: JobSpec, results: Results, pull: Pull) -> Loaded:
    """Loads all that can be loaded, and only then raises for what could not."""
    loaded, returned, errors = Loaded(), Returned(), []
    with (
        _interrupt_held(),
        store_with_progress(session.client.home.blobs, "Receiving", quiet=pull.quiet) as store,
    ):
        if pull.names is None:
            how = Delivery(force=pull.force, again=pull.again, in_notebook=True)
            returned = return_files(session.client.home, store, job, spec, results, warn, how)
            loaded.files, errors = returned.written, list(returned.errors)
        if results.cell and results.cell.state and spec.cell:
            _load_process_state(results.cell, spec, pull)
            sent = session.sent.pop(job.lineage) if pull.waited else session.sent.get(job.lineage)
            applied = state.apply(
                session.shell,
                results.cell.state,
                store,
                input_ref=spec.cell.state,
                sent=sent,
                waited=pull.waited,
                force=pull.force,
                names=pull.names,
            )
            session.shell.user_ns.pop(GRID_VARIABLE, None)  # A trial may have changed a value.
            _finish(session, job, applied, pull)
            loaded.variables, loaded.skipped = applied.loaded, applied.skipped
            errors += applied.errors
    if errors:
        raise StateError("\n".join((f"Not all results of job {job.id} came back.", *errors)))
    if returned.missed:
        raise StateError("\n".join(returned.missed))
    if pull.names is None and not loaded.skipped:
        session.client.mark_pulled(job)
    return loaded


def _finish(session: Session, job: Job, applied: state.Applied, pull: Pull) -> None:
    warn(*applied.notices)
    if applied.skipped:
        warn(
            f"Not loaded, because you changed them after the job was submitted: "
            f"{', '.join(applied.skipped)}. `%job pull {job.id} --force` takes the job's."
        )
    session.unpulled.settle({*applied.loaded, *applied.deleted, *applied.skipped})
    if pull.names is not None:
        return
    session.unpulled.remove(job)
    if applied.value is not None:
        session.shell.displayhook.update_user_ns(applied.value)
        session.shell.displayhook.fill_exec_result(applied.value)
    # Holding what was sent keeps it in memory, so let go once nothing more can come of it.
    if job.status is Status.COMPLETED and not (applied.skipped or applied.errors or job.children):
        session.sent.pop(job.lineage, None)


def _load_process_state(cell: CellResults, spec: JobSpec, pull: Pull) -> None:
    # Before the variables, which may be of classes that the job imported from there.
    for path, position in cell.added_import_paths.items():
        if path not in sys.path:
            sys.path.insert(position, path)
    if spec.cell and not pull.waited:  # A new kernel lacks the paths that the old one was given.
        own = [
            entry.path for entry in spec.cell.import_paths if entry.frozen or entry.path[:1] != "/"
        ]
        known = set(map(os.path.abspath, sys.path))
        sys.path += [
            path
            for entry in own
            if (path := os.path.normpath(Path(spec.folder, entry))) not in known
        ]
    invalidate_caches()
    if pull.names is not None:
        return
    at_start = environment_at_start()
    for name, value in cell.env.items():
        is_users = os.environ.get(name) not in (value, spec.env.get(name), at_start.get(name))
        if is_users and not (pull.waited or pull.force):
            warn(f"The environment variable {name} is kept as you set it. --force takes the job's.")
        elif value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if cell.moved_to and pull.waited:
        with suppress(OSError):
            os.chdir(cell.moved_to)


@contextmanager
def _interrupt_held() -> Iterator[None]:
    """Half-applied results would be wrong ones, so a first interrupt waits. A second does not."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupts = []

    def hold(number: int, _: object) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupts:
        raise KeyboardInterrupt
