"""Arrays of strings in NumPy, Arrow and polars.

One that holds paths is pickled as a list, so that each path can be relocated.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.kinds.context import ReduceContext, Reduced, with_state
from jupyterlab_jobs.state.kinds.memory import offset_in_base

_SAMPLE_SIZE = 20_000


def holds_text(dtype: Any) -> bool:
    """Whether a NumPy dtype is a string of fixed width, or has a field that is."""
    if dtype is None:
        return False
    return any(dtype[name].kind in "US" for name in dtype.names or ()) or dtype.kind in "US"


def reduce_scalar(text: Any, context: ReduceContext) -> Reduced:
    return type(text), (str(text),)


def reduce_array(array: Any, plain: Any, context: ReduceContext) -> Reduced | None:
    """The function and arguments that make a NumPy array of text, or None if it has no paths."""
    if not (holds_text(plain.dtype) and context.path_prefix):
        return None
    np, base = sys.modules["numpy"], array.base
    is_view = type(array) is type(base) is np.ndarray and base.flags.forc
    if is_view and array.dtype == base.dtype and _has_paths(base, context):
        steps = [each // array.itemsize for each in (offset_in_base(array), *array.strides)]
        return _make_view, (base, array.shape, steps)
    if not _has_paths(plain, context):
        return None
    columns = [(name, _column_to_list(column)) for name, column in _columns(plain)]
    return _make_array, (type(array), plain.shape, "F" if plain.flags.fnc else "C", columns)


def _columns(array: Any) -> Iterator[tuple[str | None, Any]]:
    return ((name, array[name] if name else array) for name in array.dtype.names or [None])


def _has_paths(array: Any, context: ReduceContext) -> bool:
    starts_with = import_module("numpy").char.startswith
    for _, column in _columns(array):
        if column.dtype.kind in "US":
            if is_unicode := column.dtype.kind == "U":
                context.note_values(column.flat[:_SAMPLE_SIZE].tolist())
            prefix = context.path_prefix
            if starts_with(column, prefix if is_unicode else os.fsencode(prefix)).any():
                return True
    return False


def _column_to_list(column: Any) -> Any:
    """A column of text as its dtype's kind, its unused width, and its strings."""
    if column.dtype.kind not in "US":
        return column.copy()
    strings = column.ravel().tolist()
    width = column.itemsize // (4 if column.dtype.kind == "U" else 1)
    return column.dtype.kind, width - max(map(len, strings)), list(map(os.fsdecode, strings))


def _column_from_list(column: Any, shape: tuple[int, ...]) -> Any:
    if type(column) is not tuple:
        return column
    kind, spare, strings = column
    strings = strings if kind == "U" else list(map(os.fsencode, strings))
    width = max(map(len, strings)) + spare
    return import_module("numpy").array(strings, f"{kind}{width}").reshape(shape)


def _make_array(cls: type, shape: tuple[int, ...], order: str, columns: list[Any]) -> Any:
    np = import_module("numpy")
    made = {name: _column_from_list(column, shape) for name, column in columns}
    if None in made:
        array = made[None].copy(order)
    else:
        fields = [(name, each.dtype, each.shape[len(shape) :]) for name, each in made.items()]
        array = np.empty(shape, fields, order)
        for name, column in made.items():
            array[name] = column
    return array if cls is np.ndarray else array.view(cls)


def _make_view(base: Any, shape: tuple[int, ...], steps: list[int]) -> Any:
    start, *strides = (each * base.itemsize for each in steps)
    return import_module("numpy").ndarray(shape, base.dtype, base, start, strides)


def fits(array: Any, dtype: Any) -> bool:
    """Whether an array of text loses nothing in a dtype that differs only in width."""
    kinds = [
        [(name, (d[name] if name else d).kind) for name in d.names or [None]]
        for d in (array.dtype, dtype)
    ]
    return holds_text(dtype) and kinds[0] == kinds[1] and bool((array.astype(dtype) == array).all())


def is_arrow_with_paths(obj: Any, context: ReduceContext) -> bool:
    arrow = sys.modules.get("pyarrow")
    if not (context.path_prefix and arrow and isinstance(obj, arrow.Array)):
        return False
    if "string" not in str(obj.type):
        return False
    if isinstance(obj, arrow.DictionaryArray):
        return is_arrow_with_paths(obj.dictionary, context)
    if isinstance(obj, arrow.StructArray):
        return any(is_arrow_with_paths(field, context) for field in obj.flatten())
    if hasattr(obj, "values"):  # Some kind of list.
        return is_arrow_with_paths(obj.values, context)
    if not str(obj.type).replace("large_", "").startswith("string"):
        return False
    context.note_values(obj[:_SAMPLE_SIZE].to_pylist())
    compute = import_module("pyarrow.compute")
    strings = obj.cast(arrow.large_string()) if "view" in str(obj.type) else obj
    return bool(compute.any(compute.starts_with(strings, context.path_prefix)).as_py())


def reduce_arrow(array: Any, context: ReduceContext) -> Reduced | None:
    if not is_arrow_with_paths(array, context):
        return None
    if isinstance(array, sys.modules["pyarrow"].DictionaryArray):
        return _make_dictionary, (array.indices, array.dictionary, array.type.ordered)
    return _make_arrow, (array.to_pylist(), array.type)


def _make_arrow(values: list[Any], kind: Any) -> Any:
    return import_module("pyarrow").array(values, kind)


def _make_dictionary(indices: Any, dictionary: Any, ordered: bool) -> Any:
    arrow = import_module("pyarrow")
    return arrow.DictionaryArray.from_arrays(indices, dictionary, ordered=ordered)


def reduce_polars(value: Any, context: ReduceContext) -> Reduced | None:
    """Pickle it in its own format, followed by the columns that have paths."""
    if not context.path_prefix:
        return None
    polars = sys.modules["polars"]
    frame = value.to_frame() if isinstance(value, polars.Series) else value
    moved = {}
    for column in frame.get_columns():
        if column.dtype == polars.String:
            context.note_values(column.head(_SAMPLE_SIZE).to_list())
            if column.str.starts_with(context.path_prefix).any():
                moved[column.name] = column.to_list()
    if not moved:
        return None
    return with_state(object.__new__, (type(value),), (value.__getstate__(), moved), _fill_polars)


def _fill_polars(value: Any, state: tuple[Any, dict[str, list[Any]]]) -> None:
    polars, (saved, moved) = sys.modules["polars"], state
    value.__setstate__(saved)
    columns = [polars.Series(name, strings, polars.String) for name, strings in moved.items()]
    fresh = columns[0] if isinstance(value, polars.Series) else value.with_columns(columns)
    vars(value).update(vars(fresh))
