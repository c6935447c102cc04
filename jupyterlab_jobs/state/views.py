"""Finding the variables that look into a frame's memory, and so miss a job's change to it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

_MOST_WORK = 1000  # Beyond it, NumPy answers that two arrays may overlap.


class Views:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self.stale: list[str] = []

    def note_change(self, old: Any, new: Any) -> None:
        """To be called before a pandas object is given the insides of `new`."""
        with suppress(Exception):  # Values that cannot be compared must not stop the update.
            own = _arrays_in(old)
            near = {
                name: arrays
                for name, (variable, arrays) in self._possible.items()
                if variable is not old and name not in self.stale and _overlap(own, arrays)
            }
            if near:
                changed = [part for column in _changed(old, new) for part in _arrays_in(column)]
                self.stale += [name for name, arrays in near.items() if _overlap(changed, arrays)]

    @cached_property
    def _possible(self) -> dict[str, tuple[Any, list[Any]]]:
        pandas, kinds = sys.modules["pandas"], [sys.modules["numpy"].ndarray]
        before_3 = int(pandas.__version__.split(".")[0]) < 3
        if before_3 and pandas.options.mode.copy_on_write is not True:
            kinds += [pandas.DataFrame, pandas.Series]
        return {
            name: (variable, _arrays_in(variable))
            for name, variable in self._namespace.items()
            if issubclass(type(variable), tuple(kinds)) and not name.startswith("_")
        }


def _arrays_in(value: Any) -> list[Any]:
    """pandas has no public way to its memory that never copies."""
    parts = [block.values for block in value._mgr.blocks] if hasattr(value, "_mgr") else [value]
    parts += [getattr(part, name, None) for part in parts for name in ("_ndarray", "_data")]
    return [part for part in parts if isinstance(part, sys.modules["numpy"].ndarray)]


def _overlap(these: list[Any], those: list[Any]) -> bool:
    may_share_memory = sys.modules["numpy"].may_share_memory
    return any(may_share_memory(a, b, _MOST_WORK) for a, b in product(these, those))


def _changed(old: Any, new: Any) -> Iterator[Any]:
    """The columns that may have been written to. A new dtype, or a new order of rows, is a copy."""
    rows: Any = slice(None)
    if old.index.is_unique and new.index.is_unique and not old.index.equals(new.index):
        rows = old.index.intersection(new.index)
    if old.ndim == 1:
        pairs = [(old, new)]
    else:
        renewed = dict(new.items())
        pairs = [(column, renewed[label]) for label, column in old.items() if label in renewed]
    for was, now in pairs:
        if was.dtype == now.dtype and not was.loc[rows].equals(now.loc[rows]):
            yield was
