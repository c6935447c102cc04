"""What a job returns: rebound names, deleted names and changes to objects that it was sent."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.results import Variable
from jupyterlab_jobs.state.parcel import Piece
from jupyterlab_jobs.state.process.own_modules import Attribute
from jupyterlab_jobs.state.process.settings import Group
from jupyterlab_jobs.state.reader import Reader


@dataclass
class Change:
    """The changed objects and memory that the same variables hold."""

    holders: frozenset[str]
    keys: list[int]
    patches: list[int] = field(default_factory=list)
    chunks: dict[int, list[tuple[int, Piece]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def write_memory(self, reader: Reader) -> None:
        for index, chunks in self.chunks.items():
            positions, pieces = zip(*chunks, strict=True)
            reader.segment(index).write(zip(positions, reader.unpacker.pieces(pieces), strict=True))


@dataclass
class Result:
    source: str = ""
    bound: dict[str, int] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)
    """Rebound names that cannot return, each with a notice unless it is a mere leftover."""
    changes: list[Change] = field(default_factory=list)
    attributes: list[Attribute] = field(default_factory=list)
    adapters: list[int] = field(default_factory=list)
    settings: list[Group] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    value: int | None = None
    device: str | None = None
    """The best that torch found, if the job used it."""

    @property
    def rebound(self) -> list[str]:
        return [*self.bound, *self.deleted, *self.lost]

    @property
    def names(self) -> list[str]:
        holders = (name for change in self.changes for name in sorted(change.holders))
        return list(dict.fromkeys([*self.rebound, *holders]))

    def entangled_with(self, names: Collection[str]) -> set[str]:
        """The names, and all that would be half updated if those were left as they are."""
        found = set(names)
        while more := [c for c in self.changes if c.holders & found and c.holders - found]:
            found.update(*(change.holders for change in more))
        return found


def withheld_names(ref: str, store: BlobStore) -> tuple[list[str], list[str]]:
    """What a job assigned, and what it changed in place, but was told not to return."""
    assigned, changed = store.read_document(ref).get("withheld", ([], []))
    return assigned, changed


def changed_names(ref: str, store: BlobStore) -> list[Variable]:
    """What a result binds, deletes or changes. Nothing is unpickled."""
    return Variable.listed_in(store.read_document(ref))
