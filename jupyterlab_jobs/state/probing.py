"""Whether a value could travel, found without storing anything."""

from __future__ import annotations

import pickle
from collections.abc import Container
from typing import Any

from jupyterlab_jobs.state.kinds.context import READER, Context
from jupyterlab_jobs.state.kinds.dispatch import reduce_specially
from jupyterlab_jobs.state.table import SCALARS


class Probe:
    def __init__(self, namespace: dict[str, Any], *known: Container[int]) -> None:
        """`known` has the ids of objects that the other side has already."""
        self._options = (Context(namespace), known)
        self._pickler = _ProbingPickler(*self._options)

    def passes(self, value: Any) -> bool:
        """One pickler serves many values, so that what they share is looked at once."""
        if type(value) in SCALARS:
            return True
        try:
            self._pickler.dump(value)
        except Exception:
            self._pickler = _ProbingPickler(*self._options)
            return False
        return True


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


class _ProbingPickler(pickle.Pickler):
    def __init__(self, context: Context, known: tuple[Container[int], ...]) -> None:
        sink = _Nowhere()
        super().__init__(sink, 5, buffer_callback=sink.write)
        self._context = context
        self._known = known

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in SCALARS:
            return None
        return 0 if obj is READER or any(id(obj) in ids for ids in self._known) else None

    def reducer_override(self, obj: Any) -> Any:
        return reduce_specially(obj, self._context) or NotImplemented
