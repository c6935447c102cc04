"""What a job leaves behind, stored as one document among the blobs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

JOB_STOPPED = "JobStopped"  # the name of the exception that SIGTERM raises in a cell


@dataclass(frozen=True)
class Variable:
    name: str
    type: str
    size: int
    why: str

    @classmethod
    def listed_in(cls, state: dict[str, Any]) -> list[Variable]:
        """From the document of what was sent or returned. Nothing is unpickled."""
        return [cls(*fields) for fields in state["variables"]]


@dataclass(frozen=True)
class CellError:
    ename: str
    evalue: str
    traceback: list[str]
    builtin_base: str = "Exception"
    missing_name: str | None = None


@dataclass(frozen=True)
class CellResults:
    state: str | None = None  # None if the variables could not be saved
    error: CellError | None = None
    env: dict[str, str | None] = field(default_factory=dict)  # None: it was removed
    added_import_paths: dict[str, int] = field(default_factory=dict)  # with their positions
    moved_to: str | None = None  # the working folder, if the cell changed it


@dataclass(frozen=True)
class Results:
    files: str | None = None  # a reference to a tree of what changed
    cell: CellResults | None = None
    notices: list[str] = field(default_factory=list)
    # A tree of the files that it found here without their being sent, and then changed or deleted.
    # An entry with no reference is known by its size and time alone.
    seen: str | None = None
    missed: list[str] = field(default_factory=list)  # paths that it looked for, with nobody to ask

    @property
    def refs(self) -> list[str]:
        return [ref for ref in (self.files, self.seen, self.cell and self.cell.state) if ref]
