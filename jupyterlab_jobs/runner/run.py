"""One job from its claim to its exit record. It needs nobody once launched."""

from __future__ import annotations

import os
import shutil
import socket
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import put_tree
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Outcome, Reason, Status, now
from jupyterlab_jobs.model.layout import RING_STATUS, Home, JobFolder, Launch, Started
from jupyterlab_jobs.model.records import from_json, read_record, to_json, write_record
from jupyterlab_jobs.model.results import CellResults, Results
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.model.variables import JOB_ID
from jupyterlab_jobs.runner import gpus, outcomes
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.masking import Masker
from jupyterlab_jobs.runner.processes import ProcessTree, out_of_memory_kills
from jupyterlab_jobs.runner.program import Program, listen_for_signals
from jupyterlab_jobs.runner.workspace import Workspace

_RESERVE_BYTES = 1 << 15


class Run:
    def __init__(self, folder: JobFolder, doorbell: int | None) -> None:
        self._folder = folder
        self._launch = read_record(Launch, folder.launch)
        self._spec = read_record(JobSpec, folder.spec)
        self._private = read_record(Private, folder.private)
        self._masker = Masker(self._private.secrets.values())
        self._journal = Journal(folder, self._masker, doorbell)
        self._home = Home(Path(self._launch.home))
        self._checkpoints = self._home.checkpoints / self._launch.lineage
        self._store = BlobStore(self._home.blobs)
        self._workspace = Workspace(self._work_root(), self._spec, self._store)
        self._node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._tree = ProcessTree(self._launch.job_id)
        self._cell: CellResults | None = None

    def execute(self) -> None:
        signals = listen_for_signals()
        try:
            # The claim makes a second launch harmless. Its bytes keep room for the exit record.
            with self._folder.claim.open("xb") as claim:
                claim.write(os.urandom(_RESERVE_BYTES))
        except FileExistsError:
            return
        gpu_ids = self._launch.gpu_ids or (gpus.visible() if self._launch.gpus else [])
        started = Started(os.getpid(), now(), self._node, gpu_ids, gpus.model(gpu_ids))
        write_record(self._folder.started, started, sync=self._launch.is_remote)
        self._journal.ring(RING_STATUS)
        self._tree.adopt_orphans()
        self._finish(lambda: self._run_program(signals))

    def recover(self) -> None:
        """Tidy up after a runner that died: end its processes and keep the files they wrote."""
        if self._folder.outcome.exists():
            return
        self._tree.kill()
        message = (
            "Its runner vanished: it was killed from outside (SIGKILL), or the machine restarted."
        )
        lost = (
            Outcome.killed() if self._folder.stop.exists() else Outcome.failed(Reason.LOST, message)
        )
        self._finish(lambda: lost)

    def _work_root(self) -> Path:
        if scratch := os.environ.get(self._launch.scratch_variable or ""):
            return Path(scratch).resolve() / self._launch.job_id / self._folder.work.name
        return self._folder.work

    def _run_program(self, signals: int) -> Outcome:
        if self._folder.stop.exists():
            return Outcome.killed()
        program = Program(self._folder, self._spec, self._journal, self._tree, signals)
        if self._launch.is_remote:
            program.keep_in_touch_by_files()
        kills_before = out_of_memory_kills()
        try:
            self._workspace.build()
        except (JobsError, OSError) as error:
            return Outcome.failed(Reason.SETUP_FAILED, f"Its files could not be set up: {error}")
        self._journal.system(f"Job {self._launch.job_id} started on {self._node}.")
        for name in self._workspace.changed_in_place():
            self._journal.warn(
                f"{name} has changed since the job was submitted, and the job reads it as it is "
                "now. Only files named by a relative path are frozen."
            )
        try:
            self._start(program)
        except (OSError, ValueError) as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            return Outcome.failed(Reason.SETUP_FAILED, f"It could not be started: {error}", code)
        program.run()
        assert program.returncode is not None
        if program.report and "setup_failed" in program.report:
            return Outcome.failed(Reason.SETUP_FAILED, program.report["setup_failed"], 1)
        if program.report:
            self._cell = from_json(CellResults, self._masker.json(program.report["results"]))
            # A short secret may occur in a digest by chance.
            self._cell = replace(self._cell, state=program.report["results"]["state"])
        return outcomes.judge(
            self._spec,
            program.returncode,
            program.stopped_for,
            self._cell,
            memory_ran_out=out_of_memory_kills() > kills_before,
        )

    def _start(self, program: Program) -> None:
        self._checkpoints.mkdir(parents=True, exist_ok=True)
        # From here on, what differs from the inputs is the job's doing.
        self._folder.scratch.mkdir()
        if self._spec.command:
            program.start(self._spec.command, self._workspace.folder, self._environment())
            return
        assert self._spec.cell
        brief = {
            "spec": to_json(self._spec),
            "blobs": str(self._home.blobs),
            "work": str(self._workspace.root),
            "is_remote": self._launch.is_remote,
            "scratch": str(self._folder.scratch),
        }
        # Started in an empty folder, where no file of the user's can shadow our imports.
        command = [self._spec.cell.python, "-u", "-m", "jupyterlab_jobs.runner.cell"]
        program.start(command, self._folder.scratch, self._environment(), brief)

    def _environment(self) -> dict[str, str]:
        base = os.environ if self._private.environment is None else self._private.environment
        return {
            # A kernel ends itself when the process that this names is gone.
            **{name: value for name, value in base.items() if not name.startswith("JPY_")},
            "PYTHONUNBUFFERED": "1",
            "PWD": str(self._workspace.folder),
            **self._launch.env,
            **self._spec.env,
            **self._private.secrets,
            JOB_ID: self._launch.job_id,
            "JUPYTERLAB_JOBS_ATTEMPT": str(self._launch.attempt),
            "JUPYTERLAB_JOBS_CHECKPOINTS": str(self._checkpoints),
        }

    def _finish(self, work: Callable[[], Outcome]) -> None:
        """Whatever happens, leave an exit record, once all that it speaks of is on disk."""
        try:
            outcome = work()
        except Exception as error:
            traceback.print_exc()
            self._tree.kill()
            outcome = Outcome.failed(Reason.LOST, f"Its runner failed: {error!r}")
        outcome = self._with_results(outcome)
        outcome = replace(outcome, message=self._masker.json(outcome.message), finished_at=now())
        self._folder.claim.write_bytes(b"")
        self._journal.system(f"Job {outcome.status.value}. {outcome.message or ''}".strip())
        self._journal.sync()
        write_record(self._folder.outcome, outcome, sync=True)
        self._journal.ring(RING_STATUS)
        shutil.rmtree(self._folder.scratch, ignore_errors=True)
        if self._workspace.saved_whole:
            self._workspace.remove()

    def _with_results(self, outcome: Outcome) -> Outcome:
        # A node's scratch folder is out of reach of whoever tidies up after a dead runner.
        if not (self._folder.scratch.exists() and self._workspace.root.exists()):
            return outcome
        notices = self._workspace.notices
        if self._journal.failure:
            notices.append(
                f"Part of the log could not be stored: {self._journal.failure.strerror}."
            )
        try:
            results = Results(put_tree(self._store, self._workspace.changes()), self._cell, notices)
            ref = self._store.put_document(to_json(results), results.refs)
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
