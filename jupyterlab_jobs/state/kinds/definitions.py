"""The notebook's functions and classes, pickled by value, with the receiver's globals."""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import gc
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from jupyterlab_jobs.state.analysis.hints import facts_about
from jupyterlab_jobs.state.introspection import all_classes
from jupyterlab_jobs.state.kinds.context import (
    READER,
    DeferredCall,
    LoadContext,
    ReduceContext,
    Reduced,
    with_state,
)

_CODE_FIELDS = [
    name
    for name in (
        *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_nlocals", "co_stacksize"),
        *("co_flags", "co_firstlineno", "co_code", "co_consts", "co_names", "co_varnames"),
        *("co_freevars", "co_cellvars", "co_name", "co_qualname", "co_linetable"),
        "co_exceptiontable",
    )
    if hasattr(types.CodeType, name)
]
_FUNCTION_FIELDS = [
    name
    for name in (
        *("__name__", "__qualname__", "__module__", "__doc__"),
        *("__defaults__", "__kwdefaults__", "__type_params__"),
    )
    if hasattr(types.FunctionType, name)
]
# Python makes these for each class, or keeps caches in them.
_MADE_WITH_CLASS = {"__dict__", "__weakref__", "__slots__", "_abc_impl", "__slotnames__"}
# A proxy defines these for its instances, but assigning one would set that of the class.
_RESERVED_BY_TYPE = ("__class__", "__dict__", "__name__")
_NEEDED_BY_METACLASS = ("__module__", "__slots__", "__orig_bases__")
_CLASS_BY_DICTIONARY: WeakValueDictionary[int, type] = WeakValueDictionary()


def reduce_code(code: types.CodeType, context: ReduceContext) -> Reduced:
    # Not marshal, whose bytes depend on reference counts.
    fields = [getattr(code, name) for name in _CODE_FIELDS]
    return _make_code, (context.source(code.co_filename), fields)


def _make_code(filename: str, fields: list[Any]) -> types.CodeType:
    template = _make_code.__code__
    return template.replace(co_filename=filename, **dict(zip(_CODE_FIELDS, fields, strict=True)))


def reduce_cell(cell: types.CellType, context: ReduceContext) -> Reduced:
    try:
        contents = [cell.cell_contents]
    except ValueError:
        contents = []
    # Lazy annotations and type parameters hold their class's real dictionary.
    if contents and type(contents[0]) is dict and (owner := _class_owning(contents[0])):
        contents = [DeferredCall(_dictionary_of, owner)]
    return with_state(_make_cell, (), contents, _fill_cell)


def _dictionary_of(cls: type) -> Any:
    """The real, writable dictionary behind `vars(cls)`."""
    return gc.get_referents(type.__getattribute__(cls, "__dict__"))[0]


def _class_owning(dictionary: dict[Any, Any]) -> type | None:
    """The class whose real dictionary this is, if any."""
    if "__module__" not in dictionary or "__doc__" not in dictionary:
        return None
    if id(dictionary) not in _CLASS_BY_DICTIONARY:
        _CLASS_BY_DICTIONARY.update((id(_dictionary_of(cls)), cls) for cls in all_classes())
    return _CLASS_BY_DICTIONARY.get(id(dictionary))


def _make_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def reduce_function(function: types.FunctionType, context: ReduceContext) -> Reduced:
    context.note_definition(function)
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    # From Python 3.14 annotations are a function, which must not be called early.
    lazy = getattr(function, "__annotate__", None)
    fields.update({"__annotate__": lazy} if lazy else {"__annotations__": function.__annotations__})
    scope, used = _scope_of(function, context)
    arguments = (function.__code__, scope, function.__closure__)
    state = (fields, dict(vars(function)), used)
    return with_state(_make_function, arguments, state, _fill_function)


def _scope_of(function: types.FunctionType, context: ReduceContext) -> tuple[Any, dict[str, Any]]:
    """The globals to give a function, and the values to add if they belong to no module."""
    scope = function.__globals__
    if scope is context.namespace:
        return scope, {}
    module = sys.modules.get(scope.get("__name__", ""))
    if module and vars(module) is scope:
        return DeferredCall(vars, module), {}
    stand_in = context.foreign_globals.setdefault(id(scope), {"__name__": scope.get("__name__")})
    reads = facts_about(function.__code__).reads
    return stand_in, {name: scope[name] for name in reads if name in scope}


def _make_function(code: types.CodeType, scope: dict[str, Any], closure: Any) -> Any:
    scope.setdefault("__builtins__", builtins)
    return types.FunctionType(code, scope, closure=closure)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    fields, attributes, used = state
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    function.__globals__.update(used)


def reduce_class(cls: type, context: ReduceContext) -> Reduced:
    context.note_definition(cls)
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if (name not in _MADE_WITH_CLASS or isinstance(value, property))
        and not (isinstance(value, types.MemberDescriptorType) and value.__objclass__ is cls)
    }
    body = {name: vars(cls)[name] for name in _NEEDED_BY_METACLASS if name in vars(cls)}
    body["__qualname__"] = cls.__qualname__
    metaclass: type = type(cls)
    builder = next(meta for meta in metaclass.__mro__ if not context.is_users(meta))
    muted = [base for base in cls.__mro__[1:] if context.is_users(base)]
    arguments = (metaclass, builder, cls.__name__, cls.__bases__, body, muted)
    # Methods go first: an instance among the attributes needs them in order to load.
    methods = {name: value for name, value in attributes.items() if _is_method(value)}
    first = DeferredCall(_set_attributes, cls, methods) if context.stores else None
    state = (first, attributes, _virtual_subclasses(cls))
    return with_state(_make_class, arguments, state, _fill_class)


def _is_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType | staticmethod | classmethod | property)


def _virtual_subclasses(cls: type) -> list[type]:
    if not isinstance(cls, abc.ABCMeta):
        return []
    registered = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return sorted(filter(None, (reference() for reference in registered)), key=repr)


def _make_class(
    metaclass: Any,
    builder: Any,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    muted: list[type],
) -> Any:
    """Make an empty class, running a library's hooks but not the user's.

    A library's metaclass or `__init_subclass__` may register it. What the user's did has been sent.
    """
    try:
        namespace = builder.__prepare__(name, bases)
        for key, value in body.items():
            namespace[key] = value
        with _without_subclass_hooks(muted):
            cls = builder.__new__(metaclass, name, bases, namespace)
        builder.__init__(cls, name, bases, namespace)
    except Exception:  # The hooks needed the class's body or its keywords.
        with _without_subclass_hooks([c for base in bases for c in base.__mro__]):
            cls = type.__new__(metaclass, name, bases, body)
        if isinstance(cls, abc.ABCMeta):
            abc._abc_init(cls)  # type: ignore[attr-defined]
    return cls


@contextlib.contextmanager
def _without_subclass_hooks(classes: list[type]) -> Iterator[None]:
    hooks = {
        cls: vars(cls)["__init_subclass__"]
        for cls in classes
        if isinstance(vars(cls).get("__init_subclass__"), classmethod)
    }
    for cls in hooks:
        _set_attributes(cls, {"__init_subclass__": classmethod(lambda _: None)})
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            _set_attributes(cls, {"__init_subclass__": hook})


def _set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if name in _RESERVED_BY_TYPE:
            _dictionary_of(cls)[name] = value
            type.__setattr__(cls, "__module__", cls.__module__)  # Lookups are cached until a write.
            continue
        try:
            type.__setattr__(cls, name, value)
        except TypeError:  # A metaclass written in C insists on its own.
            setattr(cls, name, value)


def _fill_class(cls: Any, state: tuple[None, dict[str, Any], list[type]]) -> None:
    _, attributes, virtual_subclasses = state
    _set_attributes(cls, attributes)
    for subclass in virtual_subclasses:
        cls.register(subclass)


def reduce_enum_member(member: enum.Enum, context: ReduceContext) -> Reduced:
    """Make a member of a notebook's enum without its class, which is still empty then."""
    base = member._member_type_  # type: ignore[attr-defined]
    if hasattr(base, "__getnewargs__"):
        arguments = base.__getnewargs__(member)
    else:
        arguments = () if base.__reduce__ is object.__reduce__ else base.__reduce__(member)[1]
    return _make_enum_member, (type(member), base, arguments), dict(vars(member))


def _make_enum_member(cls: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    return base.__new__(cls, *arguments)


def reduce_type_variable(variable: Any, context: ReduceContext) -> Reduced:
    options = {
        name: getattr(variable, f"__{name}__")
        for name in ("bound", "covariant", "contravariant", "infer_variance")
        if getattr(variable, f"__{name}__", None)
    }
    if hasattr(variable, "has_default") and variable.has_default():
        options["default"] = variable.__default__
    arguments = (variable.__name__, *getattr(variable, "__constraints__", ()))
    return _make_with_keywords, (type(variable), arguments, options)


def reduce_type_alias(alias: Any, context: ReduceContext) -> Reduced:
    options = {"type_params": alias.__type_params__}
    return _make_with_keywords, (type(alias), (alias.__name__, alias.__value__), options)


def reduce_new_type(new_type: Any, context: ReduceContext) -> Reduced:
    return typing.NewType, (new_type.__name__, new_type.__supertype__), dict(vars(new_type))


def _make_with_keywords(cls: type, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return cls(*arguments, **options)


def cell_filename(key: str) -> DeferredCall:
    """Something that unpickles as the file name of a stored cell."""
    return DeferredCall(_filename_for, READER, key)


def _filename_for(reader: LoadContext, key: str) -> str:
    return reader.filename_for(key)
