"""Which arrays inside a pandas object share their memory with something outside pandas.

That is `df.values`, or the array that a frame was made around. pandas does not track these, so
they are found as references that its own objects do not account for.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from itertools import product, starmap
from typing import Any

from jupyterlab_jobs.state.kinds.classes import attributes_of


def arrays_in(value: Any) -> list[Any]:
    """pandas has no public way to its memory that never copies."""
    return [array for part in _values_of(value) for array in _arrays_of(part)]


def viewed_arrays(value: Any, verdicts: dict[int, bool]) -> list[Any]:
    """`verdicts` keeps the answer for each stretch of memory, since pickling it adds references."""
    for key, is_viewed in _count_views(value).items():
        verdicts.setdefault(key, is_viewed)
    return [array for array in arrays_in(value) if verdicts[id(_root(array))]]


def copying_blocks(value: Any, arrays: list[Any]) -> list[int]:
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
    blocks = [frame._mgr.blocks[position] for position in copying_blocks(frame, viewed)]
    return set(map(id, viewed)), {id(a) for block in blocks for a in _arrays_of(block.values)}


def copy_before_writing(value: Any, positions: Iterable[int]) -> None:
    """The frames that share these blocks may be on the other side, and must not see a write."""
    for position in positions:
        value._mgr.blocks[position].refs.referenced_blocks.append(weakref.ref(_OtherSide))


def inherit_copying(fresh: Any, old: Any) -> None:
    """Where `fresh` lies in the memory of `old`, it must spare the lazy copies of `old` too."""
    blocks, overlap = _blocks_of(old), sys.modules["numpy"].may_share_memory
    used = [a for at in copying_blocks(old, arrays_in(old)) for a in _arrays_of(blocks[at].values)]
    positions = [
        position
        for position, block in enumerate(_blocks_of(fresh) if used else ())
        if any(starmap(overlap, product(_arrays_of(block.values), used)))
    ]
    copy_before_writing(fresh, positions)


class _OtherSide:
    """Stands among the users of a block for those that did not travel with it."""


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


def _count_views(value: Any) -> dict[int, bool]:
    """For the array that owns each stretch of memory, by id: whether others look into it."""
    objects, expected = _accounted_for(value)
    alone = max(map(sys.getrefcount, [object()]))
    counts = list(map(sys.getrefcount, objects))
    viewed: dict[int, bool] = {}
    for obj, count in zip(objects, counts, strict=True):
        # An extension array that is taken apart by itself has holders of any number.
        is_held = count - alone > expected[id(obj)] and obj is not value
        for root in map(_root, _arrays_of(obj)):
            # A tensor, or a segment of memory, has lent it.
            is_lent = hasattr(root.base, "untyped_storage") or hasattr(root.base, "anchors")
            viewed[id(root)] = viewed.get(id(root), False) or is_held or is_lent
    return viewed


def _accounted_for(value: Any) -> tuple[list[Any], Counter[int]]:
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
    """Blocks, and indexes made from them."""
    blocks = _blocks_of(value)
    if _copies_on_write():
        users = (user() for block in blocks for user in block.refs.referenced_blocks)
        return [*blocks, *(user for user in users if user is not None and user is not _OtherSide)]
    # Reading a column leaves it in a cache. It is a true view if anything else holds it.
    columns = list(attributes_of(value).get("_item_cache", {}).values())
    alone = max(map(sys.getrefcount, [object()])) + 1
    counts = list(map(sys.getrefcount, columns))
    cached = [column for column, count in zip(columns, counts, strict=True) if count <= alone]
    return [*blocks, *(block for column in cached for block in _blocks_of(column))]
