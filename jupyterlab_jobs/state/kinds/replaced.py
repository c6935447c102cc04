"""Compiled functions whose place in their module a patch has taken, as `real = time.sleep` is."""

from __future__ import annotations

import gc
import types
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.kinds.context import Context, Reduced

_KEPT: list[Any] = []


def keep_original(function: Any) -> None:
    """Call it before a patch from the other side replaces `function`, which the patch may call."""
    if type(function) is types.BuiltinFunctionType:
        _KEPT.append(function)


def reduce_replaced(function: Any, context: Context) -> Reduced | None:
    module, name = function.__self__, function.__name__
    if type(module) is not types.ModuleType or vars(module).get(name, function) is function:
        return None
    context.note_reference(function, module.__name__)
    return _original, (module.__name__, name)


def _original(module_name: str, name: str) -> Any:
    module = import_module(module_name)

    def is_it(found: Any) -> bool:
        is_compiled = type(found) is types.BuiltinFunctionType
        return is_compiled and found.__self__ is module and found.__name__ == name

    found = next(filter(is_it, (getattr(module, name), *_KEPT)), None)
    return found or next(filter(is_it, gc.get_objects()))
