"""`Option`: the help, the type and the other properties of one option of a job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from typing import Any

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.options.value_types import Switch, Text


class For(Flag):
    """The commands that take an option."""

    COMMAND = auto()  # `run`, `execute`, job files and `Client.submit`
    CELL = auto()  # `%%remote_job`
    BUILD = auto()
    LAB = auto()
    RESTART = auto()  # `restart` and `fork`
    JOBS = COMMAND | CELL
    NEW = JOBS | BUILD | LAB  # all that start a job from nothing
    ALL = NEW | RESTART


@dataclass(frozen=True)
class Option:
    """The definition of an option. `definitions.Options` has a field for each."""

    metavar: str
    help: str
    type: Text
    used: For
    # Where `export` finds it in a spec, as a dotted path or a function. It does not put it there.
    in_spec: str | Callable[[JobSpec], Any] | None
    repeats: bool = False  # Its value is then a list.
    commas: bool = False  # `a,b` is two values.
    replaces: tuple[str, ...] = ()  # a job file's options that are dropped when this one is given
    aliases: tuple[str, ...] = ()  # further flags
    key: str = ""  # its flag without the dashes, and its key in a job file; by default its name
    name: str = ""  # that of its field

    def split(self, values: Iterable[str]) -> list[str]:
        """Return the list that the values of a repeatable option amount to."""
        if not self.commas:
            return list(values)
        return [word.strip() for value in values for word in value.split(",") if word.strip()]

    def from_python(self, value: Any) -> Any:
        if not self.repeats:
            return self.type.from_python(self.name, value)
        items = self.type.items(self.name, value)
        return self.split(self.type.from_python(self.name, item) for item in items)

    def from_spec(self, spec: JobSpec) -> Any:
        """Return what to write for this option to get `spec` again, or None to leave it out."""
        if callable(self.in_spec):
            value = self.in_spec(spec)
        else:
            value = spec if self.in_spec else None
            for attribute in (self.in_spec or "").split("."):
                value = None if value is None else getattr(value, attribute)
        return None if value is False or value in (None, "", [], {}) else self.type.format(value)


def define(
    metavar: str,
    help_text: str,
    value_type: Text | None = None,
    used: For = For.JOBS,
    in_spec: str | Callable[[JobSpec], Any] | None = None,
    **more: Any,
) -> Any:
    """Return a dataclass field that carries an `Option`. `more` are its other attributes."""
    definition = Option(metavar, help_text, value_type or Text(), used, in_spec, **more)
    metadata = {"option": definition}
    if definition.repeats:
        return field(default_factory=list, metadata=metadata)
    return field(default=False if isinstance(value_type, Switch) else None, metadata=metadata)


def options_of(holder: Any) -> dict[str, Option]:
    """Return the options that the fields of a dataclass carry, by name."""
    found = {}
    for each in fields(holder):
        definition = each.metadata["option"]
        key = definition.key or each.name.replace("_", "-")
        found[each.name] = replace(definition, name=each.name, key=key)
    return found


def read_keywords(given: Mapping[str, Any], accepted: Iterable[Option]) -> dict[str, Any]:
    """Convert keyword arguments to fields of `Options`. One that is None is left out."""
    known = {each.name: each for each in accepted}
    for name in given:
        if name not in known:
            raise InputError(unknown("option", name, known))
    return {
        name: known[name].from_python(value) for name, value in given.items() if value is not None
    }
