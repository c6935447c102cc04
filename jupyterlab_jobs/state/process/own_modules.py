"""The attributes of the user's own modules and their classes, which travel like variables.

The other side imports the module itself. A container that this makes is refilled, not replaced,
since the module's functions may hold it as a default or in a closure.
"""

from __future__ import annotations

import abc
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jupyterlab_jobs.state.baseline import CONTAINERS
from jupyterlab_jobs.state.diagnosis import diagnose
from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.kinds.classes import is_installed
from jupyterlab_jobs.state.kinds.context import READER
from jupyterlab_jobs.state.kinds.definitions import is_importable, lookup
from jupyterlab_jobs.state.kinds.dispatch import is_plain
from jupyterlab_jobs.state.patches import describe, fill_simple
from jupyterlab_jobs.state.reader import Reader
from jupyterlab_jobs.state.user_code import functions_of
from jupyterlab_jobs.state.variables import VariableWriter
from jupyterlab_jobs.state.writer import Early

_LOOKS_AT_ITS_CALLER = {"f_globals", "f_locals", "user_ns"}
_CACHED_FUNCTION = type(functools.cache(int))


class Place(NamedTuple):
    module: str
    owner: str
    """The name of a class in the module, or empty."""
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Attribute(NamedTuple):
    place: Place
    unit: int | None
    """None if it was deleted."""
    content: int | None = None
    """The unit of a patch that fills the value."""


def attributes_in(modules: Iterable[str]) -> dict[Place, Any]:
    """Everything but what the modules' own `def` and `class` statements made."""
    found = {}
    for module in modules:
        for name, value in list(attributes_of(sys.modules.get(module)).items()):
            if not _is_definition(value, module, name):
                found[Place(module, "", name)] = value
            elif _is_plain_class(value) and is_importable(value):
                members = vars(value).items()
                found |= {Place(module, name, n): v for n, v in members if _is_class_data(n, v)}
    return found


def _is_plain_class(value: Any) -> bool:
    """A library's metaclass keeps its own machinery in the class."""
    metaclasses = set(type(value).__mro__) - {type, abc.ABCMeta, object}
    return issubclass(type(value), type) and not any(map(is_installed, metaclasses))


def _is_definition(value: Any, module: str, name: str) -> bool:
    if name.startswith("__") and name.endswith("__"):
        return True
    if type(value) is _CACHED_FUNCTION:  # Its cache is data.
        return False
    if isinstance(value, type | types.FunctionType):
        claimed = (value.__module__, value.__name__)
    else:
        claimed = (attributes_of(value).get("__module__"), attributes_of(value).get("__name__"))
    return claimed == (module, name)


def _is_class_data(name: str, value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return value.__module__ == "__main__"
    is_machinery = name.startswith(("__", "_abc_", "_field", "_is_")) or isinstance(value, type)
    return not is_machinery and not hasattr(type(value), "__get__")


def reached(variables: VariableWriter, done: set[str]) -> list[str]:
    """Own modules that travelling code or values refer to, with the rest of their packages."""
    packages = {name.partition(".")[0] for name in variables.hints.mentions.modules}
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return sorted(name for name in loaded if name not in done and variables.writer.is_own(name))


def note_code_of(module: str, variables: VariableWriter) -> None:
    """A module's functions may import further ones, or evaluate names in their caller's scope."""
    values = list(attributes_of(sys.modules[module]).values())
    for code in (f.__code__ for value in values for f in functions_of(value, [module])):
        variables.hints.evaluates |= not _LOOKS_AT_ITS_CALLER.isdisjoint(code.co_names)
        variables.hints.mentions.modules.update(filter(variables.writer.is_own, code.co_names))


def write_attributes(
    values: dict[Place, Any],
    variables: VariableWriter,
    *,
    refill: bool,
    on_failure: Callable[[Place, str], object],
) -> list[Attribute]:
    written = []
    for place, value in values.items():
        try:
            written.append(_write(place, value, variables, refill=refill))
        except Exception as error:
            on_failure(place, str(diagnose(str(place), value, error, variables.writer)))
    return written


def _write(place: Place, value: Any, variables: VariableWriter, *, refill: bool) -> Attribute:
    writer, cls = variables.writer, type(value)
    is_refillable = cls in CONTAINERS or (is_plain(cls) and writer.is_own(cls.__module__))
    is_known = id(value) in writer.table.numbers or id(value) in writer.fixtures
    if not refill or not is_refillable or is_known:
        return Attribute(place, variables.write(value))
    unit = writer.write(Early(value, (_existing_or_blank, READER, tuple(place), cls)))
    number = writer.table.numbers[id(value)]
    try:
        return Attribute(place, unit, variables.write(describe([number], writer.table, writer, {})))
    except Exception:
        writer.table.forget(number, number + 1)
        raise


def _existing_or_blank(reader: Reader, place: tuple[str, str, str], cls: type) -> Any:
    existing = attributes_of(lookup(*place[:2])).get(place[2])
    if type(existing) is cls and id(existing) not in reader.table.numbers:
        return existing
    return cls() if cls in CONTAINERS else object.__new__(cls)


def restore(attribute: Attribute, reader: Reader) -> None:
    place = attribute.place
    owner = lookup(place.module, place.owner)
    if attribute.unit is None:
        if place.name in vars(owner):
            delattr(owner, place.name)
        return
    value = reader.load(attribute.unit)
    if attribute.content is not None:
        fill_simple(reader.load(attribute.content), reader.table)
    setattr(owner, place.name, value)
