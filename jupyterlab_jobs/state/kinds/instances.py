"""Instances that are only a built-in value with attributes and slots.

They are made from the built-in base and filled directly. Pickle would run the class's own
`__new__`, `__init__`, `__getattr__` or `__setitem__`, which were written for other uses.
"""

from __future__ import annotations

import array
import contextlib
import copyreg
import inspect
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from jupyterlab_jobs.state.introspection import (
    SCALARS,
    attributes_of,
    defining_class,
    is_installed,
    is_written_in_python,
    native_base,
    per_class,
)
from jupyterlab_jobs.state.kinds.context import ReduceContext, Reduced, with_state

REDUCE_HOOKS = frozenset({"__reduce__", "__reduce_ex__"})
CREATION_HOOKS = REDUCE_HOOKS | {"__getnewargs__", "__getnewargs_ex__"}
_HOOKS = CREATION_HOOKS | {"__getstate__", "__setstate__"}
# The hooks of named tuples, counters and data classes only work around limits of pickle.
_HARMLESS_HOOK_MODULES = ("collections", "dataclasses")

_IMMUTABLE = (tuple, frozenset, str, bytes, int, float, complex)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_COLLECTIONS = (list, set, deque, bytearray, array.array)
_MUTABLE = (object, types.SimpleNamespace, *_MAPPINGS, *_COLLECTIONS)

InstanceState = tuple[Any, dict[str, Any], bool, dict[str, Any]]
"""The content, the attributes, whether those are the `__dict__` itself, and the slots."""


def hooks_in(cls: type) -> set[str]:
    """The pickling hooks that this class itself defines."""
    if cls in copyreg.dispatch_table:
        return set(REDUCE_HOOKS)
    return {
        name
        for name in _HOOKS & vars(cls).keys()
        if getattr(vars(cls)[name], "__module__", None) not in _HARMLESS_HOOK_MODULES
    }


def added_hooks(cls: type) -> set[str]:
    """The pickling hooks that Python code adds to the native base."""
    return set().union(*map(hooks_in, filter(is_written_in_python, cls.__mro__)))


def user_hooks(cls: type) -> set[str]:
    """The pickling hooks that the user's classes among its bases define."""
    return set().union(*(hooks_in(base) for base in cls.__mro__ if not is_installed(base)))


def has_known_base(cls: type) -> bool:
    return native_base(cls) in _MUTABLE or native_base(cls) in _IMMUTABLE


def is_transparent(cls: type) -> bool:
    """Whether all that an instance holds can be read and replaced from Python."""
    return native_base(cls) in _MUTABLE


def is_filled_directly(cls: type) -> bool:
    """Whether `reduce_instance` can pickle its instances."""
    has_attributes = is_written_in_python(cls) or cls is types.SimpleNamespace
    return has_attributes and has_known_base(cls) and not added_hooks(cls)


def reduce_instance(obj: Any, context: ReduceContext) -> Reduced:
    state = state_of(obj, shared=context.shares_attributes(obj))
    is_bare = state[0] is None and not (state[1] or state[2] or state[3])
    make, arguments = reduce_blank(obj)
    if context.stores and hashes_by_value(type(obj)):
        make, arguments = _with_hash_key((make, arguments), state)
    return (make, arguments) if is_bare else with_state(make, arguments, state, fill)


def hashes_by_value(cls: type) -> bool:
    return type(cls.__hash__) is types.FunctionType


def _with_hash_key(made: Reduced, state: InstanceState) -> Reduced:
    """Set constant attributes at creation: in a cycle it may be hashed before it is filled."""
    _, attributes, _, slots = state
    constant = [{n: v for n, v in each.items() if _is_constant(v)} for each in (attributes, slots)]
    if sum(map(len, constant)) == len(attributes) + len(slots):
        return made
    return _make_with_hash_key, (*made, *constant)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return type(value) in SCALARS


def _make_with_hash_key(
    maker: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], slots: dict[str, Any]
) -> Any:
    obj = maker(*arguments)
    fill(obj, (None, attributes, False, slots))
    return obj


def reduce_blank(obj: Any) -> Reduced:
    """The function and arguments that make `obj` without attributes or mutable content."""
    cls = type(obj)
    base = native_base(cls)
    if base is frozenset:
        return _make, (cls, base, list(base.__iter__(obj)))
    if base in _IMMUTABLE:
        return _make, (cls, base, *base.__getnewargs__(obj))
    if base is deque:
        return _make_deque, (cls, base.maxlen.__get__(obj))
    if base is array.array:
        return _make, (cls, base, base.typecode.__get__(obj))
    return _make, (cls, _allocating_base(cls) if base is object else base)


@per_class
def _allocating_base(cls: type) -> type:
    """The library base whose `__new__` to run, as pickle would: it may keep a singleton."""
    for base in cls.__mro__[:-1]:
        if "__new__" in vars(base) and is_installed(base):
            with contextlib.suppress(TypeError, ValueError):
                inspect.signature(base.__new__).bind(cls)
                return base
    return object


def _make(cls: type, base: Any, *arguments: Any) -> Any:
    return base.__new__(cls, *arguments)


def _make_deque(cls: type[deque[Any]], maxlen: int | None) -> Any:
    queue = deque.__new__(cls)
    deque.__init__(queue, (), maxlen)
    return queue


def construct(cls: type, arguments: tuple[Any, ...], initialise: bool) -> Any:
    """Make an instance of the user's subclass as its library would make one of its own class."""
    bases: list[Any] = list(filter(is_installed, cls.__mro__))
    new, init = (next(b for b in bases if name in vars(b)) for name in ("__new__", "__init__"))
    obj = object.__new__(cls) if new is object else new.__new__(cls, *arguments)
    if initialise and init is not object:
        init.__init__(obj, *arguments)
    return obj


def state_of(obj: Any, *, shared: bool = False) -> InstanceState:
    attributes = attributes_of(obj)
    attributes = attributes if shared else copy_attributes(attributes)
    return content_of(obj), attributes, shared, slots_of(obj)


def fill(obj: Any, state: InstanceState) -> None:
    """Replace the content, the attributes and the slots of `obj`."""
    content, attributes, shared, slots = state
    if shared:
        adopt_attributes(obj, attributes)
    elif (own := attributes_of(obj)) is not obj:
        dict.clear(own)
        dict.update(own, attributes)
    set_content(obj, content)
    set_slots(obj, slots)


def copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes.copy() if type(attributes) is dict else dict(dict.items(attributes))


def adopt_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    """Make this very dictionary the object's `__dict__`."""
    if attributes_of(obj) is not attributes:
        try:
            object.__setattr__(obj, "__dict__", attributes)
        except AttributeError:  # A SimpleNamespace allows it only from C.
            import ctypes

            ctypes.pythonapi.PyObject_GenericSetDict(
                *map(ctypes.py_object, (obj, attributes)), None
            )


def content_of(obj: Any) -> Any:
    """The items of a container, or the keys and values of a mapping. None for anything else."""
    base = native_base(type(obj))
    if base in _MAPPINGS:
        return list(base.keys(obj)), list(base.values(obj))
    if base in (bytearray, array.array):
        return memoryview(obj).tobytes()
    return list(base.__iter__(obj)) if base in _COLLECTIONS else None


def set_content(obj: Any, content: Any) -> None:
    if content is None:
        return
    base = native_base(type(obj))
    if base is bytearray:  # Not by clearing it, which a view of it forbids.
        base.__setitem__(obj, slice(None), content)
    elif base is array.array:
        base.__setitem__(obj, slice(None), base(base.typecode.__get__(obj), content))
    elif base in _COLLECTIONS:
        base.clear(obj)
        (base.update if base is set else base.extend)(obj, content)
    else:
        base.clear(obj)
        for key, value in zip(*content, strict=True):
            base.__setitem__(obj, key, value)


@per_class
def slot_descriptors(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base is defaultdict or is_written_in_python(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and member.__objclass__ is base
    }


def slots_of(obj: Any) -> dict[str, Any]:
    found = {}
    for name, member in slot_descriptors(type(obj)).items():
        with contextlib.suppress(AttributeError):
            found[name] = member.__get__(obj)
    return found


def set_slots(obj: Any, slots: dict[str, Any]) -> None:
    """Set these slots, and empty all others."""
    for name, member in slot_descriptors(type(obj)).items():
        if name in slots:
            member.__set__(obj, slots[name])
        else:
            with contextlib.suppress(AttributeError):
                member.__delete__(obj)


def set_class(obj: Any, cls: type) -> None:
    """Assign `__class__` without running a `__setattr__`."""
    if type(obj) is not cls:
        vars(object)["__class__"].__set__(obj, cls)


def is_only_attributes(cls: type) -> bool:
    """Whether an instance is nothing but its `__dict__`, and `vars` gives that."""
    return (
        bool(cls.__dictoffset__)
        and native_base(cls) is object
        and is_filled_directly(cls)
        and not slot_descriptors(cls)
        and defining_class(cls, "__getattribute__") is object
        and type(vars(defining_class(cls, "__dict__")).get("__dict__"))
        is types.GetSetDescriptorType
    )


def suits_pickle(cls: type) -> bool:
    """Whether pickle's own, quicker way loses nothing and runs none of the user's code."""
    base = native_base(cls)
    watched = ["__getattr__", "__class__"]
    if not is_filled_directly(cls) or defining_class(cls, "__getattribute__") is not base:
        return False
    if cls.__dictoffset__:
        is_simple = is_only_attributes(cls) and defining_class(cls, "__new__") is object
    elif base is tuple:
        is_named = str(cls.__new__.__module__).startswith("namedtuple_")
        is_simple = is_named and defining_class(cls, "__iter__") is tuple
    else:
        watched += ["__new__", "__setattr__"]
        slots = slot_descriptors(cls).items()
        is_simple = (
            base is object
            and not hashes_by_value(cls)
            and all(vars(defining_class(cls, n))[n] is slot for n, slot in slots)
        )
    return is_simple and all(defining_class(cls, name) is object for name in watched)
