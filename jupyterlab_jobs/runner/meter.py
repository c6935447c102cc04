"""Measures what a job's processes consume."""

from __future__ import annotations

import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.model.job import Usage
from jupyterlab_jobs.runner import gpus
from jupyterlab_jobs.runner.processes import ProcessTree

_FIRST_SECONDS = 1
_EVERY_SECONDS = 10
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Meter:
    """The system counts each process as it ends. Their sum, and the GPUs, are sampled."""

    def __init__(self, tree: ProcessTree, gpu_ids: list[str]) -> None:
        self._tree = tree
        self._gpu_ids = gpu_ids
        self._began = time.monotonic()
        self._cpu_seconds = 0.0
        self._peak_memory = 0
        self._gpu_samples: list[gpus.Load] = []
        self.due_at = self._began + _FIRST_SECONDS

    def count(self, ended: resource.struct_rusage) -> None:
        self._cpu_seconds += ended.ru_utime + ended.ru_stime
        self._peak_memory = max(self._peak_memory, ended.ru_maxrss * _MAXRSS_UNIT)

    def sample(self) -> None:
        if time.monotonic() < self.due_at:
            return
        self._peak_memory = max(self._peak_memory, sum(map(_share_of_memory, self._tree.members())))
        if load := gpus.load(self._gpu_ids):
            self._gpu_samples.append(load)
        self.due_at = time.monotonic() + min(_EVERY_SECONDS, time.monotonic() - self._began)

    def usage(self) -> Usage:
        loads = self._gpu_samples
        return Usage(
            seconds=time.monotonic() - self._began,
            cpu_seconds=self._cpu_seconds,
            peak_memory=self._peak_memory,
            gpu_percent=sum(load.percent for load in loads) / len(loads) if loads else None,
            peak_gpu_memory=max((load.memory for load in loads), default=None),
        )


def _share_of_memory(pid: int) -> int:
    """Pages that forked workers share count once in the sum."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_bytes().splitlines():
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) * 1024
    return 0
