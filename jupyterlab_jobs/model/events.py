"""The format of a job's output: `output.log` holds bytes, and `events.jsonl` says what they are.

Every event has the `offset` that the log had reached. A `text` event comes before each run of bytes
and names its stream. Other events are rich outputs and readings (usage, metrics, fetched files).
"""

from __future__ import annotations

from dataclasses import dataclass, field

STDOUT = "stdout"
STDERR = "stderr"
SYSTEM = "system"  # the runner's own lines
RICH = "rich"  # the text form of a rich output, for readers that show only text

STREAMS = (STDOUT, STDERR, SYSTEM, RICH)

USAGE = "usage"  # a `sample` of what the job's processes consume
REPORTS = "reports"  # the metrics and progress that the job reports
FETCHED = "fetched"  # the size and time of unsent `files` that the job has opened, by path
READINGS = frozenset({USAGE, REPORTS, FETCHED})


STEP = "step"
PROGRESS = "progress"
METRICS_VARIABLE = "JUPYTERLAB_JOBS_METRICS"
DATASPHERE_PROGRESS_FILE = "job_progress.jsonl"

# JSON has no NaN and no infinity, so None stands for both.
Report = dict[str, float | None]


@dataclass
class LatestMetrics:
    """The last value of each metric that a job has reported, and its progress."""

    metrics: Report = field(default_factory=dict)
    progress: float | None = None

    def add(self, report: Report) -> None:
        self.metrics.update(metrics_in(report))
        self.progress = report.get(PROGRESS, self.progress)


def metrics_in(report: Report) -> Report:
    return {name: value for name, value in report.items() if name not in (STEP, PROGRESS)}
