"""What this machine has to give."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.backends.local.queue import Need, Room
from jupyterlab_jobs.environments.gpu.devices import query_gpus, uuid_of, visible_uuids
from jupyterlab_jobs.model.backends import Node
from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Resources
from jupyterlab_jobs.model.settings import BackendSettings, Count, Size
from jupyterlab_jobs.model.text.units import format_count
from jupyterlab_jobs.util.host import cpu_count, memory_size

_MOST_RANKS = 16
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


class Gpu(NamedTuple):
    uuid: str
    model: str = ""


@dataclass(frozen=True, kw_only=True)
class MachineSettings(BackendSettings):
    """What a machine offers to jobs. None: all that it has."""

    cpus: Count | None = None
    memory: Size | None = None
    gpu_ids: list[str] | None = None


class Machine:
    def __init__(self, settings: MachineSettings) -> None:
        self._settings = settings
        self.cpus = settings.cpus or cpu_count()
        self.memory = settings.memory or memory_size()

    def room(self) -> Room:
        return Room(self._settings.cpus or max(2, self.cpus), self.memory)

    def usable_gpus(self, environment: Mapping[str, str], gpu_type: str | None = None) -> list[str]:
        """The GPUs that are on offer, visible to the submitter, and of that model."""
        configured = self._settings.gpu_ids
        offered = list(installed_gpus()) if configured is None else configured
        if gpu_type:
            offered = [gpu for gpu in offered if gpu_type.lower() in _known(gpu).model.lower()]
        if "CUDA_VISIBLE_DEVICES" not in environment or not offered:
            return list(offered)
        visible = visible_uuids({**environment, "PATH": os.environ.get("PATH", os.defpath)})
        slices = [word for word in visible if word.startswith("MIG-") and not configured]
        return slices + [gpu for gpu in offered if _known(gpu).uuid in visible]

    def at_most(self, wanted: Resources, environment: Mapping[str, str], folder: Path) -> Resources:
        """As much of a request as there is, to a job that works in `folder`."""
        gpus = wanted.gpus and min(wanted.gpus, len(self.usable_gpus(environment, wanted.gpu_type)))
        return Resources(
            wanted.cpus and min(wanted.cpus, self.cpus),
            wanted.memory and min(wanted.memory, self.memory),
            gpus,
            wanted.gpu_type if gpus else None,
            wanted.disk and min(wanted.disk, shutil.disk_usage(folder).free),
        )

    def check_team(self, team: WorkerGroup | None, gpus: int | None) -> None:
        """All its workers share this machine."""
        most = max(_MOST_RANKS, 4 * self.cpus)
        if (
            team
            and (ranks := team.workers * (team.with_default_processes(gpus).processes or 1)) > most
        ):
            raise InputError(
                f"{self._settings.name} is one machine with {format_count(self.cpus, 'CPU')}, "
                f"so a job there has at most {most} processes, and not {ranks}. "
                "Lower --workers or --processes-per-worker, or choose a cluster."
            )

    def need(self, granted: Resources, environment: Mapping[str, str], workers: int) -> Need:
        usable = self.usable_gpus(environment, granted.gpu_type) if granted.gpus else []
        whole = granted.times(workers)
        return Need(whole.cpus or workers, whole.memory or 0, whole.gpus or 0, usable)

    def node(self, running: Iterable[Need]) -> Node:
        needs, gpus = list(running), self.usable_gpus({})
        models = ", ".join(sorted({_known(gpu).model for gpu in gpus}))
        free = Resources(
            max(0, self.cpus - sum(need.cpus for need in needs)),
            max(0, self.memory - sum(need.memory for need in needs)),
            max(0, len(gpus) - sum(need.gpus for need in needs)),
        )
        total = Resources(self.cpus, self.memory, len(gpus), models or None)
        return Node(socket.gethostname(), total, free)


def limits(granted: Resources, gpu_ids: list[str]) -> dict[str, str]:
    """The variables that keep a job to its share."""
    env = {}
    if granted.gpus is not None:
        # By UUID, since CUDA does not number a machine's GPUs as nvidia-smi does.
        devices = [_known(gpu).uuid for gpu in gpu_ids]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        if any(map(str.isdigit, devices)):  # There is no nvidia-smi to tell their UUIDs.
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if granted.cpus and granted.cpus < cpu_count():
        env |= dict.fromkeys(_THREAD_LIMITS, str(granted.cpus))
    return env


@cache
def installed_gpus() -> dict[str, Gpu]:
    """By index. A driver that hangs is not remembered as "no GPUs": that raises."""
    return {index: Gpu(*facts) for index, facts in query_gpus("uuid,name").items()}


def least_used_first(gpu_ids: list[str]) -> list[str]:
    """On a shared machine, other people's work holds GPUs that no queue of ours knows of."""
    rows = query_gpus("memory.used") if gpu_ids[1:] else {}
    gibibytes = {i: int(row[0]) // 1024 for i, row in rows.items() if row[0].isdigit()}
    return sorted(gpu_ids, key=lambda index: gibibytes.get(index, 0))


def _known(gpu: str) -> Gpu:
    """By its index or its UUID. One that the driver does not list keeps its name."""
    installed = installed_gpus()
    uuid = uuid_of(gpu, {index: each.uuid for index, each in installed.items()})
    return next((each for each in installed.values() if each.uuid == uuid), Gpu(uuid))
