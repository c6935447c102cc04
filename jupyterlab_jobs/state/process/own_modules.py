"""The attributes of the user's own modules and of their classes, which travel like variables.

The other side imports the module itself. A container that this makes is refilled, not replaced,
since the module's functions may hold it as a default or in a closure.

Secrets and what pickle refuses are withheld. The job keeps what its import made only if that looks
like the notebook's value, as a lock or a client does. Anything else becomes a placeholder.
"""

from __future__ import annotations

import abc
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jupyterlab_jobs.blobs import PORTABLE, digest_of
from jupyterlab_jobs.state.analysis.hints import Hints
from jupyterlab_jobs.state.analysis.user_code import functions_of, with_nested
from jupyterlab_jobs.state.codec.diagnosis import diagnose
from jupyterlab_jobs.state.codec.patches import fill_simple, make_patch
from jupyterlab_jobs.state.codec.reader import ObjectReader
from jupyterlab_jobs.state.codec.variables import VariableWriter
from jupyterlab_jobs.state.codec.writer import NumberedFirst, ObjectWriter
from jupyterlab_jobs.state.introspection import (
    CONTAINERS,
    SCALARS,
    attributes_of,
    is_importable,
    is_installed,
    lookup,
)
from jupyterlab_jobs.state.kinds.caches import CACHED_FUNCTION
from jupyterlab_jobs.state.kinds.context import READER
from jupyterlab_jobs.state.kinds.registry import is_plain
from jupyterlab_jobs.state.unsent import Placeholder, UnsentValue

_CALLER_SCOPE_ATTRIBUTES = {"f_globals", "f_locals", "user_ns"}
_OUTLINE_DEPTH = 4


class AttributePath(NamedTuple):
    """The place of an attribute of a module, or of a class in it."""

    module: str
    owner: str
    """The name of a class in the module, or empty."""
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class StoredAttribute(NamedTuple):
    """An attribute with the unit of its value."""

    path: AttributePath
    unit: int | None
    """None if it was deleted."""
    content: int | None = None
    """The unit of a patch that fills the value."""


def attributes_in(modules: Iterable[str]) -> dict[AttributePath, Any]:
    """The attributes of modules and their classes, but for what `def` and `class` made."""
    found = {}
    for module in modules:
        for name, value in list(attributes_of(sys.modules.get(module)).items()):
            if not _is_definition(value, module, name):
                found[AttributePath(module, "", name)] = value
            elif _is_plain_class(value) and is_importable(value):
                members = vars(value).items()
                found |= {
                    AttributePath(module, name, n): v for n, v in members if _is_class_data(n, v)
                }
    return found


def _is_plain_class(value: Any) -> bool:
    """Whether it is a class without a library's metaclass, which would keep data in it."""
    metaclasses = set(type(value).__mro__) - {type, abc.ABCMeta, object}
    return issubclass(type(value), type) and not any(map(is_installed, metaclasses))


def _is_definition(value: Any, module: str, name: str) -> bool:
    if name.startswith("__") and name.endswith("__"):
        return True
    if type(value) is CACHED_FUNCTION:  # Its cache is data.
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


def newly_needed(variables: VariableWriter, done: set[str]) -> list[str]:
    """The user's modules, not yet `done`, in the packages that written code or values refer to."""
    packages = {name.partition(".")[0] for name in variables.hints.mentions.modules}
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return sorted(name for name in loaded if name not in done and variables.writer.is_own(name))


def note_code_of(module: str, variables: VariableWriter) -> None:
    """Note if a module's functions import further modules, or read their caller's variables."""
    values = list(attributes_of(sys.modules[module]).values())
    for code in (f.__code__ for value in values for f in functions_of(value, [module])):
        variables.hints.evaluates |= not _CALLER_SCOPE_ATTRIBUTES.isdisjoint(code.co_names)
        variables.hints.mentions.modules.update(filter(variables.writer.is_own, code.co_names))


def write_attributes(
    values: dict[AttributePath, Any], variables: VariableWriter, *, refill: bool
) -> tuple[list[StoredAttribute], dict[AttributePath, str]]:
    """Write attributes, and say why each of the others cannot travel.

    With `refill`, the other side fills its own containers in place.
    """
    written, problems = [], {}
    for path, value in values.items():
        try:
            written.append(_write(path, value, variables, refill=refill))
        except Exception as error:
            problems[path] = str(diagnose(str(path), value, error, variables.session))
    return written, problems


def _write(
    path: AttributePath, value: Any, variables: VariableWriter, *, refill: bool
) -> StoredAttribute:
    writer, cls = variables.writer, type(value)
    is_refillable = cls in CONTAINERS or (is_plain(cls) and writer.is_own(cls.__module__))
    is_known = id(value) in writer.table.numbers or id(value) in writer.process_objects
    if not refill or not is_refillable or is_known:
        return StoredAttribute(path, variables.write(value))
    unit = writer.write(NumberedFirst(value, (_existing_or_blank, READER, tuple(path), cls)))
    number = writer.table.numbers[id(value)]
    try:
        content = variables.write(make_patch([number], writer.table, writer, {}))
        return StoredAttribute(path, unit, content)
    except Exception:
        writer.table.forget(number, number + 1)
        raise


def _existing_or_blank(reader: ObjectReader, path: tuple[str, str, str], cls: type) -> Any:
    existing = attributes_of(lookup(*path[:2])).get(path[2])
    if type(existing) is cls and id(existing) not in reader.table.numbers:
        return existing
    return cls() if cls in CONTAINERS else object.__new__(cls)


def restore_attribute(attribute: StoredAttribute, reader: ObjectReader) -> None:
    path = attribute.path
    owner = lookup(path.module, path.owner)
    if attribute.unit is None:
        if path.name in vars(owner):
            delattr(owner, path.name)
        return
    value = reader.load(attribute.unit)
    if attribute.content is not None:
        fill_simple(reader.load(attribute.content), reader.table)
    setattr(owner, path.name, value)


def write_shared_class_attributes(writer: ObjectWriter, first: int = 0) -> list[StoredAttribute]:
    """Write the class attributes of libraries among the objects from `first` on.

    Objects may share state through one, as accelerate's do. It travels as a part of them, and the
    class must be given it again, or the library would think that it was never set up.
    """
    objects, numbers = writer.table.objects[first:], writer.table.numbers
    kinds = {base for cls in set(map(type, objects)) for base in cls.__mro__}
    shared = {
        AttributePath(cls.__module__, cls.__qualname__, name): (cls, value)
        for cls in kinds
        if cls.__module__ != "builtins"
        for name, value in list(vars(cls).items())
        if type(value) in CONTAINERS and numbers.get(id(value), -1) >= first
        if not name.startswith("__") and is_importable(cls) and not writer.is_users(cls)
    }
    return [
        StoredAttribute(path, writer.write(value))
        for path, (cls, value) in sorted(shared.items())
        # A registry that began empty in a job must not replace the notebook's.
        if not writer.returning
        or any(attributes_of(obj) is value for obj in objects if cls in type(obj).__mro__)
    ]


class WithheldAttribute(NamedTuple):
    """An attribute that was not sent. `outline` is None for a secret."""

    path: AttributePath
    unsent: UnsentValue
    outline: str | None


def withhold_secret(path: AttributePath, value: Any) -> WithheldAttribute:
    why = (
        f"{path} looks like a secret, and no code of the job was seen to read it, so it was not "
        f"sent. To send it, write {path} in the cell."
    )
    return WithheldAttribute(path, UnsentValue.of(value, why), None)


def withhold_unpicklable(
    path: AttributePath, value: Any, problem: str, modules: Collection[str]
) -> WithheldAttribute:
    why = f"{problem} Importing {path.module} gives it another value, so set it up in the cell."
    return WithheldAttribute(path, UnsentValue.of(value, why), _outline(value, modules))


def names_read(hints: Hints, modules: Collection[str]) -> set[str]:
    """The attribute names that the written code reads, directly or through the modules' code."""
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


def _outline(value: Any, modules: Collection[str]) -> str:
    """A digest of a value's scalars and of its other parts' classes, equal in any process."""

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

    return digest_of(" ".join(parts(value, _OUTLINE_DEPTH)).encode(), like=PORTABLE)


class AttributeGuards:
    """In a job: puts placeholders for withheld attributes, and watches those that it keeps."""

    def __init__(self, withheld: Iterable[WithheldAttribute], modules: Collection[str]) -> None:
        self._modules = modules
        self._kept: list[tuple[WithheldAttribute, Any]] = []
        self._replaced: list[tuple[Any, str, Any, Placeholder]] = []
        for each in withheld:
            path = each.path
            if path.module not in sys.modules:
                continue
            owner = lookup(path.module, path.owner)
            made = attributes_of(owner).get(path.name)
            if each.outline and each.outline == _outline(made, modules):
                self._kept.append((each, made))
            else:
                placeholder = Placeholder(str(path), each.unsent)
                self._replaced.append((owner, path.name, made, placeholder))
                setattr(owner, path.name, placeholder)

    def remove(self, notify: Callable[[str], object]) -> None:
        """Remove the placeholders, and report changes to the kept attributes."""
        for owner, name, made, placeholder in self._replaced:
            if attributes_of(owner).get(name) is placeholder:
                setattr(owner, name, made)
        for each, made in self._kept:
            if each.outline != _outline(made, self._modules):
                notify(
                    f"The job's change to {each.path} did not return, since it cannot be pickled. "
                    "Keep its data apart from its locks, files and connections."
                )
