"""What this machine has to give."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@cache
def cpu_count() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # A container's quota, which reads "max" if there is none.
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return min(count or 1, -(-quota // period))
    return count or 1


@cache
def memory_size() -> int:
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total


@cache
def installed_gpus() -> dict[str, str]:
    """Index to UUID. A driver that hangs is not remembered as "no GPUs": that raises."""
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.CalledProcessError):
        return {}
    rows = (line.partition(",") for line in listing.stdout.splitlines())
    return {index.strip(): uuid.strip() for index, _, uuid in rows if index.strip().isdigit()}


def usable_gpus(configured: list[str] | None, environment: Mapping[str, str]) -> list[str]:
    """The GPUs that are both on offer and visible to the submitter."""
    offered = installed_gpus() if configured is None else dict.fromkeys(configured, "")
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return list(offered)
    visible = [word.strip() for word in environment["CUDA_VISIBLE_DEVICES"].split(",")]
    slices = [word for word in visible if word.startswith("MIG-") and offered and not configured]
    return slices + [
        index
        for index, uuid in offered.items()
        if any(
            word == index or (word.startswith("GPU-") and uuid.startswith(word)) for word in visible
        )
    ]
