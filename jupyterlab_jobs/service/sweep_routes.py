"""A sweep's trials, and their charts on top of each other."""

from __future__ import annotations

from typing import Any

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.sweep import format_parameters
from jupyterlab_jobs.service.base_handler import BaseHandler
from jupyterlab_jobs.service.supervisor import Supervisor
from jupyterlab_jobs.service.updates import Subscription

_PATIENCE_SECONDS = 1
_MOST_LINES = 50


class TrialsHandler(BaseHandler):
    async def get(self, name: str) -> None:
        supervisor, job = self.context.supervisor, self.context.records.resolve(name)
        if not job.trials:
            raise InputError(f"Job {job.label} is no sweep, so it has no trials.")
        if self.flag("wait") and not job.status.ended:
            with self.context.updates.subscribe(changed := Subscription(), job.id):
                await changed.next(_PATIENCE_SECONDS)
        job = supervisor.current(job.id) or job
        self.reply({"sweep": job, "trials": supervisor.sweeping.rows(job)})


async def overlaid_charts(supervisor: Supervisor, sweep: Job) -> dict[str, Any]:
    """Of the trials that started last. Each has one line, that of its latest attempt."""
    started = [job for job in supervisor.sweeping.trials(sweep).latest.values() if job.started_at]
    chosen = sorted(started, key=lambda job: job.started_at or "")[-_MOST_LINES:]
    charts: dict[str, dict[str, Any]] = {}
    for number, job in sorted((job.trial.number, job) for job in chosen if job.trial):
        assert job.trial
        for chart in (await supervisor.digests.up_to_date(job)).charts()["metrics"]:
            overlay = charts.setdefault(chart["name"], {**chart, "lines": []})
            label = f"{number}: {format_parameters(job.trial.parameters)}"
            overlay["lines"].append({**chart["lines"][-1], "trial": number, "label": label})
    return {"usage": [], "metrics": list(charts.values()), "left_out": len(started) - len(chosen)}
