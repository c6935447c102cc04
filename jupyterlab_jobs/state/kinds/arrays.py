"""NumPy arrays, pickled as a layout over memory or as a list of objects, and JAX arrays."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.introspection import attributes_of, lookup
from jupyterlab_jobs.state.kinds import text_arrays
from jupyterlab_jobs.state.kinds.context import (
    READER,
    LoadContext,
    ReduceContext,
    Reduced,
    with_state,
)
from jupyterlab_jobs.state.kinds.memory import extent_of, first_element_offset, offset_in_base

_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__setstate__")


def reduce_array(array: Any, context: ReduceContext) -> Reduced | None:
    np, cls = sys.modules["numpy"], type(array)
    if cls is not np.ndarray and _pickles_itself(cls):
        return None
    plain = array if cls is np.ndarray else np.ndarray.view(array, np.ndarray)
    attributes = dict(getattr(array, "__dict__", {}))
    if isinstance(array, np.memmap):
        if by_path := _reduce_mapped(array, context):
            return by_path
        attributes.update(_mmap=None, filename=None)
    state = (array.flags.writeable, attributes)
    if plain.dtype.hasobject:
        return _reduce_object_array(array, plain, state)
    if not plain.nbytes:
        return with_state(_make_empty, (cls, plain.shape, plain.dtype, "C"), state, _set_state)
    if with_paths := text_arrays.reduce_array(array, plain, context):
        make, arguments = with_paths
        return with_state(make, arguments, state, _set_state)
    layout = (plain.shape, plain.dtype, first_element_offset(plain), plain.strides)
    arguments = (READER, context.span(array, plain), cls, layout, array.flags.owndata)
    return with_state(_make_array, arguments, state, _set_state)


def _pickles_itself(cls: type) -> bool:
    """Whether a subclass from outside NumPy has pickling hooks of its own."""
    return any(
        name in vars(base) and base.__module__.partition(".")[0] != "numpy"
        for base in cls.__mro__[:-1]
        for name in _PICKLING_METHODS
    )


def _make_array(reader: LoadContext, span: int, cls: type, layout: Any, owns_data: bool) -> Any:
    np = import_module("numpy")
    shape, dtype, first, strides = layout
    segment, offset, size = reader.span(span)
    if not segment.backings:
        if owns_data and cls is np.ndarray and size == segment.size:
            array = np.ndarray(shape, dtype, strides=strides)
            reader.fill(span, array)
            return array
        reader.fill(span, np.empty(segment.size, "u1"))
    owner, _, owned = segment.backings[0]
    is_whole = type(owner) is np.ndarray and owned == segment.size and owner.flags.forc
    buffer = owner if is_whole and owner.flags.writeable else segment.buffer()
    array = np.ndarray(shape, dtype, buffer, offset + first, strides)
    return array if cls is np.ndarray else array.view(cls)


def _make_empty(cls: type, shape: tuple[int, ...], dtype: Any, order: str) -> Any:
    np = import_module("numpy")
    array = np.empty(shape, dtype, order)
    return array if cls is np.ndarray else array.view(cls)


def _set_state(array: Any, state: tuple[bool, dict[str, Any]]) -> None:
    writeable, attributes = state
    if array.flags.writeable != writeable:
        array.flags.writeable = writeable
    if attributes:
        vars(array).update(attributes)


def _reduce_object_array(array: Any, plain: Any, state: Any) -> Reduced:
    np, base = sys.modules["numpy"], array.base
    is_view = type(array) is type(base) is np.ndarray and array.size and base.flags.forc
    if is_view and array.dtype == base.dtype == object:
        arguments = (base, offset_in_base(array), array.shape, array.strides)
        return with_state(_make_object_view, arguments, state, _set_state)
    layout = (type(array), plain.shape, plain.dtype, "F" if plain.flags.fnc else "C")
    return with_state(_make_empty, layout, (plain.ravel().tolist(), state), _fill_objects)


def _make_object_view(base: Any, start: int, shape: Any, strides: Any) -> Any:
    return import_module("numpy").ndarray(shape, object, base, start, strides)


def _fill_objects(array: Any, contents: tuple[list[Any], Any]) -> None:
    np = sys.modules["numpy"]
    elements, state = contents
    if array.dtype == object:
        values = np.fromiter(elements, object, len(elements))
    else:
        values = np.array(elements, array.dtype)
    array.flags.writeable = True
    np.ndarray.view(array, np.ndarray)[...] = values.reshape(array.shape)
    _set_state(array, state)


def _reduce_mapped(array: Any, context: ReduceContext) -> Reduced | None:
    """Pickle a mapped file as its path, unless the notebook's mapping must get the changes."""
    np = sys.modules["numpy"]
    if array._mmap is None or not array.filename or not array.size or array.mode == "c":
        return None
    if array.mode != "r" and not context.returning:
        return None
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    extent = extent_of(array)
    start = whole.offset + extent.address - extent_of(whole).address
    layout = (array.shape, array.dtype, first_element_offset(array), array.strides)
    mode = "r" if array.mode == "r" else "r+"
    return _map_file, (str(array.filename), mode, start, extent.size, layout)


def _map_file(path: str, mode: str, start: int, size: int, layout: Any) -> Any:
    np = import_module("numpy")
    shape, dtype, first, strides = layout
    mapped = np.memmap(path, "u1", mode, start, (size,))
    array = np.ndarray.__new__(np.memmap, shape, dtype, mapped, first, strides)
    vars(array).update(vars(mapped))
    return array


def update_array(array: Any, fresh: Any) -> bool:
    """Give `array` the layout and content of `fresh`, if NumPy allows that in place."""
    np = sys.modules["numpy"]
    if array.dtype != fresh.dtype and text_arrays.fits(fresh, array.dtype):
        fresh = fresh.astype(array.dtype)
    if array.nbytes != fresh.nbytes or not (array.flags.forc or array.shape == fresh.shape):
        return False
    shares_memory = extent_of(array) == extent_of(fresh)
    try:
        if array.dtype != fresh.dtype:
            array.dtype = fresh.dtype
        if array.shape != fresh.shape:
            array.shape = fresh.shape
        if not shares_memory:
            np.ndarray.view(array, np.ndarray)[...] = np.ndarray.view(fresh, np.ndarray)
    except (AttributeError, TypeError, ValueError):
        return False
    _set_state(array, (fresh.flags.writeable, getattr(fresh, "__dict__", {})))
    return bool(not shares_memory or array.strides == fresh.strides)


def reduce_ufunc(ufunc: Any, context: ReduceContext) -> Reduced | None:
    """Pickle a ufunc by name. Pickle's own search fails: a module of torch claims any name."""
    name = ufunc.__name__
    for module, holder in list(sys.modules.items()):  # In the order in which imports finished.
        if module not in ("__main__", "__mp_main__") and attributes_of(holder).get(name) is ufunc:
            # The private module that defines it may have another name in another version.
            public = module.partition("._")[0]
            home = public if attributes_of(sys.modules.get(public)).get(name) is ufunc else module
            context.note_reference(ufunc, home)
            return lookup, (home, name)
    return None


def reduce_jax_array(array: Any, context: ReduceContext) -> Reduced:
    """Keep 64 bits, which JAX would cut to 32 wherever its 64-bit mode is not yet on."""
    return _make_jax_array, array.__reduce__()


def _make_jax_array(maker: Any, arguments: tuple[Any, ...]) -> Any:
    with import_module("jax._src.config").enable_x64(True):
        return maker(*arguments)
