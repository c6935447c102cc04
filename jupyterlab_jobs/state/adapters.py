"""The public way to make a library's settings follow a cell to its job and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

SettingKey = tuple[str, str]
"""The names of an adapter and of one of its settings."""


@dataclass(frozen=True)
class Adapter:
    """Reads and writes some state of the process.

    `get` returns the settings by name; their values must be picklable. `set` is given those that
    differ. With `module`, both are called only in a process that has imported that module.
    """

    name: str
    _: KW_ONLY
    get: Callable[[], Mapping[str, Any]]
    set: Callable[[dict[str, Any]], object]
    module: str | None = None

    def module_for(self, setting: str) -> str | None:
        """The module that must be imported before this setting is applied."""
        return self.module


REGISTERED: dict[str, Adapter] = {}


def register_adapter(adapter: Adapter) -> None:
    """Use `adapter` for every later job. It replaces any adapter of the same name."""
    if not isinstance(adapter, Adapter):
        raise TypeError(f"Expected a jupyterlab_jobs.Adapter, not {type(adapter).__name__}.")
    REGISTERED[adapter.name] = adapter
