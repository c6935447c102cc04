"""Adapters for what a notebook adds to IPython: extensions, magics, aliases and formatters."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from jupyterlab_jobs.state.process.adapters import Adapter
from jupyterlab_jobs.state.process.imports import output_muted

# A job submits no jobs, and has no profile to store variables in.
_OF_THE_KERNEL = {"jupyterlab_jobs", "storemagic"}


def adapters_for(shell: Any) -> list[Adapter]:
    pairs = {
        "extensions": (_get_extensions, _set_extensions),
        "magics": (_get_magics, _set_magics),
        "aliases": (_get_aliases, _set_aliases),
        "formatters": (_get_formatters, _set_formatters),
    }
    return [
        Adapter(name, get=partial(get, shell), set=partial(set_, shell))
        for name, (get, set_) in pairs.items()
    ]


def _is_from_a_cell(value: Any) -> bool:
    return getattr(value, "__module__", None) == "__main__"


def _get_extensions(shell: Any) -> dict[str, Any]:
    """With their modules, so that one of the user's own is shipped."""
    names = sorted(shell.extension_manager.loaded - _OF_THE_KERNEL)
    return {name: sys.modules.get(name) for name in names}


def _set_extensions(shell: Any, extensions: dict[str, Any]) -> None:
    with output_muted():
        for name in extensions:
            shell.extension_manager.load_extension(name)


def _get_magics(shell: Any) -> dict[str, Any]:
    """A method stands for its `Magics` class, since the instance holds the shell."""
    return {
        f"{kind} {name}": type(magic.__self__) if hasattr(magic, "__self__") else magic
        for kind, table in shell.magics_manager.magics.items()
        for name, magic in table.items()
        if _is_from_a_cell(magic)
    }


def _set_magics(shell: Any, magics: dict[str, Any]) -> None:
    for key, magic in magics.items():
        if isinstance(magic, type):
            shell.register_magics(magic)
        else:
            shell.register_magic_function(magic, *key.split(" ", 1))


def _get_aliases(shell: Any) -> dict[str, Any]:
    manager = shell.alias_manager
    return dict(sorted(set(manager.aliases) - set(map(tuple, manager.default_aliases))))


def _set_aliases(shell: Any, aliases: dict[str, Any]) -> None:
    for name, command in aliases.items():
        shell.alias_manager.define_alias(name, command)


def _get_formatters(shell: Any) -> dict[str, Any]:
    return {
        f"{mime} {cls.__module__}.{cls.__qualname__}": (mime, cls, printer)
        for mime, formatter in shell.display_formatter.formatters.items()
        for cls, printer in formatter.type_printers.items()
        if _is_from_a_cell(printer)
    }


def _set_formatters(shell: Any, printers: dict[str, Any]) -> None:
    for mime, cls, printer in printers.values():
        shell.display_formatter.formatters[mime].for_type(cls, printer)
