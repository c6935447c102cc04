"""What the relay on a node says. Ray returns nothing but a job's log, so frames are lines in it."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from jupyterlab_jobs.backends.remote.wire import LENGTHS, Order
from jupyterlab_jobs.model.job import Outcome

BEAT_SECONDS = 30  # the longest that a relay is silent
SAVING_SECONDS = 1200  # for a job that is stopped to save what it has
MOST_IN_LOG = 32 << 20  # of results
BRIEF = "brief.json"

_MARK = "jobs-frame "

Frame = tuple[dict[str, Any], bytes]


@dataclass(frozen=True)
class Brief:
    """In a package, since Ray shows a job's command and variables to everyone."""

    dir: str
    job_id: str
    lineage: str | None = None
    keep: float = 0
    setup: list[str] = field(default_factory=list)
    order: Order | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # of the inputs
    portable: dict[str, str] = field(default_factory=dict)  # their digests
    sources: dict[str, str] = field(default_factory=dict)  # where those in the store are
    targets: list[str] = field(default_factory=list)  # where in the store each part may go
    may_vanish: bool = False  # the node, and with it the log


@dataclass(frozen=True)
class End:
    outcome: Outcome
    last_words: str
    is_in_store: bool = False
    left_on_node: bool = False


def as_line(framed: bytes) -> bytes:
    return b"\n" + _MARK.encode() + base64.b64encode(zlib.compress(framed, 1)) + b"\n"


def from_line(line: str) -> Frame | None:
    """None for a line of Ray's own, or one that a dying relay tore."""
    if not line.startswith(_MARK):
        return None
    try:
        framed = zlib.decompress(base64.b64decode(line[len(_MARK) :]))
    except (ValueError, zlib.error):
        return None
    middle = LENGTHS.size + LENGTHS.unpack_from(framed)[0]
    return json.loads(framed[LENGTHS.size : middle]), framed[middle:]


def without_frames(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if line and not line.startswith(_MARK))


def from_file(file: BinaryIO) -> Iterator[Frame]:
    while head := file.read(LENGTHS.size):
        text, data = map(file.read, LENGTHS.unpack(head))
        yield json.loads(text), data
