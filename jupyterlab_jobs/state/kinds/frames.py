"""pandas objects, each of which is a pickle of its own: nothing inside it has a number.

Under copy-on-write, frames share memory until one is written to. Writing a frame's bytes back in
place would change the others too, so a changed frame is given new blocks instead.

The exception is a viewed array: one that something outside pandas uses too, such as `df.values` or
the array that a frame was made around. It is pickled as any array, by address. pandas does not
track such views, so they are found as references that its own objects do not account for.
"""

from __future__ import annotations

import io
import pickle
import sys
import types
import weakref
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from importlib import import_module
from itertools import product, starmap
from typing import Any

from jupyterlab_jobs.state import wire_names
from jupyterlab_jobs.state.introspection import (
    SCALARS,
    SOLE_REFCOUNT,
    attributes_of,
    is_importable,
    is_installed,
)
from jupyterlab_jobs.state.kinds import text_arrays
from jupyterlab_jobs.state.kinds.context import ReduceContext, Reduced

_EXTERNAL: ContextVar[list[Any]] = ContextVar("external")


def reduce_pandas(value: Any, context: ReduceContext) -> Reduced:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    viewed = context.viewed_arrays(value)
    pickler = _InnerPickler(file, context, buffers, set(map(id, viewed)))
    pickler.dump(value)
    added = _added_attributes(value)
    copy_on_write = _copy_on_write_blocks(value, viewed) if context.stores else []
    data = pickle.PickleBuffer(file.getbuffer())
    return _load_pandas, (data, buffers, pickler.external, added, copy_on_write)


def _added_attributes(value: Any) -> dict[str, Any]:
    """The attributes that the user added. Private ones count only in the user's subclass."""
    attributes = attributes_of(value)
    if is_installed(type(value)) or not hasattr(value, "_internal_names_set"):
        return {name: item for name, item in attributes.items() if not name.startswith("_")}
    internal = {*value._internal_names_set, "_attrs", "_cache", "_name"}
    return {name: item for name, item in attributes.items() if name not in internal}


def is_pandas_reduction(reduced: Reduced) -> bool:
    return reduced[0] is _load_pandas


def _load_pandas(
    data: Any,
    buffers: list[Any],
    external: list[Any],
    added: dict[str, Any],
    copy_on_write: Iterable[int] = (),
) -> Any:
    token = _EXTERNAL.set(external)
    try:
        value = wire_names.loads(data, buffers)
    finally:
        _EXTERNAL.reset(token)
    if added:
        vars(value).update(added)
    _mark_copy_on_write(value, copy_on_write)
    return value


class _InnerPickler(pickle.Pickler):
    """Pickles a pandas object, but leaves the user's objects in it to the outer pickler."""

    def __init__(
        self, file: io.BytesIO, context: ReduceContext, buffers: list[Any], viewed: set[int]
    ) -> None:
        super().__init__(file, 5, buffer_callback=buffers.append)
        self.external: list[Any] = []
        self._context = context
        self._viewed = viewed

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            if is_importable(obj):
                return wire_names.reduce_name(obj) or NotImplemented
            return _external_object, (self._externalize(obj),)
        if id(obj) in self._viewed or text_arrays.is_arrow_with_paths(obj, self._context):
            return _external_object, (self._externalize(obj),)
        if type(obj) is not sys.modules["numpy"].ndarray:
            return NotImplemented
        if obj.dtype.kind in "mM":  # NumPy offers no buffer for these, and would copy them.
            return _as_dtype, (obj.view("i8"), obj.dtype)
        if obj.dtype == object and not self._is_plain(elements := obj.ravel().tolist()):
            return _object_array, (self._externalize(elements), obj.shape)
        return NotImplemented

    def _is_plain(self, elements: list[Any]) -> bool:
        self._context.note_values(elements)
        return SCALARS.issuperset(map(type, elements)) and not self._context.has_paths(elements)

    def _externalize(self, obj: Any) -> int:
        self.external.append(obj)
        return len(self.external) - 1


def _external_object(index: int) -> Any:
    return _EXTERNAL.get()[index]


def _object_array(index: int, shape: tuple[int, ...]) -> Any:
    elements = _external_object(index)
    return import_module("numpy").fromiter(elements, object, len(elements)).reshape(shape)


def _as_dtype(array: Any, dtype: Any) -> Any:
    return array.view(dtype)


def update_pandas(value: Any, fresh: Any) -> bool:
    """Give `value` the blocks and attributes of `fresh`."""
    pandas = sys.modules["pandas"]
    if type(value) is not type(fresh):
        return False
    _inherit_copy_on_write(fresh, value)
    vars(value).clear()
    vars(value).update(vars(fresh))
    # This also points the frame's flags at `value`, and sets fields that are not attributes.
    if isinstance(value, pandas.DataFrame | pandas.Series):
        value.__setstate__(fresh.__getstate__())
    elif hasattr(value, "_ndarray") and hasattr(value, "__setstate__"):
        value.__setstate__(fresh.__reduce__()[2])
    return True


def arrays_in(value: Any) -> list[Any]:
    """The NumPy arrays that hold its data. pandas has no public way to them that never copies."""
    return [array for part in _values_of(value) for array in _arrays_of(part)]


def viewed_arrays(value: Any, answers: dict[int, bool]) -> list[Any]:
    """Its viewed arrays. `answers` caches each answer, since pickling adds references."""
    for key, is_viewed in _find_viewed_memory(value).items():
        answers.setdefault(key, is_viewed)
    return [array for array in arrays_in(value) if answers[id(_root(array))]]


def _copy_on_write_blocks(value: Any, arrays: list[Any]) -> list[int]:
    """The blocks over these arrays that pandas would copy before writing, by position."""
    wanted = set(map(id, arrays))
    return [
        position
        for position, block in enumerate(_blocks_of(value) if arrays and _copies_on_write() else ())
        if block.refs.has_reference() and not wanted.isdisjoint(map(id, _arrays_of(block.values)))
    ]


def sharing_of(frame: Any) -> tuple[set[int], set[int]]:
    """The ids of its viewed arrays, and of those among them that a lazy copy uses too."""
    viewed = viewed_arrays(frame, {})
    blocks = [frame._mgr.blocks[position] for position in _copy_on_write_blocks(frame, viewed)]
    return set(map(id, viewed)), {id(a) for block in blocks for a in _arrays_of(block.values)}


def _mark_copy_on_write(value: Any, positions: Iterable[int]) -> None:
    """Make pandas copy these blocks before writing: the other side may share them."""
    for position in positions:
        value._mgr.blocks[position].refs.referenced_blocks.append(weakref.ref(_RemoteReference))


def _inherit_copy_on_write(fresh: Any, old: Any) -> None:
    """Protect the lazy copies of `old` from writes to `fresh`, where they overlap."""
    blocks, overlap = _blocks_of(old), sys.modules["numpy"].may_share_memory
    shared = _copy_on_write_blocks(old, arrays_in(old))
    used = [array for position in shared for array in _arrays_of(blocks[position].values)]
    positions = [
        position
        for position, block in enumerate(_blocks_of(fresh) if used else ())
        if any(starmap(overlap, product(_arrays_of(block.values), used)))
    ]
    _mark_copy_on_write(fresh, positions)


class _RemoteReference:
    """Stands among the users of a block for those that are on the other side."""


def _copies_on_write() -> bool:
    pandas = sys.modules["pandas"]
    return int(pandas.__version__.split(".")[0]) >= 3 or pandas.options.mode.copy_on_write is True


def _blocks_of(value: Any) -> list[Any]:
    return list(getattr(attributes_of(value).get("_mgr"), "blocks", ()))


def _values_of(value: Any) -> list[Any]:
    if isinstance(value, sys.modules["pandas"].api.extensions.ExtensionArray):
        return [value]
    return [block.values for block in _blocks_of(value)]


def _arrays_of(values: Any) -> list[Any]:
    ndarray = sys.modules["numpy"].ndarray
    if isinstance(values, ndarray):
        return [values]
    parts = (getattr(values, name, None) for name in ("_ndarray", "_data", "_mask"))
    return [part for part in parts if type(part) is ndarray]


def _root(array: Any) -> Any:
    while isinstance(array.base, sys.modules["numpy"].ndarray):
        array = array.base
    return array


def _find_viewed_memory(value: Any) -> dict[int, bool]:
    """By the id of each array that owns memory: whether anything outside pandas uses it."""
    objects, expected = _pandas_references(value)
    counts = list(map(sys.getrefcount, objects))
    viewed: dict[int, bool] = {}
    for obj, count in zip(objects, counts, strict=True):
        # An extension array that is pickled by itself may have any number of holders.
        is_held = count - SOLE_REFCOUNT > expected[id(obj)] and obj is not value
        for root in map(_root, _arrays_of(obj)):
            # The memory belongs to a tensor, or to one of our segments.
            is_lent = hasattr(root.base, "untyped_storage") or hasattr(root.base, "backings")
            viewed[id(root)] = viewed.get(id(root), False) or is_held or is_lent
    return viewed


def _pandas_references(value: Any) -> tuple[list[Any], Counter[int]]:
    """The arrays that `value` and its lazy copies use, and how often pandas refers to each."""
    holders = {id(holder): holder for holder in _holders(value)}.values()
    held = [getattr(h, "_data" if hasattr(h, "_references") else "values") for h in holders]
    objects: dict[int, Any] = {}
    expected: Counter[int] = Counter()
    held = held or _values_of(value)
    for obj in held:
        expected[id(obj)] += 1
        if id(obj) not in objects:
            objects[id(obj)] = obj
            is_array = isinstance(obj, sys.modules["numpy"].ndarray)
            held += _arrays_of(obj.base if is_array else obj)
    return list(objects.values()), expected


def _holders(value: Any) -> list[Any]:
    """The pandas objects that hold its arrays: blocks, and indexes made from them."""
    blocks = _blocks_of(value)
    if _copies_on_write():
        users = (user() for block in blocks for user in block.refs.referenced_blocks)
        return blocks + [it for it in users if it is not None and it is not _RemoteReference]
    # Reading a column leaves it in a cache. It is a true view if anything else holds it.
    columns = list(attributes_of(value).get("_item_cache", {}).values())
    alone = SOLE_REFCOUNT + 1  # The list and the cache.
    counts = list(map(sys.getrefcount, columns))
    cached = [column for column, count in zip(columns, counts, strict=True) if count <= alone]
    return [*blocks, *(block for column in cached for block in _blocks_of(column))]
