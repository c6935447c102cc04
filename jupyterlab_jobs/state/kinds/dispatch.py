"""Chooses how an object is taken apart."""

from __future__ import annotations

import enum
import functools
import itertools
import logging
import pathlib
import re
import sys
import types
import typing
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from jupyterlab_jobs.state.kinds import (
    arrays,
    boosting,
    caches,
    declarative,
    definitions,
    frames,
    generics,
    hooks,
    instances,
    keras,
    standard,
    summaries,
    tensors,
    texts,
)
from jupyterlab_jobs.state.kinds.classes import (
    attributes_of,
    definer,
    hooks_in,
    is_installed,
    is_written_in_python,
)
from jupyterlab_jobs.state.kinds.context import Context, Reduced
from jupyterlab_jobs.state.kinds.definitions import is_importable, lookup
from jupyterlab_jobs.state.kinds.replaced import reduce_replaced
from jupyterlab_jobs.state.table import SCALARS

Reducer = Callable[[Any, Context], Reduced | None]

_VIEWS = tuple(
    type(getattr(mapping, view)())
    for mapping in (dict[str, str](), OrderedDict[str, str]())
    for view in ("keys", "values", "items")
)
_UNNAMED_TYPES = {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}

_TF = "tensorflow.python"

# "module:name" is for classes that exist only in some versions or once a library is imported.
_REDUCERS: list[tuple[Any, Reducer]] = [
    (types.CodeType, definitions.reduce_code),
    (types.CellType, definitions.reduce_cell),
    (caches.CACHED, caches.reduce_cached_function),
    ((typing.TypeVar, typing.ParamSpec), definitions.reduce_type_variable),
    ("typing:TypeVarTuple", definitions.reduce_type_variable),
    ("typing:TypeAliasType", definitions.reduce_type_alias),
    (typing.NewType, definitions.reduce_new_type),
    (types.ModuleType, standard.reduce_module),
    (pathlib.PurePath, standard.reduce_path),
    (standard.FILE_TYPES, standard.reduce_file),
    (BaseException, standard.reduce_exception),
    (logging.Handler, standard.reduce_handler),
    (weakref.ref, standard.reduce_weak_reference),
    ((weakref.WeakKeyDictionary, weakref.WeakValueDictionary), standard.reduce_weak_mapping),
    (functools.cached_property, standard.reduce_cached_property),
    (property, standard.reduce_property),
    (memoryview, standard.reduce_memoryview),
    ((*_VIEWS, types.MappingProxyType), standard.reduce_dict_view),
    (itertools.count, standard.reduce_count),
    (re.Match, standard.reduce_match),
    ("numpy:ndarray", arrays.reduce_array),
    ("numpy:str_", texts.reduce_scalar),
    ("jax._src.array:ArrayImpl", arrays.reduce_jax_array),
    ("numpy:ufunc", arrays.reduce_ufunc),
    ("pyarrow:Array", texts.reduce_arrow),
    ("polars:Series", texts.reduce_polars),
    ("polars:DataFrame", texts.reduce_polars),
    ("lightgbm:Dataset", boosting.reduce_dataset),
    ("xgboost:DMatrix", boosting.reduce_matrix),
    ("sqlalchemy:MetaData", declarative.reduce_metadata),
    ("sqlalchemy.orm:Mapper", declarative.reduce_mapper),
    ("sqlalchemy:Table", declarative.reduce_table),
    ("torch:Tensor", tensors.reduce_tensor),
    ("torch.optim:Optimizer", tensors.reduce_optimizer),
    ("torch.nn.parallel:DistributedDataParallel", tensors.reduce_distributed),
    ("torch.jit:ScriptModule", tensors.reduce_script),
    ("torch.jit:ScriptFunction", tensors.reduce_script),
    ("torch.utils.tensorboard:SummaryWriter", summaries.reduce_summary_writer),
    ("tensorboardX:SummaryWriter", summaries.reduce_summary_writer),
    ("pandas:DataFrame", frames.reduce_sealed),
    ("pandas:Series", frames.reduce_sealed),
    ("pandas:Index", frames.reduce_sealed),
    ("pandas.api.extensions:ExtensionArray", frames.reduce_sealed),
    ("keras.src.saving.keras_saveable:KerasSaveable", keras.reduce_saveable),
    ("keras.src.utils.tracking:Tracker", keras.reduce_tracker),
    (f"{_TF}.trackable.data_structures:ListWrapper", keras.reduce_list_wrapper),
    (f"{_TF}.trackable.data_structures:_DictWrapper", keras.reduce_dict_wrapper),
    (f"{_TF}.ops.resource_variable_ops:BaseResourceVariable", keras.reduce_variable),
    (f"{_TF}.eager.def_function:Function", keras.reduce_traced_function),
    (
        f"{_TF}.distribute.distribute_lib:_DefaultDistributionStrategy",
        keras.reduce_default_strategy,
    ),
]
# Values that cannot change and whose identity means nothing. They get no number.
_VALUES = [
    *SCALARS,
    *(range, slice, pathlib.PurePath, re.Pattern, types.BuiltinFunctionType, types.MethodType),
    *("pickle:PickleBuffer", "decimal:Decimal", "fractions:Fraction", "uuid:UUID"),
    *("datetime:date", "datetime:time", "datetime:timedelta"),
    *("numpy:generic", "numpy:dtype", "torch:dtype", "torch:device"),
]
_NEEDLESS_HOOKS = (
    "patsy.",
    "statsmodels.base.data.ModelData.",
    "param.parameterized.Parameterized.",
)


def is_subclass(cls: type, of: Any) -> bool:
    """`of` may be "module:name", which never imports the module."""
    if isinstance(of, str):
        module, _, name = of.partition(":")
        of = getattr(sys.modules.get(module), name, ())
    return any(base in cls.__mro__ for base in (of if isinstance(of, tuple) else (of,)))


@functools.lru_cache(maxsize=4096)
def is_value(cls: Any) -> bool:
    can_change = cls.__dictoffset__ or instances.slot_descriptors(cls)
    if can_change and not (is_installed(cls) and is_importable(cls)):
        return False
    return any(is_subclass(cls, kind) for kind in _VALUES)


@functools.lru_cache(maxsize=4096)
def _reducer_for(cls: type) -> Reducer | None:
    if issubclass(cls, enum.Enum) and not is_importable(cls):
        return definitions.reduce_enum_member
    return next((reducer for kind, reducer in _REDUCERS if is_subclass(cls, kind)), None)


def has_own_reducer(cls: type) -> bool:
    return _reducer_for(cls) is not None


def is_frame(cls: type) -> bool:
    return is_subclass(cls, "pandas.core.generic:NDFrame")


def is_plain(cls: type) -> bool:
    """Whether an instance is nothing but its `__dict__`."""
    return not _reducer_for(cls) and instances.is_plain(cls)


def _general_reducer(cls: type) -> Reducer:
    if instances.suits_pickle(cls):
        return _reduce_plain if cls.__dictoffset__ else _leave_to_pickle
    if instances.is_direct(cls) or _has_needless_hooks(cls):
        return instances.reduce_instance
    if by_cloudpickle := _cloudpickle_reducers().get(cls):
        return lambda obj, _: by_cloudpickle(obj)
    if cls.__module__.startswith("jupyterlab_jobs.") or not is_written_in_python(cls):
        return _leave_to_pickle
    return hooks.Hooks(cls).reduce


def _has_needless_hooks(cls: type) -> bool:
    """Whether its hooks only get round classes and functions made at run time, which here travel.

    torch refuses to pickle a parametrized module, accelerate one in mixed precision, and patsy a
    formula, which statsmodels therefore evaluates again. pint moves a quantity to another registry,
    and param points every watcher at the loaded object, even those of other objects.
    """
    added = [vars(base).get(name) for base in cls.__mro__[:-1] for name in hooks_in(base)]
    if added and instances.has_known_base(cls) and all(map(_is_needless, added)):
        return True
    if is_subclass(cls, "accelerate.utils.operations:ConvertOutputsToFp32"):
        return True
    if is_subclass(cls, "torch.nn:Module"):
        return definer(cls, "__getstate__").__module__ == "torch.nn.utils.parametrize"
    return is_subclass(cls, "pint.util:SharedRegistryObject") and hasattr(cls, "_REGISTRY")


def _is_needless(hook: Any) -> bool:
    name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
    return name.startswith(_NEEDLESS_HOOKS)


def _leave_to_pickle(obj: Any, context: Context) -> None:
    return None


def _reduce_plain(obj: Any, context: Context) -> Reduced | None:
    if not context.stores:
        return None
    may_need_key = instances.hashes_by_value(type(obj)) and not SCALARS.issuperset(
        map(type, obj.__dict__.values())
    )
    if may_need_key or context.shares_attributes(obj):
        return instances.reduce_instance(obj, context)
    context.leave_unnumbered(obj.__dict__)
    return None


def reduce_specially(obj: Any, context: Context) -> Reduced | None:
    """How `obj` travels, or None if in pickle's own way."""
    cls: Any = type(obj)
    if issubclass(cls, type):
        return _reduce_class(obj, context)
    if cls is types.FunctionType:
        if is_importable(obj):
            context.note_reference(obj, obj.__module__)
            return None
        return tensors.reduce_compiled(obj) or definitions.reduce_function(obj, context)
    if cls is types.BuiltinFunctionType and (original := reduce_replaced(obj, context)):
        return original
    if cls is types.MethodType and _is_of_the_process(obj, context):
        return _method_of, (obj.__self__, obj.__name__)
    if home := _home_of(obj, context):
        context.note_reference(obj, home[0])
        return _module_global, (*home, cls.__name__)
    if cls not in context.reducers:
        context.reducers[cls] = _reducer_for(cls) or _general_reducer(cls)
    reducer: Reducer = context.reducers[cls]
    return reducer(obj, context)


def reduce_fully(obj: Any, context: Context) -> Reduced | str:
    return reduce_specially(obj, context) or obj.__reduce_ex__(5)


@functools.cache
def _cloudpickle_reducers() -> Any:
    import cloudpickle

    return cloudpickle.Pickler.dispatch_table  # It includes copyreg's, and follows it.


def _reduce_class(cls: type, context: Context) -> Reduced | None:
    if is_importable(cls):
        context.note_reference(cls, cls.__module__)
        return None
    if cls in _UNNAMED_TYPES:
        context.note_reference(cls, "types")
        return lookup, ("types", _UNNAMED_TYPES[cls])
    if cls.__module__ != "__main__" and (name := _globals_of(cls.__module__, context).get(id(cls))):
        context.note_reference(cls, cls.__module__)
        return lookup, (cls.__module__, name)
    if not is_written_in_python(cls):
        return None
    if declarative.is_model(cls):
        return declarative.reduce_model(cls, context)
    return generics.amend(cls, definitions.reduce_class(cls, context), context)


def _is_of_the_process(method: Any, context: Context) -> bool:
    """Whether it is a method of the shell or of a standard stream, whose class differs in a job."""
    owner = method.__self__
    shell = getattr(context.namespace.get("get_ipython"), "__self__", None)
    is_own = any(owner is each for each in (sys.stdout, sys.stderr, sys.stdin, shell))
    return is_own and getattr(type(owner), method.__name__, None) is method.__func__


def _method_of(owner: Any, name: str) -> Any:
    """That of its class, since an attribute of a stream may stand in for it just now."""
    return getattr(type(owner), name).__get__(owner)


def _home_of(obj: Any, context: Context) -> tuple[str, str] | None:
    """Where a library keeps `obj`. A copy of a sentinel or a shared generator would not do."""
    cls: Any = type(obj)
    if cls is object:
        modules = [name for name in sorted(sys.modules) if name not in ("__main__", "__mp_main__")]
    elif cls in context.homeless or (cls is caches.CACHED and not is_installed(obj)):
        return None
    elif (callable(obj) or cls.__module__ == "typing") and not context.is_users(cls):
        modules = [cls.__module__, _claimed_module(obj)]
    elif cls.__module__ in ("__main__", "builtins") or context.is_users(cls) or is_value(cls):
        context.homeless.add(cls)
        return None
    else:
        modules = [cls.__module__]
    for module in modules:
        if module not in ("__main__", "builtins") and (
            name := _globals_of(module, context).get(id(obj))
        ):
            return module, name
    return None


def _claimed_module(obj: Any) -> str:
    """The module of the function that a decorator object stands for."""
    if not type(obj).__dictoffset__:
        return str(getattr(obj, "__module__", ""))
    return str(attributes_of(obj).get("__module__"))


def _globals_of(module: str, context: Context) -> dict[int, str]:
    if module not in context.module_globals:
        found = sys.modules.get(module)
        is_module = issubclass(type(found), types.ModuleType)
        names = dict(object.__getattribute__(found, "__dict__")) if is_module else {}
        context.module_globals[module] = {id(value): name for name, value in names.items()}
    return context.module_globals[module]


def _module_global(module: str, name: str, class_name: str) -> Any:
    obj = lookup(module, name)
    if type(obj).__name__ != class_name:
        raise LookupError(f"{module}.{name} is not set up in this process")
    return obj
