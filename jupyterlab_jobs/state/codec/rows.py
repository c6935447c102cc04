"""A fast path for long lists of scalars or flat rows, which plain pickle can take in bulk."""

from __future__ import annotations

import pickle
from collections.abc import Container, Iterator
from itertools import chain, compress, islice
from operator import eq
from typing import Any, NamedTuple

from jupyterlab_jobs.state.introspection import SCALARS
from jupyterlab_jobs.state.kinds.context import DeferredCall, ReduceContext

MIN_LENGTH = 256
# Pickle is much faster while its memo fits the processor's cache.
_ROWS_PER_PICKLE = 2048
_SAMPLE = 20_000


class PackedRows(NamedTuple):
    """A list as a series of plain pickles."""

    data: tuple[bytes, ...]
    fresh: list[Any]
    """Rows in `data` that need a number."""
    met_before: list[tuple[int, Any]]
    """Rows left out of `data`, by position, because they must keep the identity they have."""


def pack(items: list[Any], context: ReduceContext, *seen: Container[int]) -> PackedRows | None:
    """Pack a list, or return None if it is not flat. `seen` has the ids of objects already met."""
    kinds = set(map(type, items))
    fresh, met_before = [], []
    if kinds in ({dict}, {list}):
        if not SCALARS.issuperset(map(type, _cells(items[:1]))):  # Rules out most lists.
            return None
        ids = list(map(id, items))
        known = set(chain.from_iterable(filter(each.__contains__, ids) for each in seen))
        if 2 * len(known) > len(items) or _has_repeats(ids):
            return None
        fresh = items
        if known:
            met_before = list(compress(enumerate(items), map(known.__contains__, ids)))
            items = fresh = [row for row in items if id(row) not in known]
    data = _dump(items, kinds, context)
    return PackedRows(data, fresh, met_before) if data else None


def unpack(data: tuple[bytes, ...], met_before: list[tuple[int, Any]], numbered: bool) -> list[Any]:
    """The list, followed by those of its rows that need a number."""
    fresh = _load(data)
    items: list[Any] = []
    remaining = iter(fresh)
    for position, row in met_before:
        items += islice(remaining, position - len(items))
        items.append(row)
    items += remaining
    return [items, *fresh] if numbered else [items]


def copies(containers: list[Any], context: ReduceContext) -> Any:
    """Something that unpickles as a list of shallow copies of the containers."""
    if len(containers) >= MIN_LENGTH and (
        data := _dump(containers, set(map(type, containers)), context)
    ):
        return DeferredCall(_load, data)
    return [container.copy() for container in containers]


def _has_repeats(ids: list[int]) -> bool:
    ordered = sorted(ids)  # Addresses come nearly sorted, and hash badly.
    return any(map(eq, ordered, islice(ordered, 1, None)))


def _dump(items: list[Any], kinds: set[type], context: ReduceContext) -> tuple[bytes, ...] | None:
    """Pickle the items in parts, or return None if any holds a path or more than scalars."""
    is_flat = kinds <= SCALARS
    if not is_flat and kinds not in ({dict}, {list}, {tuple}):
        return None
    data, prefix = [], (context.path_prefix or "").encode(errors="surrogatepass")
    for at in range(0, len(items), _ROWS_PER_PICKLE):
        part = items[at : at + _ROWS_PER_PICKLE]
        cells = part if is_flat else list(_cells(part))
        if not SCALARS.issuperset(map(type, cells)):
            return None
        data.append(pickle.dumps(part, 5))
        # Searching the bytes is far quicker, and rules out most parts.
        if prefix in data[-1] and context.has_paths(cells):
            return None
        if at < _SAMPLE:
            context.note_values(cells)
    return tuple(data)


def _load(data: tuple[bytes, ...]) -> list[Any]:
    return list(chain.from_iterable(map(pickle.loads, data)))


def _cells(rows: list[Any]) -> Iterator[Any]:
    """The values in the rows, and the keys of those that are dictionaries."""
    if type(rows[0]) is dict:
        return chain(chain.from_iterable(map(dict.values, rows)), set().union(*rows))
    return chain.from_iterable(rows)
