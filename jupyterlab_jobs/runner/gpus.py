"""Which GPUs a job was given, and how busy they are."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from jupyterlab_jobs.environments.gpu.devices import nvidia_smi
from jupyterlab_jobs.model.errors import ServiceError


class Load(NamedTuple):
    percent: float
    memory: int


def visible(env: Mapping[str, str] = os.environ) -> list[str]:
    return [word for word in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if word]


def model(gpu_ids: list[str]) -> str | None:
    return next((row[0] for row in _ask("name", gpu_ids[:1])), None)


def load(gpu_ids: list[str]) -> Load | None:
    """Their mean use, and their memory in all. A slice of a GPU reports neither."""
    rows = _ask("utilization.gpu,memory.used", gpu_ids)
    if not (rows and all(len(row) == 2 and all(map(str.isdigit, row)) for row in rows)):
        return None
    percents, mebibytes = ([int(cell) for cell in column] for column in zip(*rows, strict=True))
    return Load(sum(percents) / len(percents), sum(mebibytes) << 20)


def _ask(columns: str, gpu_ids: list[str]) -> list[list[str]]:
    with suppress(ServiceError):  # A driver that hangs must not end the job.
        return nvidia_smi(columns, ids=gpu_ids, timeout=10) if gpu_ids else []
    return []
