"""What the relay on a node is told."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.backends.remote.wire import Order, Remains

MOST_IN_LOG = 32 << 20  # of results
BRIEF = "brief.json"


@dataclass(frozen=True)
class Brief:
    """In a package, since Ray shows a job's command and variables to everyone."""

    dir: str
    job_id: str
    lineage: str | None = None
    keep: float = 0
    setup: list[str] = field(default_factory=list)
    order: Order | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # of the inputs
    portable: dict[str, str] = field(default_factory=dict)  # their digests
    sources: dict[str, str] = field(default_factory=dict)  # where those in the store are
    targets: list[str] = field(default_factory=list)  # where in the store each part may go
    may_vanish: bool = False  # the node, and with it the log
    deleted: list[Remains] = field(default_factory=list)  # whose data an errand removes
