"""Who wrote a class, and what it says about pickling."""

from __future__ import annotations

import copyreg
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

STATE_HOOKS = frozenset({"__getstate__", "__setstate__"})
REDUCE_HOOKS = frozenset({"__reduce__", "__reduce_ex__"})
MAKING_HOOKS = REDUCE_HOOKS | {"__getnewargs__", "__getnewargs_ex__"}
HOOKS = STATE_HOOKS | MAKING_HOOKS

_T = TypeVar("_T")
_HEAP_TYPE = 1 << 9
# Their hooks, on named tuples, counters and data classes, only get round pickle's own limits.
_FAITHFUL_MODULES = ("collections", "dataclasses")


def per_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Remember the answers to a question about what never changes in a class."""
    return functools.lru_cache(maxsize=4096)(function)


def all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    while pending:
        cls = pending.pop()
        yield cls
        # Each class once, under the base that it extends.
        subclasses: list[type] = type.__subclasses__(cls)
        pending += (subclass for subclass in subclasses if subclass.__base__ is cls)


def is_written_in_python(cls: type) -> bool:
    if not cls.__flags__ & _HEAP_TYPE:
        return False
    native = types.WrapperDescriptorType | types.MethodDescriptorType | types.BuiltinFunctionType
    return not any(
        issubclass(type(value), native)
        and cls in (getattr(value, "__objclass__", None), getattr(value, "__self__", None))
        for value in vars(cls).values()
    )


def is_installed(definition: Any) -> bool:
    """Whether a class or a function belongs to Python or to a package, and not to the user."""
    name = str(definition.__module__)
    if name == "__main__":
        return False
    file = attributes_of(sys.modules.get(name)).get("__file__")
    if not isinstance(file, str) or name.partition(".")[0] == "jupyterlab_jobs":
        return True
    path = file.replace("\\", "/")
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return is_standard or "/site-packages/" in path or "/dist-packages/" in path


def attributes_of(obj: Any) -> Any:
    """`vars(obj)`, or nothing, without running a `__getattr__`."""
    if issubclass(type(obj), type):
        return vars(obj)
    if _hides_attributes(type(obj)):
        import ctypes

        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
        return prototype(("PyObject_GenericGetDict", ctypes.pythonapi))(ctypes.py_object(obj), None)
    try:
        return object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return {}


@per_class
def _hides_attributes(cls: type) -> bool:
    """Whether it is a proxy whose `__dict__` is that of something else."""
    found = vars(definer(cls, "__dict__")).get("__dict__")
    return bool(cls.__dictoffset__) and isinstance(found, property)


def definer(cls: type, name: str) -> type:
    """The class from which `cls` has an attribute. It is `object` if there is none."""
    return next((base for base in cls.__mro__ if name in vars(base)), object)


@per_class
def native_base(cls: type) -> Any:
    """The nearest base that is written in C."""
    return next(base for base in cls.__mro__ if not is_written_in_python(base))


def hooks_in(cls: type) -> set[str]:
    """The pickling hooks that this very class defines."""
    if cls in copyreg.dispatch_table:
        return set(REDUCE_HOOKS)
    return {
        name
        for name in HOOKS & vars(cls).keys()
        if getattr(vars(cls)[name], "__module__", None) not in _FAITHFUL_MODULES
    }


def added_hooks(cls: type) -> set[str]:
    """The pickling hooks that Python code adds to the native base."""
    return set().union(*map(hooks_in, filter(is_written_in_python, cls.__mro__)))


def users_hooks(cls: type) -> set[str]:
    return set().union(*(hooks_in(base) for base in cls.__mro__ if not is_installed(base)))
