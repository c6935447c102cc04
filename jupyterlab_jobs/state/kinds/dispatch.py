"""Chooses how an object is pickled: by name, by a reducer of `registry`, or by its hooks."""

from __future__ import annotations

import functools
import types
from typing import Any

from jupyterlab_jobs.state import wire_names
from jupyterlab_jobs.state.introspection import SCALARS, is_importable, is_written_in_python, lookup
from jupyterlab_jobs.state.kinds import definitions, hooks, instances, models, tensors
from jupyterlab_jobs.state.kinds.context import ReduceContext, Reduced
from jupyterlab_jobs.state.kinds.references import (
    global_name,
    reduce_global,
    reduce_process_method,
    reduce_replaced_builtin,
)
from jupyterlab_jobs.state.kinds.registry import Reducer, has_ignored_hooks, registered_reducer

_UNNAMED_TYPES = {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}


def _general_reducer(cls: type) -> Reducer:
    """The reducer for a class that `registry` does not list."""
    if instances.suits_pickle(cls):
        return _reduce_plain if cls.__dictoffset__ else _leave_to_pickle
    if instances.is_filled_directly(cls) or has_ignored_hooks(cls):
        return instances.reduce_instance
    if by_cloudpickle := _cloudpickle_reducers().get(cls):
        return lambda obj, _: by_cloudpickle(obj)
    if cls.__module__.startswith("jupyterlab_jobs.") or not is_written_in_python(cls):
        return _leave_to_pickle
    return hooks.HookReducer(cls).reduce


def _leave_to_pickle(obj: Any, context: ReduceContext) -> None:
    return None


def _reduce_plain(obj: Any, context: ReduceContext) -> Reduced | None:
    """Leave a plain instance to pickle, unless its hash or a shared `__dict__` needs more."""
    if not context.stores:
        return None
    may_need_key = instances.hashes_by_value(type(obj)) and not SCALARS.issuperset(
        map(type, obj.__dict__.values())
    )
    if may_need_key or context.shares_attributes(obj):
        return instances.reduce_instance(obj, context)
    context.leave_unnumbered(obj.__dict__)
    return None


def reduce_object(obj: Any, context: ReduceContext) -> Reduced | None:
    """The reduction of `obj`, or None if pickle's own is right."""
    cls: Any = type(obj)
    if issubclass(cls, type):
        return _reduce_class(obj, context)
    if cls is types.FunctionType:
        if is_importable(obj):
            context.note_reference(obj, obj.__module__)
            return wire_names.reduce_name(obj)
        return tensors.reduce_compiled(obj) or definitions.reduce_function(obj, context)
    if cls is types.BuiltinFunctionType and (original := reduce_replaced_builtin(obj, context)):
        return original
    if cls is types.MethodType and (method := reduce_process_method(obj, context)):
        return method
    if by_name := reduce_global(obj, context):
        return by_name
    if cls not in context.reducers:
        context.reducers[cls] = registered_reducer(cls) or _general_reducer(cls)
    reducer: Reducer = context.reducers[cls]
    return reducer(obj, context)


def reduce_or_default(obj: Any, context: ReduceContext) -> Reduced | str:
    return reduce_object(obj, context) or obj.__reduce_ex__(5)


@functools.cache
def _cloudpickle_reducers() -> Any:
    import cloudpickle

    return cloudpickle.Pickler.dispatch_table  # A live view that includes copyreg's.


def _reduce_class(cls: type, context: ReduceContext) -> Reduced | None:
    """Refer to a class by name if some module has it, and else pickle its definition."""
    if is_importable(cls):
        context.note_reference(cls, cls.__module__)
        return wire_names.reduce_name(cls)
    if cls in _UNNAMED_TYPES:
        context.note_reference(cls, "types")
        return lookup, ("types", _UNNAMED_TYPES[cls])
    if name := global_name(cls, cls.__module__, context):
        context.note_reference(cls, cls.__module__)
        return lookup, (cls.__module__, name)
    if not is_written_in_python(cls):
        return None
    if models.is_model(cls):
        return models.reduce_model(cls, context)
    return models.amend_generic_model(cls, definitions.reduce_class(cls, context), context)
