"""Makes sure that one runner at a time has a job, and that a second launch runs nothing."""

from __future__ import annotations

import os
from pathlib import Path

from jupyterlab_jobs.model.job import Outcome, Reason
from jupyterlab_jobs.storage.layout import JobFolder, Started
from jupyterlab_jobs.storage.records import find_record

_RESERVE_BYTES = 1 << 15


def claim(path: Path) -> bool:
    """Its bytes keep room for the exit record."""
    try:
        with path.open("xb") as file:
            file.write(os.urandom(_RESERVE_BYTES))
    except FileExistsError:
        return False
    return True


def claim_after_requeue(folder: JobFolder, max_attempts: int) -> tuple[Started, Outcome] | None:
    """If Slurm has started the job anew and an attempt is left: how the last began and ended."""
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    started, recorded = find_record(Started, folder.started), find_record(Outcome, folder.outcome)
    if not (count.isdecimal() and started) or folder.stop.exists():
        return None
    if len(started.attempts) + 1 >= max_attempts or (
        recorded and not recorded.is_lost_or_signalled
    ):
        return None
    if not claim(folder.claim.with_suffix(f".{count}")):
        return None
    ended = recorded or Outcome.failed(Reason.LOST, "")
    message = "Slurm took its node, and queued it again."
    return started, ended.with_cause(Reason.PREEMPTED, message)
