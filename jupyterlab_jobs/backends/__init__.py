"""Backends: the places where jobs run, behind one interface (`protocol.Backend`).

`local/` runs jobs on this machine. Every other backend is an engine and a transport, which
`remote/` composes. `node/` is the code that runs on the other machine.

A backend's module is imported only when it is used, since most need packages that a node lacks.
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
    "host": f"{__name__}.ssh.backend:HostBackend",
    "slurm": f"{__name__}.ssh.backend:SlurmBackend",
    "pbs": f"{__name__}.ssh.backend:PbsBackend",
    "ray": f"{__name__}.ray.backend:RayBackend",
    "datasphere": f"{__name__}.datasphere.backend:DataSphereBackend",
    "mlspace": f"{__name__}.mlspace.backend:MlSpaceBackend",
}


@cache
def backend_class(kind: str) -> type[Backend[Any]]:
    """Return the class for a `type` in the configuration: built in, or from an entry point."""
    targets = _BUILT_IN if kind in _BUILT_IN else _BUILT_IN | _plugins()
    if kind not in targets:
        raise InputError(unknown("backend type", kind, targets))
    try:
        found: type[Backend[Any]] = resolve_name(targets[kind])
    except Exception as error:
        raise InputError(f"The backend type {kind!r} could not be loaded: {error!r}") from None
    return found


def settings_class(kind: str) -> type[BackendSettings]:
    return backend_class(kind).settings_class


def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
