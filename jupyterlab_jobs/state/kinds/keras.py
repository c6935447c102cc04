"""Keras and TensorFlow objects.

Keras pickles a model as a saved file, which needs `get_config` and cuts the model off from its
optimizer. Here its objects travel as their attributes, and variables are assigned in place.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.kinds.context import DeferredCall, ReduceContext, Reduced, with_state

_TRACED = ("train_function", "test_function", "predict_function")
_FUNCTION_OPTIONS = ("input_signature", "_autograph", "_jit_compile", "_reduce_retracing")


def reduce_saveable(obj: Any, context: ReduceContext) -> Reduced:
    attributes = dict(vars(obj))
    attributes.update(dict.fromkeys(attributes.keys() & _TRACED))  # Keras traces them again.
    nodes = None
    if "_nodes_by_depth" in attributes:  # A functional model names its nodes after addresses.
        known = attributes.pop("_nodes")
        nodes = [
            (operation, index)
            for operation in obj._operations
            for index in range(len(operation._inbound_nodes))
            if _node_key(operation, index) in known
        ]
    return with_state(_blank, (type(obj),), (attributes, nodes), _fill_saveable)


def _node_key(operation: Any, index: int) -> Any:
    return import_module("keras.src.ops.function").make_node_key(operation, index)


def _blank(cls: type) -> Any:
    return object.__new__(cls)


def _fill_saveable(obj: Any, state: tuple[dict[str, Any], list[Any] | None]) -> None:
    attributes, nodes = state
    vars(obj).update(attributes)
    if nodes is not None:
        vars(obj)["_nodes"] = {_node_key(*node) for node in nodes}


def reduce_tracker(tracker: Any, context: ReduceContext) -> Reduced:
    """Pickle the parts that a layer's tracker knows, since it keeps only their ids."""
    attributes = {name: value for name, value in vars(tracker).items() if name != "stored_ids"}
    stored = {name: list(parts) for name, (_, parts) in tracker.config.items()}
    return with_state(_blank, (type(tracker),), (attributes, stored), _fill_tracker)


def _fill_tracker(tracker: Any, state: tuple[dict[str, Any], dict[str, list[Any]]]) -> None:
    attributes, stored = state
    vars(tracker).update(attributes)
    tracker.stored_ids = {name: set(map(id, parts)) for name, parts in stored.items()}


def reduce_list_wrapper(wrapper: Any, context: ReduceContext) -> Reduced:
    return with_state(type(wrapper), ([],), list(wrapper), _fill_list_wrapper)


def _fill_list_wrapper(wrapper: Any, items: list[Any]) -> None:
    wrapper._storage[:] = items
    wrapper._last_wrapped_list_snapshot = list(items)


def reduce_dict_wrapper(wrapper: Any, context: ReduceContext) -> Reduced:
    content = list(wrapper.__wrapped__.items())
    empty = DeferredCall(type(wrapper.__wrapped__))
    return with_state(type(wrapper), (empty,), content, _fill_dict_wrapper)


def _fill_dict_wrapper(wrapper: Any, content: list[Any]) -> None:
    wrapper.__wrapped__.clear()
    wrapper.__wrapped__.update(content)
    wrapper._self_last_wrapped_dict_snapshot = dict(content)


def reduce_variable(variable: Any, context: ReduceContext) -> Reduced:
    options = {
        "name": variable.name.rpartition(":")[0],
        "dtype": variable.dtype.name,
        "trainable": variable.trainable,
        "constraint": variable.constraint,
        "aggregation": variable.aggregation,
    }
    value = variable.numpy()
    arguments = (getattr(value, "shape", ()), options, variable._unique_id)
    return with_state(_make_variable, arguments, [value], _assign)


def _make_variable(shape: tuple[int, ...], options: dict[str, Any], unique_id: str) -> Any:
    tf = import_module("tensorflow")
    variable = tf.Variable(tf.zeros(shape, options["dtype"]), **options)
    # Optimizers find their slots by this id, so it stays, and is not given out again here.
    variable._unique_id = unique_id
    serial = unique_id.rpartition("_")[2]
    while serial.isdigit() and sys.modules["tensorflow.python.framework.ops"].uid() <= int(serial):
        pass
    return variable


def _assign(variable: Any, value: list[Any]) -> None:
    variable.assign(value[0])


def reduce_traced_function(function: Any, context: ReduceContext) -> Reduced:
    options = {name.lstrip("_"): getattr(function, name) for name in _FUNCTION_OPTIONS}
    return _trace, (function.python_function, options)


def _trace(function: Any, options: dict[str, Any]) -> Any:
    return import_module("tensorflow").function(function, **options)


def reduce_strategy(strategy: Any, context: ReduceContext) -> Reduced:
    """Refer to the default distribution strategy, of which each process has one."""
    return sys.modules["tensorflow"].distribute.get_strategy, ()
