"""One job from its claim to its exit record. It needs nobody once launched."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import put_tree
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Outcome, Reason, Status, now
from jupyterlab_jobs.model.layout import RING_STATUS, Home, JobFolder, Launch, Started
from jupyterlab_jobs.model.records import from_json, read_record, to_json, write_record
from jupyterlab_jobs.model.results import CellResults, Results
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.runner import gpus, outcomes
from jupyterlab_jobs.runner.contact import Contact
from jupyterlab_jobs.runner.errands import JobErrands, StoppedError
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.masking import Masker
from jupyterlab_jobs.runner.processes import ProcessTree, out_of_memory_kills
from jupyterlab_jobs.runner.program import Program
from jupyterlab_jobs.runner.surroundings import Surroundings
from jupyterlab_jobs.runner.vouching import vouch_for
from jupyterlab_jobs.runner.workspace import Workspace

if TYPE_CHECKING:
    from jupyterlab_jobs.runner.transfers import Transfers

_RESERVE_BYTES = 1 << 15


class Run:
    def __init__(self, folder: JobFolder, doorbell: int | None) -> None:
        self._folder = folder
        self._launch = read_record(Launch, folder.launch)
        self._spec = read_record(JobSpec, folder.spec)
        private = read_record(Private, folder.private)
        self._masker = Masker(private.secrets.values())
        self._journal = Journal(folder, self._masker, doorbell)
        self._contact = Contact(folder, self._journal, by_files=self._launch.is_remote)
        self._errands = JobErrands(folder, self._journal, self._contact)
        self._surroundings = Surroundings(folder, self._launch, self._spec, private, self._errands)
        self._transfers: Transfers | None = None
        self._store = BlobStore(Home(Path(self._launch.home)).blobs)
        self._workspace = Workspace(self._work_root(), self._spec, self._store, folder.scratch)
        self._node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._tree = ProcessTree(self._launch.job_id)
        self._cell: CellResults | None = None

    def execute(self) -> None:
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
        self._finish(lambda: self._set_up(self._prepare, self._lay_out) or self._run_program())

    def build(self) -> bool:
        """Prepare the job's software ahead of its run. If that fails, the job has ended."""
        if self._folder.claim.exists():
            return not self._folder.outcome.exists()
        self._errands.is_rehearsal = True
        if failure := self._guarded(lambda: self._set_up(self._prepare)):
            self._finish(lambda: failure)
        self._journal.sync()
        return not failure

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
        self._surroundings.prepare()
        if self._spec.downloads or self._spec.uploads:
            from jupyterlab_jobs.runner.transfers import Transfers

            self._transfers = Transfers(self._spec, self._surroundings, self._folder.scratch)

    def _lay_out(self) -> None:
        try:
            self._workspace.build()
        except (JobsError, OSError) as error:
            raise JobsError(f"Its files could not be set up: {error}") from None
        if self._transfers:
            self._transfers.download(self._workspace)

    def _run_program(self) -> Outcome:
        program = Program(self._spec, self._journal, self._tree, self._contact)
        kills_before = out_of_memory_kills()
        self._journal.system(f"Job {self._launch.job_id} started on {self._node}.")
        for name in self._workspace.changed_in_place():
            self._journal.warn(
                f"{name} has changed since the job was submitted, and the job reads it as it is "
                "now. Only files named by a relative path are frozen."
            )
        try:
            self._start(program)
        except (JobsError, OSError, ValueError) as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            return Outcome.failed(Reason.SETUP_FAILED, f"It could not be started: {error}", code)
        program.run()
        self._errands.needs_force = True
        if self._transfers:
            self._transfers.upload(self._workspace)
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
        command, cwd, env = self._surroundings.command(self._workspace)
        if brief := self._surroundings.brief(self._workspace):
            program.open_channel(self._folder.scratch, brief)
        self._tree.has_engine = bool(self._surroundings.runtime.container)
        self._workspace.begin()
        if self._tree.has_engine or not self._spec.software.no_internet:
            program.start(command, cwd, env)
            return
        from jupyterlab_jobs.runner import network

        try:
            program.start(command, cwd, env, before=network.cut)
        except subprocess.SubprocessError:
            raise JobsError(network.REFUSAL) from None

    def _guarded(self, work: Callable[[], Outcome | None]) -> Outcome | None:
        try:
            return work()
        except Exception as error:
            traceback.print_exc()
            self._tree.kill()
            return Outcome.failed(Reason.LOST, f"Its runner failed: {error!r}")

    def _finish(self, work: Callable[[], Outcome]) -> None:
        """Whatever happens, leave an exit record, once all that it speaks of is on disk."""
        outcome = self._guarded(work)
        assert outcome
        with suppress(JobsError, OSError, subprocess.SubprocessError):
            self._surroundings.remove_container()
        self._folder.building.unlink(missing_ok=True)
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
        if not self._workspace.has_begun:
            return outcome
        notices = self._workspace.notices
        if self._journal.failure:
            notices.append(
                f"Part of the log could not be stored: {self._journal.failure.strerror}."
            )
        try:
            results = Results(put_tree(self._store, self._workspace.changes()), self._cell, notices)
            ref = self._store.put_document(to_json(results), results.refs)
            if self._launch.is_remote:
                vouch_for(self._store, ref)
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
