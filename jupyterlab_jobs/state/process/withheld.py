"""Attributes of the user's modules that stay in the notebook: secrets, and what pickle refuses.

The job imports the module itself. It keeps what that makes only if it looks like the notebook's
value, as a lock or a client does. Anything else becomes a placeholder that says why.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jupyterlab_jobs.blobs import PORTABLE, digest_of
from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.hints import Hints, with_nested
from jupyterlab_jobs.state.kinds.definitions import lookup
from jupyterlab_jobs.state.process.own_modules import Place
from jupyterlab_jobs.state.table import SCALARS
from jupyterlab_jobs.state.unsent import Placeholder, Unsent
from jupyterlab_jobs.state.user_code import functions_of

_DEPTH = 4


class Withheld(NamedTuple):
    place: Place
    unsent: Unsent
    outline: str | None


def as_secret(place: Place, value: Any) -> Withheld:
    why = (
        f"{place} looks like a secret, and no code of the job was seen to read it, so it was not "
        f"sent. To send it, write {place} in the cell."
    )
    return Withheld(place, Unsent.of(value, why), None)


def as_unpicklable(place: Place, value: Any, problem: str, modules: Collection[str]) -> Withheld:
    why = f"{problem} Importing {place.module} gives it another value, so set it up in the cell."
    return Withheld(place, Unsent.of(value, why), outline(value, modules))


def names_read(hints: Hints, modules: Collection[str]) -> set[str]:
    """The attributes that the travelling code reads, and the modules' code that it leads to."""
    definitions: dict[str, list[types.CodeType]] = {}
    for module in modules:
        for name, value in list(attributes_of(sys.modules.get(module)).items()):
            functions = functions_of(value, modules)
            definitions.setdefault(name, []).extend(each.__code__ for each in functions)
    names = {part for chain in hints.chains for part in chain.split(".")} | hints.reads
    # Pickle writes the name of a function or a class as a string.
    pending = list((names | hints.mentions.strings) & definitions.keys())
    while pending:
        for code in definitions.pop(pending.pop(), ()):
            used = {name for each in with_nested(code) for name in each.co_names}
            names |= used
            pending += used & definitions.keys()
    return names


def outline(value: Any, modules: Collection[str]) -> str:
    """A digest of its plain parts, and of the classes of the others. It is the same anywhere."""

    def parts(obj: Any, depth: int) -> Iterator[str]:
        cls = type(obj)
        yield cls.__name__
        if cls in SCALARS:
            yield "" if cls is str and "/" in obj else ascii(obj)  # A path differs in a job.
        elif cls is types.GeneratorType:
            yield inspect.getgeneratorstate(obj)
        elif issubclass(cls, set | frozenset):
            yield str(len(obj))
        elif depth:
            children = list(attributes_of(obj).items()) if cls.__module__ in modules else []
            if issubclass(cls, dict | list | tuple):
                children += obj.items() if issubclass(cls, dict) else enumerate(obj)
            for key, child in children:
                yield from (*parts(key, 0), *parts(child, depth - 1))

    return digest_of(" ".join(parts(value, _DEPTH)).encode(), like=PORTABLE)


class Guards:
    """In the job: the placeholders of withheld attributes, and a watch on those that it kept."""

    def __init__(self, withheld: Iterable[Withheld], modules: Collection[str]) -> None:
        self._modules = modules
        self._kept: list[tuple[Withheld, Any]] = []
        self._replaced: list[tuple[Any, str, Any, Placeholder]] = []
        for each in withheld:
            place = each.place
            if place.module not in sys.modules:
                continue
            owner = lookup(place.module, place.owner)
            made = attributes_of(owner).get(place.name)
            if each.outline and each.outline == outline(made, modules):
                self._kept.append((each, made))
            else:
                placeholder = Placeholder(str(place), each.unsent)
                self._replaced.append((owner, place.name, made, placeholder))
                setattr(owner, place.name, placeholder)

    def remove(self, notify: Callable[[str], object]) -> None:
        for owner, name, made, placeholder in self._replaced:
            if attributes_of(owner).get(name) is placeholder:
                setattr(owner, name, made)
        for each, made in self._kept:
            if each.outline != outline(made, self._modules):
                notify(
                    f"The job's change to {each.place} did not return, since it cannot be pickled. "
                    "Keep its data apart from its locks, files and connections."
                )
