"""A shortcut for long lists of plain values or flat rows, which need no look at each element."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Set
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from jupyterlab_jobs.state.kinds.context import Context
from jupyterlab_jobs.state.table import SCALARS

LONG = 256
_SAMPLE = 20_000


class Rows(NamedTuple):
    data: bytes
    fresh: list[Any]
    """Rows in `data` that need a number."""
    met_before: list[tuple[int, Any]]
    """Rows left out of `data`, by position, because they must keep the identity they have."""


def pack(items: list[Any], context: Context, *seen: Set[int]) -> Rows | None:
    kinds = set(map(type, items))
    is_flat = kinds <= SCALARS
    if not is_flat and (kinds not in ({dict}, {list}, {tuple}) or not _holds_scalars(items)):
        return None
    fresh, met_before = [], []
    if not is_flat and kinds != {tuple}:
        ids = set(map(id, items))
        known = set().union(*(ids & each for each in seen))
        if len(ids) < len(items) or 2 * len(known) > len(items):
            return None
        fresh = items
        if known:
            met_before = list(compress(enumerate(items), map(known.__contains__, map(id, items))))
            items = fresh = [row for row in items if id(row) not in known]
    data = pickle.dumps(items, 5)
    prefix = context.path_prefix
    if (
        prefix
        and prefix.encode() in data
        and context.has_paths(items if is_flat else _cells(items))
    ):
        return None
    context.note_values(list(islice(items if is_flat else _cells(items), _SAMPLE)))
    return Rows(data, fresh, met_before)


def unpack(data: bytes, met_before: list[tuple[int, Any]], numbered: bool) -> list[Any]:
    """The list, followed by the rows that need a number."""
    fresh = pickle.loads(data)
    items: list[Any] = []
    remaining = iter(fresh)
    for position, row in met_before:
        items += islice(remaining, position - len(items))
        items.append(row)
    items += remaining
    return [items, *fresh] if numbered else [items]


def _holds_scalars(rows: list[Any]) -> bool:
    # The first row settles most lists that are not flat.
    return all(SCALARS.issuperset(map(type, _cells(part))) for part in (rows[:1], rows))


def _cells(rows: list[Any]) -> Iterator[Any]:
    cells = chain.from_iterable(rows)
    if type(rows[0]) is dict:
        return chain(chain.from_iterable(map(dict.values, rows)), cells)
    return cells
