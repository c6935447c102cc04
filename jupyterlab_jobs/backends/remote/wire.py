"""What the service and the far side say to each other: JSON, each followed by plain bytes."""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass, field
from typing import Any

from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.storage.layout import Launch
from jupyterlab_jobs.storage.records import to_json

LENGTHS = struct.Struct(">II")


@dataclass(frozen=True)
class Hello:
    home: str
    platform: str
    host: str
    python: str
    scratch_variable: str | None


@dataclass(frozen=True)
class Order:
    job: Job
    spec: JobSpec
    private: Private
    launch: Launch


@dataclass(frozen=True)
class Remains:
    """What a deleted job may have left on its backend."""

    job_id: str
    lineage: str | None  # if its checkpoints are to go too
    chunks: list[str]  # of its inputs and results, as far as they are known here
    may_be_live: bool = False  # It was forgotten while its backend did not answer.
    traces: dict[str, list[str]] = field(default_factory=dict)  # the backend's own names, by kind


def frame(message: dict[str, Any], data: bytes = b"") -> bytes:
    text = json.dumps(to_json(message)).encode()
    return b"".join((LENGTHS.pack(len(text), len(data)), text, data))
