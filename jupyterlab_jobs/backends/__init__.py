"""The engines that run jobs, behind one small protocol."""

from __future__ import annotations

from jupyterlab_jobs.backends.local import LocalBackend
from jupyterlab_jobs.backends.protocol import Backend, Listener, Observation
from jupyterlab_jobs.model.layout import Home
from jupyterlab_jobs.model.settings import BackendSettings

__all__ = ["Backend", "Listener", "Observation", "create_backend"]

_TYPES = {"local": LocalBackend}


def create_backend(settings: BackendSettings, home: Home, listener: Listener) -> Backend:
    return _TYPES[settings.type](settings, home, listener)
