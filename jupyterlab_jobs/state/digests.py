"""Digests that tell, within one process, whether an object is as it was."""

from __future__ import annotations

import hashlib
import pickle
from itertools import chain, filterfalse
from types import FunctionType
from typing import Any, NamedTuple

from jupyterlab_jobs.blobs import digest_of
from jupyterlab_jobs.state.kinds.classes import attributes_of as attributes_of
from jupyterlab_jobs.state.kinds.context import READER, Context, complete
from jupyterlab_jobs.state.kinds.dispatch import reduce_fully, reduce_specially
from jupyterlab_jobs.state.kinds.frame_memory import arrays_in
from jupyterlab_jobs.state.kinds.frames import is_sealed
from jupyterlab_jobs.state.kinds.hooks import keeps_attributes, users_slots
from jupyterlab_jobs.state.kinds.instances import is_direct
from jupyterlab_jobs.state.kinds.texts import holds_text
from jupyterlab_jobs.state.memory import Segment, extent_of
from jupyterlab_jobs.state.probing import Probe
from jupyterlab_jobs.state.table import SCALARS
from jupyterlab_jobs.state.writer import fixtures


class Shape(NamedTuple):
    """An object's own part of the graph. Children that have numbers count only as those."""

    arguments: bytes
    state: bytes
    attributes: tuple[str, ...]
    children: tuple[int, ...]


class Digester(Context):
    def __init__(self, shell: Any, namespace: dict[str, Any], numbers: dict[int, int]) -> None:
        super().__init__(namespace)
        self.numbers = numbers
        self.fixtures = {id(READER), *map(id, fixtures(shell, namespace).values())}
        self._subject: Any = None
        self._probe: Probe | None = None
        self._keeping: dict[type, bool] = {}

    def shape(self, obj: Any) -> Shape | None:
        """None for an object that travels by name, or that cannot be taken apart."""
        self._subject = obj
        try:
            reduced = reduce_fully(obj, self)
            if isinstance(reduced, str):
                return None
            parts, pickler = complete(reduced), _HashingPickler(self)
            digests = pickler.digest(parts[:2]), pickler.digest(parts[2:])
        except Exception:
            return None
        finally:
            self._subject = None
        hidden = self._hidden(obj, parts)
        state = digests[1] + b"".join(map(self.value, hidden))
        children = pickler.children + [self.numbers[id(v)] for v in hidden if id(v) in self.numbers]
        # Pickling an instance leaves this one on its class.
        names = tuple(name for name in attributes_of(obj) if name != "__slotnames__")
        return Shape(digests[0], state, names, tuple(children))

    def _hidden(self, obj: Any, parts: tuple[Any, ...]) -> list[Any]:
        """What a reduction may leave out, though a change to it counts."""
        cls = type(obj)
        if is_sealed(parts):  # Reading a column fills a cache in pandas 2.
            return []
        if cls not in self._keeping:
            self._keeping[cls] = keeps_attributes(cls) and not is_direct(cls)
        if self._keeping[cls]:
            return [*attributes_of(obj).values(), *chain.from_iterable(users_slots(obj).items())]
        # What __setstate__ derives, such as an index.
        if not parts[5] and type(getattr(cls, "__setstate__", None)) is FunctionType:
            return list(filterfalse(self._is_evident, attributes_of(obj).values()))
        return []

    def _is_evident(self, value: Any) -> bool:
        return id(value) in self.numbers or value is None or type(value) is bool

    def value(self, obj: Any) -> bytes:
        """Parts that cannot be taken apart count by their identity."""
        try:
            return _HashingPickler(self).digest(obj)
        except Exception:
            return b"%d" % id(obj)

    def travels(self, value: Any) -> bool:
        self._probe = self._probe or Probe(self.namespace, self.numbers, self.fixtures)
        return self._probe.passes(value)

    def shares_attributes(self, obj: Any, *, ours: int = 0) -> bool:
        return id(attributes_of(obj)) in self.numbers

    def viewed_arrays(self, frame: Any) -> list[Any]:
        return [array for array in arrays_in(frame) if id(array) in self.numbers]

    def span(self, owner: Any, anchor: Any) -> object:
        # Its content is watched as a segment, unless it has paths and so came as a list.
        if owner is self._subject and not holds_text(getattr(anchor, "dtype", None)):
            return tuple(extent_of(anchor))
        return [digest_of(chunk) for chunk in Segment.around(anchor).chunks()]


class _Hash:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.hash.update(data)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.write(digest_of(buffer.raw()).encode())


class _HashingPickler(pickle.Pickler):
    def __init__(self, digester: Digester) -> None:
        self._sink = _Hash()
        super().__init__(self._sink, 5, buffer_callback=self._sink.add_buffer)
        self._digester = digester
        self.children: list[int] = []

    def digest(self, obj: Any) -> bytes:
        self._sink.hash = hashlib.sha256()
        self.dump(obj)
        return self._sink.hash.digest()

    def persistent_id(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in SCALARS:
            # Which equal strings are the same object must not matter.
            return hash(obj) if cls is str else None
        if (number := self._digester.numbers.get(id(obj))) is not None:
            self.children.append(number)
            return number
        if (cls is set or cls is frozenset) and SCALARS.issuperset(map(type, obj)):
            return sorted(map(repr, obj))
        return id(obj) if id(obj) in self._digester.fixtures else None

    def reducer_override(self, obj: Any) -> Any:
        return reduce_specially(obj, self._digester) or NotImplemented
