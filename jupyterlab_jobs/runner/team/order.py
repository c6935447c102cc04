"""What a worker is told: first what the job is, and when all are up, where the others are."""

from __future__ import annotations

from dataclasses import dataclass

from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.storage.layout import Launch


@dataclass(frozen=True)
class Order:
    spec: JobSpec
    launch: Launch
    private: Private
    team: WorkerGroup
    root: str  # the job's working folder
    sign: str  # a file beside it. A worker that sees this works there too
    sizes: dict[str, int]  # of the chunks that the job needs


@dataclass(frozen=True)
class Lineup:
    addresses: list[str]  # by worker
    port: int  # a free one on worker 0
    secret: str
