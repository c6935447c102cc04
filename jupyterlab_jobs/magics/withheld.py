"""Variables whose newer values stayed in a job, because of `--no-return` or `--return`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import Cell

_ABSENT = object()


@dataclass(frozen=True)
class _Mark:
    job_id: str
    cell: Cell
    old: int  # the id of the notebook's value
    is_assigned: bool  # and not only changed in place

    @property
    def cause(self) -> str:
        option = f"--return {','.join(self.cell.returns)}" if self.cell.returns else "--no-return"
        verb = "assigned" if self.is_assigned else "changed"
        return f"was {verb} by job {self.job_id}, and stayed there because of {option}"


class Withheld:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._marks: dict[str, _Mark] = {}

    def __bool__(self) -> bool:
        return bool(self._marks)

    def mark(
        self, job_id: str, cell: Cell, assigned: Iterable[str], changed: Iterable[str] = ()
    ) -> None:
        """In place of what was known of this job before."""
        self._marks = {name: m for name, m in self._marks.items() if m.job_id != job_id}
        for names, is_assigned in ((changed, False), (assigned, True)):
            for name in set(names).difference(cell.returns or ()):
                value = self._namespace.get(name, _ABSENT)
                if not self._is_imported(name, value):
                    self._marks[name] = _Mark(job_id, cell, id(value), is_assigned)

    def settle(self, names: Iterable[str]) -> None:
        for name in names:
            self._marks.pop(name, None)

    def refuse(self, reads: Collection[str], source: str) -> None:
        """For a job that is sure to read these. A cell that runs again means the same inputs."""
        for name, mark in self._among(reads, source).items():
            remedy = f"Run that cell again with --return {name}, or compute {name} here."
            if name not in self._namespace:
                raise InputError(f"{name} {mark.cause}. {remedy} Nothing was submitted.")
            if mark.is_assigned:
                raise InputError(
                    f"{name} {mark.cause}, so the notebook has an older value. {remedy} To use "
                    f"the older value, add --send {name}. Nothing was submitted."
                )

    def warnings(self, reads: Collection[str], source: str) -> list[str]:
        """An object that the job only changed is named once, since the user may well mean it."""
        marks = self._among(reads, source)
        self.settle(name for name, mark in marks.items() if not mark.is_assigned)
        older = dict.fromkeys(marks.keys() & self._namespace, ", so this cell reads an older value")
        return [
            f"{name} {mark.cause}{older.get(name, '')}. "
            f"To get it, run that cell again with --return {name}."
            for name, mark in marks.items()
        ]

    def _among(self, names: Collection[str], source: str) -> dict[str, _Mark]:
        return {
            name: mark
            for name, mark in sorted(self._marks.items())
            if name in names and id(self._namespace.get(name, _ABSENT)) == mark.old
            if mark.cell.source != source or name not in self._namespace
        }

    @staticmethod
    def _is_imported(name: str, value: Any) -> bool:
        """A job that imports what the notebook has imported assigns nothing new."""
        is_definition = callable(value) and getattr(value, "__name__", None) == name
        return isinstance(value, ModuleType) or (
            is_definition and getattr(value, "__module__", "__main__") != "__main__"
        )
