"""Classes that SQLAlchemy and pydantic keep in registries of their own.

A SQLAlchemy model is tied into registries and event tables all over the library, so it is made
again by running its `class` statement. A generic pydantic model such as `Page[int]` must be the
same class as the other side's, or their instances would never be equal.
"""

from __future__ import annotations
import __future__

import ast
import sys
import types
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from jupyterlab_jobs.state.introspection import SCALARS, all_classes
from jupyterlab_jobs.state.kinds.context import (
    CannotTravelError,
    ReduceContext,
    Reduced,
    temporarily_bound,
    with_state,
)

_FILENAME = "<model>"
_SOURCES: WeakKeyDictionary[type, str] = WeakKeyDictionary()

_GENERIC_METADATA = "__pydantic_generic_metadata__"
_GENERIC_CACHE = "pydantic._internal._generics"


def is_model(cls: type) -> bool:
    """Whether it is a SQLAlchemy declarative base, or derives from one."""
    return "sqlalchemy.orm" in sys.modules and any("_sa_registry" in vars(b) for b in cls.__mro__)


def reduce_model(cls: Any, context: ReduceContext) -> Reduced:
    # The models of one base name one another in strings, and are created together.
    family = _models_and_tables(cls) if "_sa_registry" in vars(cls) else []
    if cls.__module__.startswith("sqlalchemy."):  # Made by declarative_base().
        options = (cls.__name__, cls.__bases__[0], *_metadata_options(cls.metadata))
        return with_state(_make_base, options, (family, _class_data(cls, set())), _fill_model)
    source, namespace = _statement_of(cls, context), context.namespace
    is_lazy = _has_lazy_annotations(cls)
    code = _compile_statement(source, is_lazy=is_lazy)
    context.note_definition(types.FunctionType(code, namespace, cls.__name__))
    names = sorted(_names_read_at_definition(source) - {cls.__name__})
    read = {name: namespace[name] for name in names if name in namespace}
    arguments = (source, is_lazy, cls.__bases__, namespace, read)
    state = (family, _class_data(cls, _defined_in(ast.parse(source).body[0])))
    return with_state(_run_class_statement, arguments, state, _fill_model)


def _models_and_tables(base: Any) -> list[Any]:
    """All that belongs to a declarative base, in the order of definition."""
    models = [mapper.class_ for mapper in base._sa_registry.mappers]
    tables = base.metadata.tables.values()
    order = {id(table): position for position, table in enumerate(tables)}
    models.sort(key=lambda cls: (order.get(id(cls.__table__), -1), cls.__name__))
    mapped = {id(cls.__table__) for cls in models}
    return [*(table for table in tables if id(table) not in mapped), *models]


def _class_data(cls: Any, defined: set[str]) -> dict[str, Any]:
    """A model's plain attributes, and any others that its statement has not `defined`."""
    orm, data = sys.modules["sqlalchemy.orm"], {}
    inherited = {n for b in cls.__mro__[1:] for n in (*vars(b), *getattr(b, "__annotations__", ()))}
    for name, value in vars(cls).items():
        if name.startswith(("__", "_sa_", "_abc_")) or name in ("registry", "metadata"):
            continue
        if not isinstance(value, orm.QueryableAttribute):
            if name not in defined or type(value) in (*SCALARS, list, dict, set):
                data[name] = value
        elif name not in defined | inherited and not _is_implied(cls, name, defined):
            raise CannotTravelError(
                f"is a SQLAlchemy model that was given `{name}` after its `class` statement",
                f"Define `{name}` in that statement, or keep the models in a module.",
            )
    return data


def _is_implied(cls: Any, name: str, defined: set[str]) -> bool:
    """Whether a mapped attribute comes from a given table, or from another model's `backref`."""
    reverse = getattr(cls.__mapper__._props.get(name), "_reverse_property", ())
    return any(each.backref for each in reverse) or ("__table__" in defined and not reverse)


def _fill_model(cls: type, state: tuple[list[Any], dict[str, Any]]) -> None:
    """Set a model's attributes. The other models are in the state only so that they load."""
    for name, value in state[1].items():
        type.__setattr__(cls, name, value)


def _metadata_options(metadata: Any) -> tuple[Any, ...]:
    return metadata.schema, dict(metadata.naming_convention)


def _make_base(name: str, parent: type, schema: Any, convention: dict[str, Any]) -> Any:
    import sqlalchemy.orm

    metadata = sqlalchemy.MetaData(schema, naming_convention=convention)
    return sqlalchemy.orm.declarative_base(metadata=metadata, cls=parent, name=name)


def _statement_of(cls: type, context: ReduceContext) -> str:
    """The source of the latest `class` statement that fits the class.

    The very latest may not: running one again often fails, and leaves the old class.
    """
    if cls not in _SOURCES:
        cells = reversed(context.namespace.get("_ih", ()))
        for statement in (each for cell in cells for each in _class_statements(cell, cls.__name__)):
            names = {name for name in _defined_in(statement) if not name.startswith("__")}
            if names <= {*dir(cls), *getattr(cls, "__annotations__", ())}:
                _SOURCES[cls] = ast.unparse(statement)
                break
    if cls not in _SOURCES or cls.__qualname__ != cls.__name__:
        raise CannotTravelError(
            "is a SQLAlchemy model that no `class` statement at the top of a cell defines",
            "Define it so, or in a module.",
        )
    return _SOURCES[cls]


def _class_statements(cell: str, name: str) -> Iterator[ast.ClassDef]:
    try:
        nodes = list(ast.walk(ast.parse(cell))) if name in cell else []
    except SyntaxError:
        return
    yield from (n for n in reversed(nodes) if isinstance(n, ast.ClassDef) and n.name == name)


def _defined_in(statement: Any) -> set[str]:
    """The names that the body of a `class` statement binds."""
    targets = [
        target
        for node in statement.body
        for target in getattr(node, "targets", [getattr(node, "target", node)])
    ]
    return {getattr(target, "id", getattr(target, "name", "")) for target in targets} - {""}


def _names_read_at_definition(source: str) -> set[str]:
    """The names that a statement reads as it runs, and not in its functions."""
    pending: list[ast.AST] = [ast.parse(source)]
    for node in pending:
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        body = getattr(node, "body", None) if is_function else None
        later = body if isinstance(body, list) else [body]
        pending += [child for child in ast.iter_child_nodes(node) if child not in later]
    # An annotation may name a model that is defined later.
    annotations = [getattr(node, "annotation", None) for node in pending]
    named = {id(node) for each in filter(None, annotations) for node in ast.walk(each)}
    return {
        node.id
        for node in pending
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        if id(node) not in named or not _is_model_named(node.id)
    }


def _is_model_named(name: str) -> bool:
    value = vars(sys.modules["__main__"]).get(name)
    return isinstance(value, type) and is_model(value)


def _has_lazy_annotations(cls: type) -> bool:
    """Whether it was defined under `from __future__ import annotations`."""
    annotations = vars(cls).get("__annotations__") or {}
    return bool(annotations) and all(type(each) is str for each in annotations.values())


def _compile_statement(source: str, *, is_lazy: bool) -> types.CodeType:
    flags = __future__.annotations.compiler_flag if is_lazy else 0
    code: types.CodeType = compile(source, _FILENAME, "exec", flags, dont_inherit=True)
    return code


def _run_class_statement(
    source: str,
    is_lazy: bool,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    read: dict[str, Any],
) -> Any:
    # Its base may have brought it along already.
    parent: Any = next((base for base in bases if is_model(base)), None)
    for sibling in parent.__subclasses__() if parent else ():
        if _SOURCES.get(sibling) == source:
            return sibling
    made: dict[str, Any] = {}
    with temporarily_bound(namespace, read):
        exec(_compile_statement(source, is_lazy=is_lazy), namespace, made)
    (cls,) = made.values()
    _SOURCES[cls] = source
    return cls


def _base_owning(metadata: Any) -> Any:
    """The declarative base that has this MetaData, if any."""
    classes: Any = all_classes() if "sqlalchemy.orm" in sys.modules else ()
    bases = (cls for cls in classes if "_sa_registry" in vars(cls))
    return next((base for base in bases if base.metadata is metadata), None)


def reduce_metadata(metadata: Any, context: ReduceContext) -> Reduced | None:
    base = _base_owning(metadata)
    return (getattr, (base, "metadata")) if base else None


def reduce_table(table: Any, context: ReduceContext) -> Reduced | None:
    """Refer to a table of a declarative base through that base."""
    base = _base_owning(table.metadata)
    if not base:
        return None
    models = [
        m.class_ for m in base._sa_registry.mappers if m.local_table is table and not m.single
    ]
    if models:
        return getattr, (models[0], "__table__")
    alone = table.to_metadata(type(table.metadata)(), schema=table.schema)
    return _add_table, (base, table.key, alone)


def _add_table(base: Any, key: str, alone: Any) -> Any:
    known = base.metadata.tables.get(key)
    return alone.to_metadata(base.metadata) if known is None else known


def reduce_mapper(mapper: Any, context: ReduceContext) -> Reduced:
    """Refuse: a pickled `select(Model)` loses its model, and would give bare columns."""
    raise CannotTravelError(
        "ties a SQLAlchemy statement to a model",
        "Build the statement in the cell that uses it, or in a function that the cell calls.",
    )


def amend_generic_model(cls: type, reduced: Reduced, context: ReduceContext) -> Reduced:
    """Make the reduction of a generic pydantic model use pydantic's cache of them.

    Subscripting the origin again would be simpler, but fails inside a cycle.
    """
    metadata = vars(cls).get(_GENERIC_METADATA)
    if not (context.stores and metadata and metadata["origin"]):
        return reduced
    maker, arguments, (_, *state), _, _, setter = reduced
    arguments = (metadata["origin"], metadata["args"], maker, arguments)
    whole = (setter, (None, *state))
    return with_state(_find_or_make_generic_model, arguments, whole, _fill_generic_model)


def _find_or_make_generic_model(
    origin: Any, parameters: tuple[Any, ...], maker: Any, arguments: Any
) -> Any:
    cache = sys.modules[_GENERIC_CACHE]
    if known := cache.get_cached_generic_type_early(origin, parameters):
        return known
    cls = maker(*arguments)
    type.__setattr__(cls, _GENERIC_METADATA, None)
    cache.set_cached_generic_type(origin, parameters, cls, origin, parameters)
    return cls


def _fill_generic_model(cls: type, whole: tuple[Any, Any]) -> None:
    setter, state = whole
    if vars(cls)[_GENERIC_METADATA] is None:
        setter(cls, state)
