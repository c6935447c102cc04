"""What a list of changed files does not say: which folders moved, and whether a file is whole."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from jupyterlab_jobs.blobs import CHUNK_SIZE, BlobStore
from jupyterlab_jobs.blobs.returns import ABSENT
from jupyterlab_jobs.blobs.trees import Entry, Kind
from jupyterlab_jobs.service_client.download.changes import Request

_SAMPLE = 20
_ZIP_END, _ZIP_END_SIZE = b"PK\5\6", 22


class MovedFolders:
    def __init__(self, request: Request) -> None:
        self._request = request

    def new_name(self, folder: Path) -> Path | None:
        """Of a deleted folder: the one new folder in which most of its files have turned up."""
        changes, seen, prefix = self._request.changes, self._request.seen, f"{folder}/"
        if changes.get(str(folder)) != ABSENT:
            return None
        files = (n for n, e in seen.items() if n.startswith(prefix) and e.kind is Kind.FILE)
        if not (sample := list(islice(files, _SAMPLE))):
            parent = self.new_name(folder.parent)
            return parent and parent / folder.name
        votes = Counter(
            new.removesuffix(rest)
            for name in sample
            for new in self._written[Path(name).name, seen[name].size]
            if new.endswith(rest := name.removeprefix(str(folder)))
            and not _differ(seen[name].ref, changes[new].ref)
        )
        found = [
            name
            for name, number in votes.items()
            if 2 * number >= len(sample) and changes.get(name, ABSENT).kind is Kind.FOLDER
        ]
        return Path(found[0]) if len(found) == 1 else None

    @cached_property
    def _written(self) -> dict[tuple[str, int], list[str]]:
        found = defaultdict(list)
        for name, entry in self._request.changes.items():
            if entry.kind is Kind.FILE:
                found[name.rpartition("/")[2], entry.size].append(name)
        return found


def _differ(ref: str, other: str) -> bool:
    """A fetched file has no reference, and another machine may use another hash function."""
    return ref != other and ref.partition("-")[0] == other.partition("-")[0]


def looks_whole(store: BlobStore, entry: Entry) -> bool:
    """For the formats of checkpoints that mark their own end. torch's and NumPy's are zip files."""
    start = store.head(entry.ref, 9)
    end = b"".join(map(store.read_chunk, store.chunks(entry.ref)[-2:]))
    if start.startswith(b"PK"):
        return end[-_ZIP_END_SIZE:].startswith(_ZIP_END)
    if start.startswith(b"\x80"):  # a pickle
        return end.endswith(b".")
    with suppress(ValueError, RecursionError):
        return entry.size <= CHUNK_SIZE and isinstance(json.loads(end), dict | list)
    return False
