"""What a job's nodes are told. It is a file, since ML Space shows commands and variables."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.model.spec import Kill

FAR_HOME = "/home/jovyan"  # a region's NFS
BRIEF = "brief.json"
START = "start.sh"


@dataclass(frozen=True)
class Post:
    """For a job whose folder the service cannot see. The addresses are signed URLs."""

    order: Order
    sizes: dict[str, int]  # of the inputs
    portable: dict[str, str]  # their digests
    sources: dict[str, str]  # and their addresses
    wishes: str
    news: str
    targets: list[str]
    pause: float
    deleted: list[Remains] = field(default_factory=list)  # whose data it removes from the NFS


@dataclass(frozen=True)
class Brief:
    dir: str
    job_id: str
    tag: str  # of this submission
    workers: int
    keep: float
    setup: list[str] = field(default_factory=list)
    post: Post | None = None
    is_errand: bool = False  # It only posts the results that an earlier job left.


@dataclass(frozen=True)
class Wishes:
    """What the service asks of a job through the store."""

    at: list[int]  # how much of the log it has
    stop: Kill | None = None
