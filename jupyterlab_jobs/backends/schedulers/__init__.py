"""What decides when and where a job runs, as the agent drives it. Standard library alone."""

from __future__ import annotations

from typing import Any

from jupyterlab_jobs.backends.remote.far_home import open_home
from jupyterlab_jobs.backends.schedulers.base import Scheduler
from jupyterlab_jobs.backends.schedulers.host import Host
from jupyterlab_jobs.backends.schedulers.pbs import Pbs
from jupyterlab_jobs.backends.schedulers.slurm import Slurm
from jupyterlab_jobs.storage.records import from_json

_BY_TYPE: dict[str, type[Scheduler[Any]]] = {"host": Host, "slurm": Slurm, "pbs": Pbs}


def create_scheduler(settings: dict[str, Any]) -> Scheduler[Any]:
    kind = _BY_TYPE[settings["type"]]
    return kind(from_json(kind.settings_class, settings), open_home(settings["dir"]))
