"""Objects of the standard library that pickle refuses or copies unfaithfully."""

from __future__ import annotations

import ast
import functools
import gc
import io
import itertools
import logging
import os
import sys
import types
import weakref
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.introspection import attributes_of, is_installed
from jupyterlab_jobs.state.kinds import hooks, instances
from jupyterlab_jobs.state.kinds.context import (
    CannotTravelError,
    ReduceContext,
    Reduced,
    with_state,
)

OPEN_IN_THE_CELL = "Open it in the cell that uses it, in a `with` block."
FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def reduce_module(module: types.ModuleType, context: ReduceContext) -> Reduced:
    name = module.__name__
    if sys.modules.get(name) is not module:
        name = next((key for key, known in list(sys.modules.items()) if known is module), name)
    # A lazy loader stands for the module of its name, if there is one.
    is_lazy_loader = type(module) is not types.ModuleType
    if name in sys.modules and (sys.modules[name] is module or is_lazy_loader):
        context.note_reference(module, name)
        return import_module, (name,)
    attributes = {key: value for key, value in vars(module).items() if key != "__builtins__"}
    cls = types.ModuleType if is_installed(type(module)) else type(module)
    return instances.construct, (cls, (name,), True), attributes


def reduce_path(path: os.PathLike[str], context: ReduceContext) -> Reduced:
    """Pickle a path as one string, so that it can be recognised and relocated."""
    reduced = type(path), (os.fspath(path),)
    if is_installed(type(path)):
        return reduced
    return hooks.HookReducer(type(path)).amend(path, reduced, dict(attributes_of(path)), context)


def reduce_file(file: Any, context: ReduceContext) -> Reduced:
    if not file.closed:
        raise CannotTravelError("is an open file", OPEN_IN_THE_CELL)
    name, mode = getattr(file, "name", ""), getattr(file, "mode", "r")
    return _closed_file, (name, mode, getattr(file, "encoding", None))


def _closed_file(name: Any, mode: str, encoding: str | None) -> Any:
    with open(os.devnull, mode.replace("x", "w"), encoding=encoding) as file:  # noqa: PTH123
        buffered: Any = getattr(file, "buffer", file)
        getattr(buffered, "raw", buffered).name = name
    return file


def reduce_exception(error: BaseException, context: ReduceContext) -> Reduced | None:
    """Pickle an exception without calling `__init__`, which need not accept its `args`."""
    cls = type(error)
    native: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    if cls.__reduce__ is not native.__reduce__ or cls.__reduce_ex__ is not native.__reduce_ex__:
        return hooks.HookReducer(cls).reduce(error, context)
    reduced: Any = native.__reduce__(error)
    _, arguments, *rest = reduced
    state = {**(rest[0] if rest and rest[0] else {}), "__cause__": error.__cause__}
    state |= instances.slots_of(error)
    if isinstance(error, AttributeError):
        state.pop("obj", None)
    state["__suppress_context__"] = error.__suppress_context__
    return with_state(_make_exception, (cls, native, arguments), state, _fill_exception)


def _make_exception(cls: type, native: Any, arguments: tuple[Any, ...]) -> Any:
    error = native.__new__(cls, *arguments)
    native.__init__(error, *arguments)
    return error


def _fill_exception(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)


def reduce_handler(handler: logging.Handler, context: ReduceContext) -> Reduced:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):  # It opens its file again when it next writes.
        state.update(stream=None, mode="a")
    return with_state(_make_handler, (type(handler),), state, _fill_handler)


def _make_handler(cls: type[logging.Handler]) -> logging.Handler:
    handler = cls.__new__(cls)
    logging.Handler.__init__(handler)
    return handler


def _fill_handler(handler: logging.Handler, state: dict[str, Any]) -> None:
    if isinstance(handler, logging.FileHandler) and vars(handler).get("stream"):
        handler.stream.close()  # type: ignore[union-attr,unused-ignore]
    vars(handler).update(state)


def reduce_weak_reference(reference: weakref.ref[Any], context: ReduceContext) -> Reduced:
    target = reference()
    return (_dead_reference, ()) if target is None else (_weak_reference, (target,))


def _weak_reference(target: Any) -> Any:
    is_method = isinstance(target, types.MethodType)
    return weakref.WeakMethod(target) if is_method else weakref.ref(target)


def _dead_reference() -> weakref.ref[Any]:
    return weakref.ref(set())


def reduce_weak_mapping(mapping: Any, context: ReduceContext) -> Reduced:
    base: Any = next(cls for cls in type(mapping).__mro__ if cls.__module__ == "weakref")
    own = vars(base())
    added = {name: value for name, value in vars(mapping).items() if name not in own}
    state = (base, list(base.items(mapping)), added)
    return with_state(_make_weak_mapping, (type(mapping), base), state, _fill_weak_mapping)


def _make_weak_mapping(cls: type, base: Any) -> Any:
    mapping: Any = object.__new__(cls)
    base.__init__(mapping)
    return mapping


def _fill_weak_mapping(mapping: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    base, pairs, added = state
    vars(mapping).update(added)
    base.clear(mapping)
    for key, value in pairs:
        base.__setitem__(mapping, key, value)


def reduce_cached_property(
    descriptor: functools.cached_property[Any], context: ReduceContext
) -> Reduced:
    state = {name: value for name, value in vars(descriptor).items() if name != "lock"}
    return type(descriptor), (descriptor.func,), state


def reduce_property(descriptor: property, context: ReduceContext) -> Reduced:
    parts = (descriptor.fget, descriptor.fset, descriptor.fdel, descriptor.__doc__)
    return _make_property, (type(descriptor), parts), getattr(descriptor, "__dict__", None) or None


def _make_property(cls: type[property], parts: tuple[Any, ...]) -> property:
    descriptor = property.__new__(cls)
    property.__init__(descriptor, *parts)
    return descriptor


def reduce_memoryview(view: memoryview, context: ReduceContext) -> Reduced:
    owner = view.obj
    if view.c_contiguous and type(owner) is bytearray and len(owner) == view.nbytes:
        return _make_memoryview, (owner, view.format, view.shape)
    if not view.readonly:
        raise CannotTravelError(
            "is a memoryview of part of another object",
            "Keep the object itself, and make the view in the cell that uses it.",
        )
    return _make_memoryview, (view.tobytes(), view.format, view.shape)


def _make_memoryview(owner: Any, item_format: Any, shape: Any) -> Any:
    return memoryview(owner).cast(item_format, shape) if owner else memoryview(owner)


def reduce_dict_view(view: Any, context: ReduceContext) -> Reduced:
    """Pickle a view of a dictionary so that it stays a view of it."""
    (mapping,) = gc.get_referents(view)
    if isinstance(view, types.MappingProxyType):
        return types.MappingProxyType, (mapping,)
    return _call_method, (mapping, type(view).__name__.partition("_")[2])


def _call_method(obj: Any, name: str) -> Any:
    return getattr(obj, name)()


def reduce_match(match: Any, context: ReduceContext) -> Reduced:
    return _match_again, (match.re, match.string, match.pos, match.endpos, match.regs)


def _match_again(pattern: Any, text: Any, start: int, end: int, groups: Any) -> Any:
    attempts = (pattern.match(text, groups[0][0], end), pattern.fullmatch(text, start, end))
    found = itertools.chain(attempts, pattern.finditer(text, start, end))
    return next(match for match in found if match and match.regs == groups)


def reduce_count(counter: Any, context: ReduceContext) -> Reduced | None:
    """Pickle an `itertools.count` by its repr, since Python 3.14 no longer pickles one."""
    if type(counter) is not itertools.count:
        return None
    try:
        return itertools.count, ast.literal_eval(f"{repr(counter)[len('count') : -1]},)")
    except ValueError:  # It counts in something other than plain numbers.
        return None


# Nothing writes the next two any more. Pickles of format 1 call them: see `wire_names`.
def _empty_container(cls: type, base: Any) -> Any:
    return base.__new__(cls)


def _fill_container(container: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    base, content, attributes = state
    if issubclass(base, dict):
        content = [[key for key, _ in content], [value for _, value in content]]
    instances.fill(container, (content, attributes, attributes is container, {}))
