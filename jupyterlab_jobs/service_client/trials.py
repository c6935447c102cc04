"""The rows of the trials route, as `Trial`s whose parameters are text."""

from __future__ import annotations

import math
from typing import Any

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.text.tables import format_table
from jupyterlab_jobs.trials import Trial, table_of


def trial_of(row: dict[str, Any]) -> Trial:
    metrics = {k: math.nan if v is None else v for k, v in row.get("metrics", {}).items()}
    error = row.get("message") if row["status"] == "failed" else None
    facts = (row.get("id"), error, row.get("duration"))
    return Trial(row["number"], row["parameters"], row["status"], metrics, *facts)


def trials_table(rows: list[dict[str, Any]]) -> str:
    return format_table(table_of(list(map(trial_of, rows)), len(rows)))


def refuse_sweep(job: Job, verb: str) -> None:
    if job.trials:
        raise InputError(
            f"Job {job.id} is a sweep, and each of its trials has a log. Give `{verb}` a trial's "
            f"job, as `jupyter jobs get {job.id}` lists them."
        )
