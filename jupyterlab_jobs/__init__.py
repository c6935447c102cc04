"""Run notebook cells and commands as durable jobs.

Importing the package loads nothing else: every job's runner pays for what is imported here.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs._version import __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from jupyterlab_jobs.model.errors import JobsError
    from jupyterlab_jobs.state import Adapter, register_adapter

__all__ = ["Adapter", "JobsError", "__version__", "register_adapter"]

_DEFINED_IN = {"Adapter": "state", "JobsError": "model.errors", "register_adapter": "state"}


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)


def load_ipython_extension(shell: InteractiveShell) -> None:
    from jupyterlab_jobs.magics import install

    install(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from jupyterlab_jobs.magics import uninstall

    uninstall(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "jupyterlab-jobs"}]


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "jupyterlab_jobs.server"}]
