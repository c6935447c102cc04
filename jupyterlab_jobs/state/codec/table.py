"""The numbers by which the notebook and the job refer to the same objects."""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import compress, repeat
from operator import is_not
from typing import Any

from jupyterlab_jobs.state.introspection import SOLE_REFCOUNT
from jupyterlab_jobs.state.kinds.memory import Segment

_MANY_NEW_OBJECTS = 100_000


class ObjectTable:
    """Objects and memory segments by number. None is a number that is not in use."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id()
        self.segments: list[Segment | None] = []

    def put(self, start: int, objects: list[Any]) -> None:
        self.objects[start : start + len(objects)] = objects
        pairs = zip(map(id, objects), range(start, start + len(objects)), strict=True)
        self.numbers.update(compress(pairs, map(is_not, objects, repeat(None))))

    def forget(self, start: int, stop: int) -> None:
        for obj in self.objects[start:stop]:
            self.numbers.pop(id(obj), None)
        self.objects[start:stop] = [None] * (stop - start)

    def truncate(self, size: int) -> None:
        self.forget(size, len(self.objects))
        del self.objects[size:]

    def copy(self) -> ObjectTable:
        clone = ObjectTable()
        clone.objects, clone.numbers = self.objects.copy(), self.numbers.copy()
        clone.segments = self.segments.copy()
        return clone

    def drop_temporaries(self, start: int, also_held: Collection[int]) -> None:
        """Forget objects that only the table holds, such as copies made by `__getstate__`.

        A change to one counts as a change to its owner. We hold those in `also_held` once more.
        """
        alone = SOLE_REFCOUNT + 1  # The table and its slice.
        while True:
            counts = list(map(sys.getrefcount, self.objects[start:]))
            limit = alone + 1 if also_held else alone
            if not counts or min(counts) > limit:
                return
            suspects = compress(range(start, len(self.objects)), map(limit.__ge__, counts))
            dead = [
                number
                for number in suspects
                if counts[number - start] <= alone or id(self.objects[number]) in also_held
            ]
            if not dead:
                return
            for number in dead:
                del self.numbers[id(self.objects[number])]
                self.objects[number] = None


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which making millions of containers would keep triggering."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MANY_NEW_OBJECTS:
                # Move them to the oldest generation unscanned, since they are all alive.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
