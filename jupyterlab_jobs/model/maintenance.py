"""What jobs have consumed, and what they occupy."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.model.job import Status

GROUPINGS = ("instance", "notebook", "backend", "day", "week", "month")


@dataclass
class UsageTotal:
    group: list[str]
    jobs: int = 0
    hours: float = 0
    cpu_hours: float = 0  # really used
    gpu_hours: float = 0  # held
    cost: float = 0
    unpriced_hours: float = 0


@dataclass(frozen=True)
class GcRequest:
    """Which ended jobs to delete. With no age, the configured retention holds, if there is one."""

    older_than: float | None = None
    statuses: list[Status] = field(default_factory=list)
    unpulled: bool = False  # also those whose results nobody has taken
    dry_run: bool = False


@dataclass(frozen=True)
class GcResult:
    deleted: list[str]
    spared: list[str]  # for their results
    freed: int
    recent: int  # bytes that no job needs, but that a submission under way may
    occupied: dict[str, int]  # by kind, before the cleaning
    doubts: list[str] = field(default_factory=list)  # damaged records, for which all data was kept
