"""State that a library's objects share through a class attribute, as accelerate's do.

It travels as a part of those objects. On the other side the class must be given it again, or the
library would take itself for one that was never set up.
"""

from __future__ import annotations

from jupyterlab_jobs.state.baseline import CONTAINERS
from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.kinds.definitions import is_importable
from jupyterlab_jobs.state.process.own_modules import Attribute, Place
from jupyterlab_jobs.state.writer import Writer


def write_shared(writer: Writer, first: int = 0) -> list[Attribute]:
    """The class attributes of libraries that are among the objects numbered from `first`."""
    objects, numbers = writer.table.objects[first:], writer.table.numbers
    kinds = {base for cls in set(map(type, objects)) for base in cls.__mro__}
    shared = {
        Place(cls.__module__, cls.__qualname__, name): (cls, value)
        for cls in kinds
        if cls.__module__ != "builtins"
        for name, value in list(vars(cls).items())
        if type(value) in CONTAINERS and numbers.get(id(value), -1) >= first
        if not name.startswith("__") and is_importable(cls) and not writer.is_users(cls)
    }
    return [
        Attribute(place, writer.write(value))
        for place, (cls, value) in sorted(shared.items())
        # A registry that began empty in a job must not replace the notebook's.
        if not writer.returning
        or any(attributes_of(obj) is value for obj in objects if cls in type(obj).__mro__)
    ]
