"""What a backend reports about itself: its state, its nodes and its checks."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.model.job import Resources

READY = "ready"


@dataclass(frozen=True)
class Node:
    """One of a backend's machines, or one of its instance types."""

    name: str
    total: Resources
    free: Resources  # None where the engine does not say
    state: str = "up"
    queues: list[str] = field(default_factory=list)
    available: int | None = None  # for an instance type: how many are free now


@dataclass(frozen=True)
class BackendState:
    """Whether a backend answers, and its nodes, as `jupyter jobs instances` shows them."""

    name: str
    type: str
    state: str  # ready, unreachable or needs_sign_in
    message: str | None = None
    nodes: list[Node] = field(default_factory=list)
    has_sign_in: bool = False


@dataclass(frozen=True)
class BackendTraits:
    """The facts about a backend that come from its settings, without asking its engine."""

    aliases: list[str]
    options: list[str]
    has_catalogue: bool


@dataclass(frozen=True)
class Check:
    """One step of `jupyter jobs doctor`. If it did not pass, `detail` says how to mend it."""

    title: str
    passed: bool
    detail: str = ""


@dataclass(frozen=True)
class SignIn:
    """The commands that sign in and out, to be run in a terminal on the service's machine."""

    open: list[str]
    close: list[str]


_GIB = 1 << 30

BUILT_IN_INSTANCES = {
    name: Resources(cpus, memory * _GIB, gpus)
    for name, cpus, memory, gpus in (
        ("c1.4", 4, 32, 0),
        ("c1.8", 8, 64, 0),
        ("c1.32", 32, 256, 0),
        ("c1.80", 80, 640, 0),
        ("g1.1", 8, 48, 1),
        ("g1.2", 16, 96, 2),
        ("g1.4", 32, 192, 4),
        ("g2.1", 28, 119, 1),
        ("g2.2", 56, 238, 2),
        ("g2.4", 112, 476, 4),
        ("g2.8", 224, 952, 8),
        ("gt4.1", 4, 16, 1),
        ("gt4i.1", 8, 32, 1),
    )
}
