"""Which GPUs a job was given, and how busy they are."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from typing import NamedTuple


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
    if not gpu_ids:
        return []
    query = [f"--query-gpu={columns}", "--format=csv,noheader,nounits", f"--id={','.join(gpu_ids)}"]
    try:
        done = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, text=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip().split(", ") for line in done.stdout.splitlines()]
