"""Warns a cell that reads a variable whose newer value is still with a job."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING

from jupyterlab_jobs import state
from jupyterlab_jobs.capture.analysis.cell_names import read_cell
from jupyterlab_jobs.magics.withheld import Withheld
from jupyterlab_jobs.model.errors import JobsError, NotFoundError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.spec import Cell
from jupyterlab_jobs.state.analysis.hints import facts_about

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

    from jupyterlab_jobs.service_client import ServiceClient


@dataclass
class _Pending:
    job: Job
    names: set[str]  # what the cell assigns, and once it has ended, what it really changed
    limited: Cell | None = None  # its cell, if not all of its variables return
    is_final: bool = False
    settled: set[str] = field(default_factory=set)


class Unpulled:
    def __init__(self, shell: InteractiveShell, client: ServiceClient) -> None:
        self._shell = shell
        self._client = client
        self._pending: dict[str, _Pending] = {}
        self.withheld = Withheld(shell.user_ns)
        shell.events.register("pre_run_cell", self._before_cell)

    def add(self, job: Job, writes: Iterable[str] = (), cell: Cell | None = None) -> None:
        if cell and cell.returns is not None:
            self._pending[job.lineage] = _Pending(job, set(cell.returns), cell)
            self.withheld.mark(job.id, cell, writes)
        else:
            self._pending[job.lineage] = _Pending(job, set(writes))

    def remove(self, job: Job) -> None:
        if (pending := self._pending.pop(job.lineage, None)) and pending.limited:
            self._refresh(pending)

    def settle(self, names: Iterable[str]) -> None:
        """These were given a newer value, so an older job's no longer matters."""
        self.withheld.settle(names := set(names))
        self._supersede(names)

    def _supersede(self, names: set[str]) -> None:
        for pending in self._pending.values():
            pending.names -= names
            pending.settled.update(names if pending.limited else ())

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)

    def _before_cell(self, info: ExecutionInfo) -> None:
        if not (self._pending or self.withheld):
            return
        # Trouble here must never get in the way of the user's cell.
        with suppress(SyntaxError, JobsError):
            source = info.raw_cell or ""
            if is_job := source.lstrip().startswith("%%remote_job"):
                source = source.lstrip().partition("\n")[2]
            names = read_cell(source, self._shell)
            if reads := self._with_globals(names.reads):
                are_final = all(pending.is_final for pending in self._pending.values())
                live = set() if are_final else self._client.active_ids()
                for lineage, pending in list(self._pending.items()):
                    if pending.names & reads or not (pending.is_final or pending.job.id in live):
                        self._check(lineage, reads)
            if not is_job:  # A job's cell is checked as it is submitted.
                for line in self.withheld.warnings(reads, source):
                    print(line, file=sys.stderr)
                self.withheld.settle(set(names.writes) - reads)
            self._supersede(set(names.writes) - reads)

    def _check(self, lineage: str, reads: set[str]) -> None:
        pending = self._pending[lineage]
        try:
            self._refresh(pending)
        except NotFoundError:
            del self._pending[lineage]
            return
        if stale := ", ".join(sorted(pending.names & reads)):
            job = pending.job
            if job.status.ended:
                fact = f"changed {stale}, and this cell reads the old value"
                remedy = f"`%job pull {job.id}` loads the new"
            else:
                fact = f"will assign {stale}, but is still {job.status.value}"
                remedy = f"`%job attach {job.id}` waits for it"
            print(f"Job {job.id} {fact}: {remedy}.", file=sys.stderr)

    def _refresh(self, pending: _Pending) -> None:
        job = self._client.get(first := pending.job.id)
        while job.children:
            job, pending.is_final = self._client.get(job.children[-1]), False
        pending.job = job
        if job.status.ended and job.trials:
            pending.is_final = True
        elif job.status.ended and not pending.is_final:
            cell, blobs = self._client.results(job).cell, self._client.blobs
            changed = state.changed_names(cell.state, blobs) if cell and cell.state else []
            pending.names, pending.is_final = {variable.name for variable in changed}, True
            if pending.limited:
                kinds = state.withheld_names(cell.state, blobs) if cell and cell.state else ()
                assigned, altered = (set(each) - pending.settled for each in kinds or ((), ()))
                self.withheld.mark(first, pending.limited, assigned, altered)

    def _with_globals(self, names: Iterable[str]) -> set[str]:
        """With what the notebook's functions among them read."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                value = self._shell.user_ns.get(name)
                if type(value) is FunctionType and value.__globals__ is self._shell.user_ns:
                    waiting += facts_about(value.__code__).reads
        return found
