"""Whether a value could travel, found without storing anything."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from jupyterlab_jobs.state.kinds.context import READER, Context
from jupyterlab_jobs.state.kinds.dispatch import reduce_specially
from jupyterlab_jobs.state.table import SCALARS


class Probe(Context):
    def __init__(self, outer: Context, is_known: Callable[[int], bool]) -> None:
        """`is_known` tells by its id whether the other side has an object already."""
        super().__init__(outer.namespace)
        self.is_known = is_known
        self._outer = outer
        self._pickler = _ProbingPickler(self)

    def passes(self, value: Any) -> bool:
        """One pickler serves many values, so that what they share is looked at once."""
        if type(value) in SCALARS:
            return True
        try:
            self._pickler.dump(value)
        except Exception:
            self._pickler = _ProbingPickler(self)
            return False
        return True

    def is_users(self, cls: type) -> bool:
        return self._outer.is_users(cls)


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


class _ProbingPickler(pickle.Pickler):
    def __init__(self, probe: Probe) -> None:
        sink = _Nowhere()
        super().__init__(sink, 5, buffer_callback=sink.write)
        self._probe = probe

    def persistent_id(self, obj: Any) -> Any:
        is_known = type(obj) not in SCALARS and (obj is READER or self._probe.is_known(id(obj)))
        return 0 if is_known else None

    def reducer_override(self, obj: Any) -> Any:
        return reduce_specially(obj, self._probe) or NotImplemented
