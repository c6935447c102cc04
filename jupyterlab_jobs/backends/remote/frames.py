"""What a relay on a node says. Where an engine streams nothing but a log, frames are its lines."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BufferedIOBase
from typing import Any, BinaryIO

from jupyterlab_jobs.backends.remote.wire import LENGTHS
from jupyterlab_jobs.model.job import Outcome

BEAT_SECONDS = 30  # the longest that a relay is silent
SAVING_SECONDS = 1200  # for a job that is stopped to save what it has

MARK = "jobs-frame "

Frame = tuple[dict[str, Any], bytes]


@dataclass(frozen=True)
class End:
    outcome: Outcome
    last_words: str  # the end of the runner's log. Relays of earlier releases send this key
    is_in_store: bool = False
    discarded: list[str] = field(default_factory=list)  # deleted jobs whose data it has removed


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


def from_file(file: BinaryIO | BufferedIOBase) -> Iterator[Frame]:
    while head := file.read(LENGTHS.size):
        text, data = map(file.read, LENGTHS.unpack(head))
        yield json.loads(text), data
