"""Which GPUs a job was given, for its record."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping


def visible(env: Mapping[str, str] = os.environ) -> list[str]:
    return [word for word in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if word]


def model(gpu_ids: list[str]) -> str | None:
    if not gpu_ids:
        return None
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", f"--id={gpu_ids[0]}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0].strip() or None
