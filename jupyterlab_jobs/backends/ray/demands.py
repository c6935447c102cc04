"""A job's resources in Ray's terms."""

from __future__ import annotations

from typing import Any

from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.model.errors import InputError

ACCELERATOR = "accelerator_type:"


def demands(request: Request) -> dict[str, float]:
    """Of one worker. Each --option is a custom resource."""
    wanted = request.resources
    if wanted.disk:
        raise InputError("Ray cannot set disk space aside. Leave --disk out.")
    amounts: dict[str, float] = {"CPU": wanted.cpus or 1}
    amounts |= {"GPU": wanted.gpus or 0, "memory": wanted.memory or 0}
    if wanted.gpu_type:
        amounts[ACCELERATOR + wanted.gpu_type.upper()] = 0.001
    for name, text in request.options.items():
        if name in amounts or not text.replace(".", "", 1).isdecimal():
            raise InputError(
                f"On Ray an --option is a custom resource and its amount, unlike {name}={text}."
            )
        amounts[name] = float(text)
    return {name: amount for name, amount in amounts.items() if amount}


def resource_keys(amounts: dict[str, float]) -> dict[str, Any]:
    """Only those in use, since an older Ray refuses a key that it does not know."""
    own = {
        "CPU": "entrypoint_num_cpus",
        "GPU": "entrypoint_num_gpus",
        "memory": "entrypoint_memory",
    }
    keys: dict[str, Any] = {own[name]: amount for name, amount in amounts.items() if name in own}
    if custom := {name: amount for name, amount in amounts.items() if name not in own}:
        keys["entrypoint_resources"] = custom
    return keys
