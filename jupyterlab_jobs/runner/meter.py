"""Measures what a job's processes consume."""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Usage
from jupyterlab_jobs.runner import gpus
from jupyterlab_jobs.runner.journal import Log
from jupyterlab_jobs.runner.processes import ProcessTree
from jupyterlab_jobs.util.host import IS_LINUX

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 10
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Share(NamedTuple):
    cpu_seconds: float = 0
    memory: int = 0


class Meter:
    """The system counts each process as it ends. The living, and the GPUs, are sampled."""

    def __init__(self, tree: ProcessTree, gpu_ids: list[str], journal: Log, attempt: int) -> None:
        self._tree = tree
        self._gpu_ids = gpu_ids
        self._journal = journal
        self._attempt = attempt
        self._began = self._sampled_at = time.monotonic()
        self._cpu_seconds = self._cpu_seconds_sampled = 0.0
        self._peak_memory = 0
        self._gpu_samples: list[tuple[gpus.Load, float]] = []  # with the time that each stands for
        self.due_at = self._began + _SHORTEST_PAUSE

    def count(self, ended: resource.struct_rusage) -> None:
        self._cpu_seconds += ended.ru_utime + ended.ru_stime
        self._peak_memory = max(self._peak_memory, ended.ru_maxrss * _MAXRSS_UNIT)

    def sample(self) -> None:
        if (moment := time.monotonic()) < self.due_at:
            return
        passed, self._sampled_at = moment - self._sampled_at, moment
        pids = self._tree.members()
        shares = list(map(_from_proc, pids)) if IS_LINUX or not pids else shares_from_ps(pids)
        memory = sum(share.memory for share in shares)
        self._peak_memory = max(self._peak_memory, memory)
        before = self._cpu_seconds_sampled
        self._cpu_seconds_sampled = self._cpu_seconds + sum(share.cpu_seconds for share in shares)
        cpus = round(max(0, self._cpu_seconds_sampled - before) / passed, 2)
        sample = {"cpus": cpus, "memory": memory}
        if load := gpus.load(self._gpu_ids):
            self._gpu_samples.append((load, passed))
            sample |= {"gpu_percent": load.percent, "gpu_memory": load.memory}
        if pids:
            self._journal.reading(events.USAGE, attempt=self._attempt, sample=sample)
        # Often while the job is young, and never so often that measuring takes much of its time.
        pause = max(_SHORTEST_PAUSE, (moment - self._began) / 30, 20 * (time.monotonic() - moment))
        self.due_at = time.monotonic() + min(_LONGEST_PAUSE, pause)

    def usage(self) -> Usage:
        loads = self._gpu_samples
        busy = sum(load.percent * seconds for load, seconds in loads)
        return Usage(
            seconds=time.monotonic() - self._began,
            cpu_seconds=self._cpu_seconds,
            peak_memory=self._peak_memory,
            gpu_percent=round(busy / sum(seconds for _, seconds in loads), 2) if loads else None,
            peak_gpu_memory=max((load.memory for load, _ in loads), default=None),
        )


def _from_proc(pid: int) -> Share:
    """With the children that it has waited for. Pages that forked workers share count once."""
    share = Share()
    with suppress(OSError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        share = Share(sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"))
        # A sandbox may lack the first, and a process may hide it.
        for name, key in (("smaps_rollup", b"Pss:"), ("status", b"VmRSS:")):
            with suppress(OSError):
                for line in Path(f"/proc/{pid}/{name}").read_bytes().splitlines():
                    if line.startswith(key):
                        return Share(share.cpu_seconds, int(line.split()[1]) * 1024)
    return share


def shares_from_ps(pids: Collection[int]) -> list[Share]:
    command = ["ps", "-o", "time=,rss=", "-p", ",".join(map(str, pids))]
    with suppress(OSError, ValueError):
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return [
            Share(_seconds(clock), int(kibibytes) * 1024)
            for clock, kibibytes in map(str.split, lines.splitlines())
        ]
    return []


def _seconds(clock: str) -> float:
    parts = reversed(clock.replace("-", ":").split(":"))
    return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
