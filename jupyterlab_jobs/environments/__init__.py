"""Pins packages where a job is submitted, and builds them where it runs."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jupyterlab_jobs.environments.choice import needs_building, needs_uv
    from jupyterlab_jobs.environments.hints import missing_package_hints
    from jupyterlab_jobs.environments.pinning import pinned_for_elsewhere
    from jupyterlab_jobs.environments.shelf import remove_unused
    from jupyterlab_jobs.environments.uv_program import uv_blob

__all__ = [
    "missing_package_hints",
    "needs_building",
    "needs_uv",
    "pinned_for_elsewhere",
    "remove_unused",
    "uv_blob",
]

# Every runner imports this package, and most need none of these.
_DEFINED_IN = {
    "missing_package_hints": "hints",
    "needs_building": "choice",
    "needs_uv": "choice",
    "pinned_for_elsewhere": "pinning",
    "remove_unused": "shelf",
    "uv_blob": "uv_program",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
