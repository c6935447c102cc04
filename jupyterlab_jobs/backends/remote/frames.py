"""What a node says when nothing connects it to the service: frames, in a log or in a store."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import journal
from jupyterlab_jobs.backends.remote.wire import LENGTHS, frame
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.job import Outcome
from jupyterlab_jobs.model.layout import JobFolder, Started
from jupyterlab_jobs.model.records import find_record

SAVING_SECONDS = 1200  # for a job that is stopped to save what it has
MARK = "jobs-frame "

Frame = tuple[dict[str, Any], bytes]


@dataclass(frozen=True)
class End:
    outcome: Outcome
    last_words: str
    is_in_store: bool = False
    left_on_node: bool = False


def as_line(framed: bytes) -> bytes:
    return b"\n" + MARK.encode() + base64.b64encode(zlib.compress(framed, 1)) + b"\n"


def from_line(line: str) -> Frame | None:
    """None for a line of the engine's own, or one that a dying relay tore."""
    if not line.startswith(MARK):
        return None
    try:
        framed = zlib.decompress(base64.b64decode(line[len(MARK) :]))
    except (ValueError, zlib.error):
        return None
    middle = LENGTHS.size + LENGTHS.unpack_from(framed)[0]
    return json.loads(framed[LENGTHS.size : middle]), framed[middle:]


def without_frames(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if line and not line.startswith(MARK))


def from_file(file: BinaryIO) -> Iterator[Frame]:
    while head := file.read(LENGTHS.size):
        text, data = map(file.read, LENGTHS.unpack(head))
        yield json.loads(text), data


def of_status(folder: JobFolder) -> bytes:
    return frame({"seen": Observation.under_way(folder, find_record(Started, folder.started))})


def of_piece(at: journal.Sizes, piece: journal.Piece) -> bytes:
    return frame({"at": at, "events": len(piece.events)}, b"".join(piece))


def of_chunks(store: BlobStore, refs: Iterable[str]) -> Iterator[bytes]:
    return (frame({"ref": ref}, store.path(ref).read_bytes()) for ref in refs)


def of_ended_job(
    folder: JobFolder, at: journal.Sizes, store: BlobStore, refs: Iterable[str], end: End
) -> Iterator[bytes]:
    """Its log from `at` on, and its results."""
    yield of_status(folder)
    while (piece := journal.read_piece(folder, at)).size:
        yield of_piece(at, piece)
        at = at.after(piece)
    yield from of_chunks(store, refs)
    yield frame({"end": end})
