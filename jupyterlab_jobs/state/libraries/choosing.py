"""In the notebook: which changes to libraries go with a job, and which of them stop it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.state.libraries.changes import ATTRIBUTES, CALLS, refusal
from jupyterlab_jobs.state.libraries.ledger import Ledger
from jupyterlab_jobs.state.secrecy import holds_secret
from jupyterlab_jobs.state.unsent import Unsent

Key = tuple[str, str]


class Relevance:
    def __init__(self, modules: Collection[str], names: Collection[str]) -> None:
        """The `modules` that the job needs, and the `names` and attributes in its cell."""
        self._modules, self._names = modules, names
        self._packages = {module.partition(".")[0] for module in modules}

    def is_used(self, module: str) -> bool:
        return _package(module) in self._packages

    def choose(self, values: Mapping[Key, Any]) -> dict[Key, Any]:
        """Without secrets for libraries that the job does not use, or what its imports do."""
        chosen = {}
        for (adapter, name), value in values.items():
            is_used = self.is_used(name)
            if adapter == CALLS:
                given = {**value.keywords, value.home.path: value.arguments}
                if value.importer in self._modules or (not is_used and holds_secret("", given)):
                    continue
                is_optional = value.is_optional or _last(value.home.path) in self._names
                chosen[adapter, name] = replace(value, is_optional=is_optional)
            elif adapter != ATTRIBUTES or is_used or not holds_secret(_last(name), value):
                chosen[adapter, name] = value
            else:
                place = ".".join(filter(None, name.split(":")))
                why = f"{place} looks like a secret. To send it, import its module in the cell."
                chosen[adapter, name] = Unsent.of(value, why)
        return chosen

    def further_modules(self, values: Mapping[Key, Any]) -> set[str]:
        """The job must have tqdm if it uses the pandas that tqdm has changed."""
        calls = (call for (adapter, _), call in values.items() if adapter == CALLS)
        return {call.home.module for call in calls if self._packages.intersection(call.packages)}

    def check(self, ledger: Ledger, failures: Mapping[Key, str]) -> None:
        """Raises StateError if a library that the job uses would lack a change."""
        refused = [
            refusal(statement, "what it was given cannot be worked out again")
            for home, statement in ledger.unknown.items()
            if home.package in self._packages and _last(home.path) not in self._names
        ]
        refused += [
            f"{problem} It is a change to {_package(name)}, so make it in the job's cell too."
            for (adapter, name), problem in failures.items()
            if adapter in (CALLS, ATTRIBUTES) and self.is_used(name)
            if _last(name.partition("(")[0]) not in self._names
        ]
        if refused:
            raise StateError("\n".join((*refused, "Nothing was submitted.")))


def _package(setting: str) -> str:
    return setting.partition(":")[0].partition(".")[0]


def _last(name: str) -> str:
    """Of `lib.table.__setitem__`, the `table` that a cell would spell."""
    parts = name.replace(":", ".").split(".")
    return next((part for part in reversed(parts) if not part.endswith("item__")), "")
