"""The engines that run jobs, behind one small protocol.

Parts of this package run on the far side, with the standard library alone, so a backend's module is
imported only when it is used.
"""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name
from typing import Any

from jupyterlab_jobs.backends.protocol import Backend, Listener, Observation, Request
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.settings import BackendSettings

__all__ = ["Backend", "Listener", "Observation", "Request", "backend_class", "settings_class"]

ENTRY_POINTS = "jupyterlab_jobs.backends"

_BUILT_IN = {
    "local": f"{__name__}.local.backend:LocalBackend",
    "host": f"{__name__}.shell.backend:HostBackend",
    "slurm": f"{__name__}.shell.backend:SlurmBackend",
    "pbs": f"{__name__}.shell.backend:PbsBackend",
    "ray": f"{__name__}.ray.backend:RayBackend",
    "datasphere": f"{__name__}.datasphere.backend:DataSphereBackend",
    "mlspace": f"{__name__}.mlspace.backend:MlSpaceBackend",
}


@cache
def backend_class(kind: str) -> type[Backend[Any]]:
    targets = _BUILT_IN if kind in _BUILT_IN else _BUILT_IN | _plug_ins()
    if kind not in targets:
        raise InputError(unknown("backend type", kind, targets))
    try:
        found: type[Backend[Any]] = resolve_name(targets[kind])
    except Exception as error:
        raise InputError(f"The backend type {kind!r} could not be loaded: {error!r}") from None
    return found


def settings_class(kind: str) -> type[BackendSettings]:
    return backend_class(kind).settings_class


def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
