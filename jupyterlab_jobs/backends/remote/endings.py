"""How a job ended, when its runner left no record."""

from __future__ import annotations

import subprocess

from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.model.job import Outcome, Reason
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.storage.records import find_record

_LAST_WORDS = 2000


def without_record(folder: JobFolder) -> Outcome:
    """For a job whose script has ended. What its runner had written is saved first."""
    if folder.claim.exists():
        with folder.runner_log.open("ab") as log:
            command = our_command("runner", "recover", folder.root)
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False)
    if outcome := find_record(Outcome, folder.outcome):
        return outcome
    if folder.stop.exists():
        return Outcome.killed()
    if said := stderr_tail(folder):
        reason = Reason.LOST if folder.claim.exists() else Reason.SETUP_FAILED
        return Outcome.failed(reason, f"Its script ended early: {said}")
    return Outcome.failed(
        Reason.LOST, f"It ended without a trace. Check that the compute nodes see {folder.root}."
    )


def stderr_tail(folder: JobFolder) -> str:
    """The end of what the job's script, its runner and the engine printed."""
    try:
        with folder.runner_log.open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _LAST_WORDS))
            return log.read().decode(errors="replace").strip()
    except FileNotFoundError:
        return ""
