"""The adapters that carry a ledger: assigned attributes as values, and calls to be made again."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.state import history
from jupyterlab_jobs.state.diagnosis import describe_error
from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.kinds.replaced import keep_original
from jupyterlab_jobs.state.libraries.guard import SideEffect, isolated
from jupyterlab_jobs.state.libraries.ledger import Call, Ledger
from jupyterlab_jobs.state.libraries.reading import Reading
from jupyterlab_jobs.state.libraries.recognising import Home
from jupyterlab_jobs.state.process.adapters import Adapter
from jupyterlab_jobs.state.table import SCALARS
from jupyterlab_jobs.state.unsent import Placeholder, Unsent
from jupyterlab_jobs.state.user_code import ABSENT

CALLS, ATTRIBUTES = "library calls", "attributes"
_READINGS: WeakKeyDictionary[Any, Reading] = WeakKeyDictionary()


class _ByModule(Adapter):
    def module_for(self, setting: str) -> str | None:
        return setting.partition(":")[0] or None


def reading_of(shell: Any) -> Reading:
    return _READINGS.get(shell) or _READINGS.setdefault(shell, Reading())


class LibraryChanges:
    def __init__(
        self,
        shell: Any,
        is_own: Callable[[str], bool],
        keeping_settings: Callable[[], AbstractContextManager[None]],
        notify: Callable[[str], object],
    ) -> None:
        """`keeping_settings` undoes what a call does to the settings of other adapters."""
        self._shell, self._is_own, self._keeping_settings = shell, is_own, keeping_settings
        self._notify = notify
        self._reading = reading_of(shell)
        self._read_at = -1
        self.adapters: list[Adapter] = [
            _ByModule(CALLS, get=self._get_calls, set=self._set_calls),
            _ByModule(ATTRIBUTES, get=self._get_attributes, set=self._set_attributes),
        ]

    @property
    def ledger(self) -> Ledger:
        if not self._reading.is_paused and self._read_at != history.position(self._shell):
            self._read_at = history.position(self._shell)
            self._reading.catch_up(self._shell, self._is_own)
        return self._reading.ledger

    def _get_calls(self) -> dict[str, Any]:
        """A job's calls wait for no module, so that the notebook has them for the next job."""
        is_job = self._reading.is_job
        return {
            f"{package}:{key}": call
            for key, call in self.ledger.calls.items()
            for package in ([""] if is_job else call.packages)
        }

    def _set_calls(self, calls: dict[str, Call]) -> None:
        reading = self._reading
        for setting, call in calls.items():
            key = setting.partition(":")[2]
            if key in reading.repeated or call.importer in sys.modules:
                continue
            if reading.is_job:  # It may wait for several packages.
                reading.repeated.add(key)
            else:
                self.ledger.add(key, call)
            self._repeat(call)

    def _repeat(self, call: Call) -> None:
        try:
            call.home.get()  # Importing it may apply settings, which are to be kept too.
            with self._keeping_settings(), isolated(self._shell):
                call()
        except (Exception, SideEffect) as error:
            why = f"it {error}" if isinstance(error, SideEffect) else describe_error(error)
            if call.is_optional:
                return
            if self._reading.is_job and not call.is_guess:
                raise StateError(refusal(call.statement, f"cannot be repeated ({why})")) from None
            self._notify(f"`{call.statement}` was not repeated in this process ({why}).")

    def _get_attributes(self) -> dict[str, Any]:
        ledger, settings = self.ledger, {}
        places = dict(ledger.attributes)
        for home in ledger.owners:
            members = list(attributes_of(home.get()).items())
            places |= {home.child(name): None for name, v in members if self._is_users(v)}
        for place in places:
            owner, _, name = place.path.rpartition(".")
            with suppress(AttributeError, ImportError):
                holder = Home(place.module, owner).get() if place.module in sys.modules else None
                value = attributes_of(holder).get(name, ABSENT)
                if holder is not None and not (value is ABSENT and isinstance(holder, type)):
                    value = getattr(holder, name) if value is ABSENT else value
                    settings[f"{place.module}:{owner}:{name}"] = value
        return settings

    def _is_users(self, value: Any) -> bool:
        function: Any = value.fget if type(value) is property else value
        function = function.__func__ if type(value) in (classmethod, staticmethod) else function
        if type(function) is not types.FunctionType:
            return False
        module = function.__globals__.get("__name__", "")
        return bool(module == "__main__" or self._is_own(module))

    def _set_attributes(self, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            module, owner, name = key.split(":")
            holder = Home(module, owner).get()
            if type(value) is Unsent:
                setattr(holder, name, Placeholder(key, value))
                continue
            keep_original(attributes_of(holder).get(name))
            setattr(holder, name, value)
            self._reading.ledger.attributes[Home(module, owner).child(name)] = None


def must_precede_variables(setting: Any) -> bool:
    """Loading an array starts JAX's backend, and some options can be set only before that."""
    return type(setting) is Call and bool(
        re.fullmatch(r"jax\b.*\.config\.update", str(setting.home))
        and SCALARS.issuperset(map(type, (*setting.arguments, *setting.keywords.values())))
    )


def refusal(statement: str, why: str) -> str:
    return (
        f"`{statement}` changed a library in the notebook, and {why} for the job. "
        "Put that statement in the job's cell too."
    )
