"""The schedulers that the agent drives: a queue of files on one host, Slurm and PBS."""

from __future__ import annotations

from typing import Any

from jupyterlab_jobs.backends.node.home import RemoteHome
from jupyterlab_jobs.backends.node.schedulers.base import Scheduler
from jupyterlab_jobs.backends.node.schedulers.host import HostScheduler
from jupyterlab_jobs.backends.node.schedulers.pbs import PbsScheduler
from jupyterlab_jobs.backends.node.schedulers.slurm import SlurmScheduler
from jupyterlab_jobs.storage.records import from_json

_BY_TYPE: dict[str, type[Scheduler[Any]]] = {
    "host": HostScheduler,
    "slurm": SlurmScheduler,
    "pbs": PbsScheduler,
}


def create_scheduler(settings: dict[str, Any]) -> Scheduler[Any]:
    kind = _BY_TYPE[settings["type"]]
    return kind(from_json(kind.settings_class, settings), RemoteHome.open(settings["dir"]))
