"""In the job: store the patches of a change, and name any part of it that cannot return."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jupyterlab_jobs.state.baseline import Baseline
from jupyterlab_jobs.state.diagnosis import diagnose
from jupyterlab_jobs.state.patches import Patch, describe
from jupyterlab_jobs.state.results import Change
from jupyterlab_jobs.state.writer import Writer


class PatchWriter:
    def __init__(self, writer: Writer, baseline: Baseline, bindings: Mapping[str, Any]) -> None:
        """`bindings` are the variables as they were before the cell ran."""
        self._writer = writer
        self._baseline = baseline
        self._bindings = bindings
        self._shapes = {n: (baseline.shapes[n], now) for n, now in baseline.new_shapes.items()}

    def write(self, change: Change, numbers: list[int]) -> None:
        """All at once if possible. Otherwise by halves, to find each object that is at fault."""
        if not numbers:
            return
        try:
            change.patches.append(self._writer.write(self._describe(numbers)))
        except Exception as error:
            if len(numbers) == 1:
                self._salvage(change, numbers[0], error)
                return
        else:
            return
        self.write(change, numbers[: len(numbers) // 2])
        self.write(change, numbers[len(numbers) // 2 :])

    def _describe(self, numbers: list[int]) -> Patch:
        return describe(numbers, self._writer.table, self._writer, self._shapes)

    def _salvage(self, change: Change, number: int, error: Exception) -> None:
        """Name what cannot return. The rest of its owner is stored for a pull with `--force`."""
        obj = self._writer.table.objects[number]
        name = min(change.holders, default="An object of a module")
        failure = diagnose(name, self._bindings.get(name, obj), error, self._writer)
        change.failures.append(str(failure))
        try:
            patch = self._describe([number])
            if patch.updates:
                state = patch.updates[0].reduced[2]
                if type(state) is dict:
                    self._put_back(state, {})
            elif patch.instances or type(obj) is dict:
                mapping = patch.instances[0][2] if patch.instances else patch.contents[0]
                self._put_back(mapping, self._baseline.mapping_before(number))
            change.patches.append(self._writer.write(patch))
        except Exception:
            change.keys.remove(number)

    def _put_back(self, mapping: dict[Any, Any], before: dict[Any, Any]) -> None:
        for key in [key for key, child in mapping.items() if not self._writer.travels(child)]:
            if key in before:
                mapping[key] = before[key]
            else:
                del mapping[key]
