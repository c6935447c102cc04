"""pandas objects, which travel sealed: nothing inside has a number or shares memory.

Under copy-on-write, frames share memory until one is written to. Writing a frame's bytes back
in place would change the others too, so a changed frame is given new insides instead. The exception
is an array that something outside pandas looks into. It travels as any array, by address.
"""

from __future__ import annotations

import io
import pickle
import sys
import types
from collections.abc import Iterable
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from jupyterlab_jobs.state.kinds import frame_memory, texts
from jupyterlab_jobs.state.kinds.classes import attributes_of, is_installed
from jupyterlab_jobs.state.kinds.context import Context, Reduced
from jupyterlab_jobs.state.kinds.definitions import is_importable
from jupyterlab_jobs.state.table import SCALARS

_OUTSIDE: ContextVar[list[Any]] = ContextVar("outside")


def reduce_sealed(value: Any, context: Context) -> Reduced:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    viewed = context.viewed_arrays(value)
    pickler = _SealingPickler(file, context, buffers, set(map(id, viewed)))
    pickler.dump(value)
    added = _added_attributes(value)
    copying = frame_memory.copying_blocks(value, viewed) if context.stores else []
    return _unseal, (
        pickle.PickleBuffer(file.getbuffer()),
        buffers,
        pickler.outside,
        added,
        copying,
    )


def _added_attributes(value: Any) -> dict[str, Any]:
    """Private names are taken for those of pandas, except in the user's own subclass."""
    attributes = attributes_of(value)
    if is_installed(type(value)) or not hasattr(value, "_internal_names_set"):
        return {name: item for name, item in attributes.items() if not name.startswith("_")}
    internal = {*value._internal_names_set, "_attrs", "_cache", "_name"}
    return {name: item for name, item in attributes.items() if name not in internal}


def is_sealed(reduced: Reduced) -> bool:
    return reduced[0] is _unseal


def _unseal(
    data: Any,
    buffers: list[Any],
    outside: list[Any],
    added: dict[str, Any],
    copying: Iterable[int] = (),
) -> Any:
    token = _OUTSIDE.set(outside)
    try:
        value = pickle.loads(data, buffers=buffers)
    finally:
        _OUTSIDE.reset(token)
    if added:
        vars(value).update(added)
    frame_memory.copy_before_writing(value, copying)
    return value


class _SealingPickler(pickle.Pickler):
    """Leaves the user's own objects, such as lists in cells, to the pickler outside."""

    def __init__(
        self, file: io.BytesIO, context: Context, buffers: list[Any], viewed: set[int]
    ) -> None:
        super().__init__(file, 5, buffer_callback=buffers.append)
        self.outside: list[Any] = []
        self._context = context
        self._viewed = viewed

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            if is_importable(obj):
                return NotImplemented
            return _from_outside, (self._put_outside(obj),)
        if id(obj) in self._viewed or texts.is_arrow_with_paths(obj, self._context):
            return _from_outside, (self._put_outside(obj),)
        if type(obj) is not sys.modules["numpy"].ndarray:
            return NotImplemented
        if obj.dtype.kind in "mM":  # NumPy offers no buffer for these, and would copy them.
            return _as_dtype, (obj.view("i8"), obj.dtype)
        if obj.dtype == object and not self._is_plain(elements := obj.ravel().tolist()):
            return _object_array, (self._put_outside(elements), obj.shape)
        return NotImplemented

    def _is_plain(self, elements: list[Any]) -> bool:
        self._context.note_values(elements)
        return SCALARS.issuperset(map(type, elements)) and not self._context.has_paths(elements)

    def _put_outside(self, obj: Any) -> int:
        self.outside.append(obj)
        return len(self.outside) - 1


def _from_outside(index: int) -> Any:
    return _OUTSIDE.get()[index]


def _object_array(index: int, shape: tuple[int, ...]) -> Any:
    elements = _from_outside(index)
    return import_module("numpy").fromiter(elements, object, len(elements)).reshape(shape)


def _as_dtype(array: Any, dtype: Any) -> Any:
    return array.view(dtype)


def become(value: Any, fresh: Any) -> bool:
    pandas = sys.modules["pandas"]
    if type(value) is not type(fresh):
        return False
    frame_memory.inherit_copying(fresh, value)
    vars(value).clear()
    vars(value).update(vars(fresh))
    # This also points the frame's flags at `value`, and sets fields that are not attributes.
    if isinstance(value, pandas.DataFrame | pandas.Series):
        value.__setstate__(fresh.__getstate__())
    elif hasattr(value, "_ndarray") and hasattr(value, "__setstate__"):
        value.__setstate__(fresh.__reduce__()[2])
    return True
