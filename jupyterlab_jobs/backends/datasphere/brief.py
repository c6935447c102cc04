"""What the service and the relay agree on: the files of a DataSphere job, and its brief."""

from __future__ import annotations

from dataclasses import dataclass

from jupyterlab_jobs.backends.remote.wire import Order

# Inputs, besides the packs.
START, CODE, BRIEF, LAST_CHECKPOINTS = "start.sh", "code.zip", "brief.json", "last-checkpoints.tar"
# Outputs, the most needed first. OVERFLOW has what would take RESULTS past DataSphere's limit.
RESULTS, JOURNAL, CHECKPOINTS, OVERFLOW = "results", "journal.gz", "checkpoints.tar", "overflow"
OUTPUTS = (RESULTS, JOURNAL, CHECKPOINTS, OVERFLOW)


@dataclass(frozen=True)
class Chunk:
    ref: str
    size: int
    portable: str  # its digest


@dataclass(frozen=True)
class Brief:
    order: Order
    setup: list[str]
    packs: dict[str, list[Chunk]]  # Each of these files is its chunks, end to end.
    mounts: list[str]  # Their paths are the relay's arguments, which DataSphere fills in.
    log_room: int
    results_room: int
