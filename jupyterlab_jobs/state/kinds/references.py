"""Objects that are pickled as a reference to the other side's own, since a copy would not do."""

from __future__ import annotations

import gc
import sys
import types
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.introspection import attributes_of, is_installed, lookup
from jupyterlab_jobs.state.kinds.caches import CACHED_FUNCTION
from jupyterlab_jobs.state.kinds.context import ReduceContext, Reduced
from jupyterlab_jobs.state.kinds.registry import is_value

_REPLACED_BUILTINS: list[Any] = []


def reduce_global(obj: Any, context: ReduceContext) -> Reduced | None:
    """Refer to a global of a library, such as a sentinel or a shared generator, by its name."""
    cls: Any = type(obj)
    if cls is object:
        modules = [name for name in sorted(sys.modules) if name not in ("__main__", "__mp_main__")]
    elif cls in context.never_global or (cls is CACHED_FUNCTION and not is_installed(obj)):
        return None
    elif (callable(obj) or cls.__module__ == "typing") and not context.is_users(cls):
        modules = [cls.__module__, _claimed_module(obj)]
    elif cls.__module__ in ("__main__", "builtins") or context.is_users(cls) or is_value(cls):
        context.never_global.add(cls)
        return None
    else:
        modules = [cls.__module__]
    for module in modules:
        if module != "builtins" and (name := global_name(obj, module, context)):
            context.note_reference(obj, module)
            return _load_global, (module, name, cls.__name__)
    return None


def _claimed_module(obj: Any) -> str:
    """The module of the function that a decorator object stands for."""
    if not type(obj).__dictoffset__:
        return str(getattr(obj, "__module__", ""))
    return str(attributes_of(obj).get("__module__"))


def global_name(obj: Any, module: str, context: ReduceContext) -> str | None:
    """The name under which a module other than the notebook has `obj`, if any."""
    if module == "__main__":
        return None
    if module not in context.module_globals:
        found = sys.modules.get(module)
        is_module = issubclass(type(found), types.ModuleType)
        names = dict(object.__getattribute__(found, "__dict__")) if is_module else {}
        context.module_globals[module] = {id(value): name for name, value in names.items()}
    return context.module_globals[module].get(id(obj))


def _load_global(module: str, name: str, class_name: str) -> Any:
    obj = lookup(module, name)
    if type(obj).__name__ != class_name:
        raise LookupError(f"{module}.{name} is not set up in this process")
    return obj


def reduce_process_method(method: Any, context: ReduceContext) -> Reduced | None:
    """Refer to a method of the shell or a standard stream, whose class differs in a job."""
    owner = method.__self__
    shell = getattr(context.namespace.get("get_ipython"), "__self__", None)
    is_own = any(owner is each for each in (sys.stdout, sys.stderr, sys.stdin, shell))
    if is_own and getattr(type(owner), method.__name__, None) is method.__func__:
        return _bind_method, (owner, method.__name__)
    return None


def _bind_method(owner: Any, name: str) -> Any:
    """Bind the class's method, since an instance attribute may be muting the stream just now."""
    return getattr(type(owner), name).__get__(owner)


def keep_original(function: Any) -> None:
    """Keep a built-in function that a patch is about to replace, since the patch may call it."""
    if type(function) is types.BuiltinFunctionType:
        _REPLACED_BUILTINS.append(function)


def reduce_replaced_builtin(function: Any, context: ReduceContext) -> Reduced | None:
    """Refer to a built-in function that a patch has replaced, as in `real = time.sleep`."""
    module, name = function.__self__, function.__name__
    if type(module) is not types.ModuleType or vars(module).get(name, function) is function:
        return None
    context.note_reference(function, module.__name__)
    return _find_builtin, (module.__name__, name)


def _find_builtin(module_name: str, name: str) -> Any:
    module = import_module(module_name)

    def is_it(found: Any) -> bool:
        is_compiled = type(found) is types.BuiltinFunctionType
        return is_compiled and found.__self__ is module and found.__name__ == name

    found = next(filter(is_it, (getattr(module, name), *_REPLACED_BUILTINS)), None)
    return found or next(filter(is_it, gc.get_objects()))
