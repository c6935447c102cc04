"""What a job reports of its own work."""

from __future__ import annotations

from dataclasses import dataclass, field

STEP = "step"
PROGRESS = "progress"
METRICS_VARIABLE = "JUPYTERLAB_JOBS_METRICS"
DATASPHERE_PROGRESS_FILE = "job_progress.jsonl"

# JSON has no NaN and no infinity, so None stands for both.
Report = dict[str, float | None]


@dataclass
class Latest:
    metrics: Report = field(default_factory=dict)
    progress: float | None = None

    def add(self, report: Report) -> None:
        self.metrics.update(metrics_in(report))
        self.progress = report.get(PROGRESS, self.progress)


def metrics_in(report: Report) -> Report:
    return {name: value for name, value in report.items() if name not in (STEP, PROGRESS)}
